"""A real terminal for a client."""

import contextlib
import fcntl
import os
import pty
import re
import select
import termios

from harness import TIMEOUT, wait_until

COLUMNS = 60
DETACH = "\x1d"


class Terminal:
    """A pseudo-terminal with `trainshed` in its foreground."""

    def __init__(self, shed, *args):
        master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, COLUMNS))
        self.keyboard = os.fdopen(master, "r+b", buffering=0)
        self.seen = b""
        self._passed = 0
        self._settings = termios.tcgetattr(slave)
        self.process = shed.spawn(
            *args,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(slave)

    def _read(self):
        assert select.select([self.keyboard], [], [], TIMEOUT)[0], self.seen
        chunk = b""
        with contextlib.suppress(OSError):  # EIO is a terminal's end of file.
            chunk = self.keyboard.read(65536)
        self.seen += chunk
        return chunk

    def expect(self, text):
        while text not in self.seen:
            assert self._read(), self.seen

    def expect_next(self, text):
        """Passes over what earlier calls of this have found."""
        while (found := self.seen.find(text.encode(), self._passed)) < 0:
            assert self._read(), self.seen
        self._passed = found + len(text.encode())

    def type(self, text):
        self.keyboard.write(text.encode())

    def wait_until_raw(self):
        """From then on, every key goes to the job."""
        wait_until(lambda: not termios.tcgetattr(self.keyboard)[3] & termios.ICANON)

    def resize(self, columns, lines):
        termios.tcsetwinsize(self.keyboard, (lines, columns))

    def press_ctrl_c(self):
        self.keyboard.write(b"\x03")

    def exit_status(self):
        while self._read():
            pass
        status = self.process.wait()
        assert termios.tcgetattr(self.keyboard) == self._settings, "the terminal was left changed"
        self.keyboard.close()
        return status

    def screen(self):
        """The lines as they were last drawn, without wrapping."""
        lines = []
        for raw in re.sub(r"\x1b\[[0-9;]*m", "", self.seen.decode()).split("\n"):
            cells, column = [], 0
            for character in raw:
                if character in "\r\b":
                    column = 0 if character == "\r" else max(0, column - 1)
                else:
                    cells[column : column + 1] = character
                    column += 1
            lines.append("".join(cells).rstrip())
        return [line for line in lines if line]
