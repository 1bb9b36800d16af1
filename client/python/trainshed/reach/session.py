"""Serves an open channel to a command in a job: its output, and its terminal or piped input."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from trainshed.errors import ChannelError, InvalidOption, TrainshedError
from trainshed.reach.inputs import Input, wait_for_input

if TYPE_CHECKING:
    from trainshed.rpc.channel import Channel

# Ctrl-], as in telnet.
_DETACH_KEY = b"\x1d"
_RESIZE_CHECK = 0.1
_TIME_TO_STOP = 1.0


class Detached(Exception):  # noqa: N818
    """The user has left the terminal."""


class InputLost(TrainshedError):  # noqa: N818
    """The command cannot be given the rest of its input."""


def size_of_own_terminal() -> tuple[int, int]:
    if os.name != "posix" or not os.isatty(0):
        raise InvalidOption("standard input is not a POSIX terminal; piped input needs no -it")
    columns, lines = os.get_terminal_size(0)
    return columns, lines


class RawTerminal:
    """Has the terminal on standard input pass on every key as it is, Ctrl-C too."""

    # Those to go back to, while it is raw.
    settings: list[object] | None = None

    @classmethod
    @contextlib.contextmanager
    def entered(cls) -> Iterator[None]:
        import termios
        import tty

        cls.settings = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSANOW)
        try:
            yield
        finally:
            cls.restore()

    @classmethod
    def restore(cls) -> None:
        settings, cls.settings = cls.settings, None
        if settings:
            import termios

            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, settings)  # type: ignore[arg-type]


class Session:
    """With `source` None it passes on this process's terminal."""

    def __init__(self, channel: Channel, source: Input | None) -> None:
        self._channel = channel
        self._source = source
        self._over = threading.Event()
        # The offsets of the pieces that the worker asks for.
        self._wanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._problem: Exception | None = None

    def run(self, write: Callable[[str, bytes], None]) -> int | None:
        """Returns the command's exit status, if it has ended. `write` takes its output."""
        works = [self._send_input] if self._source else [self._send_keys, self._send_sizes]
        senders = [threading.Thread(target=self._guard, args=(w,), daemon=True) for w in works]
        status, read = None, 0
        with contextlib.nullcontext() if self._source else RawTerminal.entered():
            for sender in senders:
                sender.start()
            try:
                for message in self._channel.messages():
                    event = message.event
                    write("stderr" if event.errors else "stdout", message.data)
                    read = max(read, event.input_read)
                    if event.wants_input:
                        self._wanted.put(event.input_read)
                    if event.HasField("exit_status"):
                        status = event.exit_status
            except ChannelError as error:
                raise self._problem or error from None
            finally:
                self._over.set()
                self._wanted.put(None)
                self._channel.close()
                for sender in senders:
                    sender.join(_TIME_TO_STOP)
        if self._source:
            self._source.take_up_to(read)
        return status

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except ChannelError:
            return
        except (Detached, InputLost, OSError) as problem:
            self._problem = InputLost(problem) if isinstance(problem, OSError) else problem
            self._channel.close()

    def _send_keys(self) -> None:
        while wait_for_input(self._over):
            keys = b""
            # A terminal that is gone leaves the job running too.
            with contextlib.suppress(OSError):
                keys = os.read(0, 4096)
            if not keys or _DETACH_KEY in keys:
                raise Detached
            self._channel.send_message(keys)

    def _send_sizes(self) -> None:
        # Only the main thread could hear SIGWINCH.
        sent = None
        while not self._over.wait(_RESIZE_CHECK if sent else 0) and os.isatty(0):
            if (size := os.get_terminal_size(0)) != sent:
                self._channel.send_message(
                    b"", resize={"columns": size.columns, "lines": size.lines}
                )
                sent = size

    def _send_input(self) -> None:
        assert self._source is not None
        while (offset := self._wanted.get()) is not None:
            self._source.take_up_to(offset)
            if offset != self._source.taken:
                raise InputLost("the input that an earlier attempt had read was lost with it")
            if piece := self._source.peek(self._over):
                self._channel.send_message(piece[0], input_offset=offset, input_ends=piece[1])
