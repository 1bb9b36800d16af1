"""The front ends' requests: those held back, and those that the kernel has yet to finish.

Whatever becomes of the kernel, each gets its busy, its reply and its idle, once.

The kernel is given one cell at a time. Otherwise a crash could swallow the reply to the cell
before, and nobody could tell which of the two had died.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from trainshed.kernel.link import Lane
from trainshed.kernel.messages import Json, Message
from trainshed.kernel.proxy.front_end import FrontEnd

# A kernel that has gone idle after a request, and this much later has not replied, never will.
_REPLY_PATIENCE = 5.0


@dataclass
class Request:
    lane: Lane
    message: Message
    arrival: float = field(default_factory=time.monotonic)
    began: bool = False
    replied: bool = False
    idle_time: float | None = None
    # Its number, once it has gone to the kernel as a cell.
    count: int | None = None

    @property
    def is_cell(self) -> bool:
        """Whether it runs code in the main shell. A subshell's requests wait for nothing."""
        return (
            self.message.type == "execute_request"
            and self.lane is Lane.SHELL
            and not self.message.header.get("subshell_id")
        )

    @property
    def silent(self) -> bool:
        return bool(self.message.content.get("silent"))

    @property
    def waits_for_cells(self) -> bool:
        # A running cell may be awaiting a widget's message.
        return (
            self.lane is Lane.SHELL
            and not self.message.header.get("subshell_id")
            and self.message.type not in ("comm_open", "comm_msg", "comm_close")
        )


class Requests:
    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self.held: deque[Request] = deque()
        self._sent: dict[str, Request] = {}
        self.running: Request | None = None
        self.next_count = 1

    @property
    def quiet(self) -> bool:
        return not self.held and not self._sent

    @property
    def first_held_cell(self) -> Request | None:
        return next((request for request in self.held if request.is_cell), None)

    def take_held(self, wanted: Callable[[Request], bool]) -> list[Request]:
        taken: list[Request] = []
        kept: deque[Request] = deque()
        for request in self.held:
            (taken if wanted(request) else kept).append(request)
        self.held = kept
        return taken

    def take_sendable(self) -> list[Request]:
        """What may go to the kernel now. From here on it counts as sent."""
        for request in list(self._sent.values()):
            if request.idle_time and time.monotonic() - request.idle_time > _REPLY_PATIENCE:
                self._forget(request)

        def sendable(request: Request) -> bool:
            if self.running and request.waits_for_cells:
                return False
            if request.message.wants_reply:
                self._sent[request.message.id] = request
            if request.is_cell:
                self._start(request)
            return True

        return self.take_held(sendable) if self.held else []

    def begin(self, request: Request) -> None:
        if not request.began:
            request.began = True
            self._front_end.announce("busy", request.message)

    def tell(self, cell: Request, text: str) -> None:
        self.begin(cell)
        self._front_end.publish("stream", {"name": "stderr", "text": text}, cell.message)

    def from_kernel(self, lane: Lane, message: Message) -> None:
        """Passes a message on to the front ends, and notes what it settles."""
        request = self._sent.get(message.parent_id)
        if request is None and message.status == "busy" and message.parent_id:
            # A comm's message counts only from here, since it may get neither busy nor idle.
            request = Request(Lane.SHELL, message.parent(), replied=True)
            self._sent[message.parent_id] = request
        if request and lane is Lane.IOPUB:
            if request.is_cell and (message.type == "execute_input" or message.status == "busy"):
                return  # Both were published when it was sent, since a quick crash loses them.
            request.began |= message.status == "busy"
            if message.status == "idle":
                request.idle_time = time.monotonic()
        self._front_end.send(lane, message)
        if request is None:
            return
        if lane is request.lane:
            request.replied = True
            if message.type == "execute_reply":
                self._after_reply(request, message.content)
        if request.idle_time and request.replied:
            self._forget(request)

    def fail(self, request: Request, error: Json, then: Callable[[], None] | None = None) -> None:
        """Ends a request in the kernel's place. `then` may add to a cell's output."""
        self.begin(request)
        content = {"status": "error", **error}
        if request.message.type == "execute_request":
            content["execution_count"] = request.count or self.next_count - 1
            if not request.replied and not request.silent:
                self._front_end.publish("error", error, request.message)
                if then:
                    then()
        self._finish(request, content)

    def hold_sent(self) -> None:
        """The kernel went to sleep without having seen them."""
        for request in reversed(list(self._sent.values())):
            self._forget(request)
            if not request.replied:
                self.next_count = request.count or self.next_count
                self.held.appendleft(request)

    def fail_sent(self, error: Json, then: Callable[[], None]) -> None:
        """The kernel is dead: ends all that it had been given."""
        for request in list(self._sent.values()):
            self.fail(request, error, then if request is self.running else None)

    def abort_cells(self) -> None:
        for cell in self.take_held(lambda request: request.is_cell):
            self.begin(cell)
            self._finish(cell, {"status": "aborted"})

    def _start(self, cell: Request) -> None:
        self.running = cell
        self.begin(cell)
        content = cell.message.content
        if cell.silent:
            return
        announcement = {"code": content["code"], "execution_count": self.next_count}
        self._front_end.publish("execute_input", announcement, cell.message)
        if content.get("store_history", True) and content["code"].strip():
            cell.count = self.next_count
            self.next_count += 1

    def _after_reply(self, request: Request, reply: Json) -> None:
        if isinstance(count := reply.get("execution_count"), int):
            self.next_count = count + 1
        elif request.count:
            self.next_count = request.count  # The kernel aborted it.
        stops = request.message.content.get("stop_on_error", True) and not request.silent
        if request.is_cell and reply.get("status") == "error" and stops:
            self.abort_cells()

    def _finish(self, request: Request, content: Json) -> None:
        if request.message.wants_reply and not request.replied:
            self._front_end.reply(request.lane, request.message, content)
        if request.idle_time is None:
            self._front_end.announce("idle", request.message)
        self._forget(request)

    def _forget(self, request: Request) -> None:
        self._sent.pop(request.message.id, None)
        if request is self.running:
            self.running = None
