"""Puts Trainshed's own words where the user will see them: in a cell."""

import re
import time
import uuid
from collections.abc import Sequence

from trainshed.kernel.messages import Json, Message
from trainshed.kernel.proxy import wording
from trainshed.kernel.proxy.front_end import FrontEnd
from trainshed.kernel.proxy.requests import Request, Requests

# A shorter wait is not worth a line.
_NOTABLE_WAIT = 1.0
_GREY = "var(--jp-border-color0,#9e9e9e)"
_GREEN = "var(--jp-success-color1,#388e3c)"
_ORANGE = "var(--jp-warn-color1,#f57c00)"


class Narrator:
    def __init__(self, front_end: FrontEnd, requests: Requests) -> None:
        self._front_end = front_end
        self._requests = requests
        self._wait_reason = ""
        self._wait_start = 0.0
        self._last_wait_told: tuple[str, str] | None = None
        self._for_next_cell: list[str] = []
        # Under the cell that died: the display that says how the recovery is going.
        self._banner: tuple[str, Message] | None = None
        self._last_update: Json | None = None

    @property
    def blocked(self) -> bool:
        """Whether something has been keeping the kernel waiting."""
        return bool(self._wait_reason) and time.monotonic() - self._wait_start >= _NOTABLE_WAIT

    def set_wait_reason(self, reason: str) -> None:
        if not self._wait_reason:
            self._wait_start = time.monotonic()
        self._wait_reason = reason

    def explain_wait(self) -> None:
        if not self.blocked:
            return
        cell = self._requests.running or self._requests.first_held_cell
        if cell is None or cell.message.is_hidden:
            return
        self.catch_up(cell)
        # The figures in a reason change all the time.
        gist = (cell.message.id, re.sub(r"[\d.]+", "", self._wait_reason))
        if gist != self._last_wait_told:
            self._last_wait_told = gist
            self._requests.tell(cell, wording.notice([self._wait_reason]))

    def tell_next_cell(self, lines: Sequence[str]) -> None:
        self._for_next_cell += [line for line in lines if line not in self._for_next_cell]

    def drop(self, words: str) -> None:
        """Takes back what the next cell was to be told with those words in it."""
        self._for_next_cell = [line for line in self._for_next_cell if words not in line]

    def tell_soon(self, line: str) -> None:
        """To the running cell, or else to the next."""
        if (cell := self._requests.running) and not (cell.message.is_hidden or cell.idle_time):
            self._requests.tell(cell, wording.notice([line]))
        else:
            self.tell_next_cell([line])

    def catch_up(self, cell: Request) -> None:
        """Says what has happened since the last cell."""
        if cell.message.is_hidden:
            return
        if self._last_update:
            # Again, for clients such as nbclient that hear only what the current cell causes.
            self._front_end.publish("update_display_data", self._last_update, cell.message)
            self._last_update = None
        if self._for_next_cell:
            self._requests.tell(cell, wording.notice(self._for_next_cell))
            self._for_next_cell = []

    def start_recovery(self, cell: Message) -> None:
        self._banner = (uuid.uuid4().hex, cell)
        data = wording.banner("Recovering.", ["A new kernel is starting."], _GREY)
        self._front_end.publish("display_data", _display(data, self._banner[0]), cell)

    def end_recovery(self, title: str, lines: Sequence[str], *, whole: bool) -> None:
        """A loss is told to the next cell too, which may be far from the one that died."""
        if self._banner is None or not whole:
            self.tell_next_cell(lines)
        if self._banner is not None:
            display_id, cell = self._banner
            self._banner = None
            data = wording.banner(title, lines, _GREEN if whole else _ORANGE)
            self._last_update = _display(data, display_id)
            self._front_end.publish("update_display_data", self._last_update, cell)


def _display(data: Json, display_id: str) -> Json:
    return {"data": data, "metadata": {}, "transient": {"display_id": display_id}}
