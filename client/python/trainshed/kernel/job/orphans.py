"""The output of a cell whose notebook has gone, for the notebook that attaches next."""

import contextlib
from pathlib import Path

from trainshed.kernel.link import UNDELIVERED, Lane, Link
from trainshed.kernel.messages import Message

_OUTPUTS = (
    "stream",
    "display_data",
    "update_display_data",
    "clear_output",
    "execute_result",
    "error",
)


def is_output(lane: Lane, message: Message) -> bool:
    return lane is Lane.IOPUB and message.type in _OUTPUTS


class Orphans:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The requests that an earlier proxy sent, and what they have put out since it went.
        self.requests: set[str] = set()
        self._output: list[Message] = []

    def leave(self, link: Link, attempt: str) -> None:
        """The proxy, should it come back, fetches this too."""
        with contextlib.suppress(OSError):
            partial = self._folder / "undelivered.tmp"
            partial.write_bytes(link.undelivered)
            partial.rename(self._folder / f"{UNDELIVERED}{attempt}")

    def clear_folder(self, *, adopt: bool) -> None:
        for path in sorted(self._folder.glob(f"{UNDELIVERED}*")):
            if adopt:
                self.adopt(path.read_bytes())
            path.unlink()

    def adopt(self, undelivered: bytes) -> None:
        for frame in Link().receive(undelivered):
            if frame.lane is Lane.IOPUB:
                self.add(frame.lane, Message(frame.parts))

    def add(self, lane: Lane, message: Message) -> None:
        if is_output(lane, message):
            self._output.append(message)

    def show_under(self, cell: Message | None, link: Link) -> None:
        if cell is None or cell.is_hidden:
            return
        for message in self._output:
            message.body[1] = cell.body[0]
            link.send(Lane.IOPUB, message.parts())
        self._output.clear()
