"""Decides what becomes of each message, through the kernel's lives and between them."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trainshed.kernel.flags import Flags
from trainshed.kernel.link import Lane, Link, Note
from trainshed.kernel.messages import Json, Message
from trainshed.kernel.proxy import stand_in, wording
from trainshed.kernel.proxy.events import (
    Connected,
    Ended,
    Event,
    JobGone,
    Notice,
    Received,
    Waiting,
)
from trainshed.kernel.proxy.front_end import FrontEnd
from trainshed.kernel.proxy.lives import Lives
from trainshed.kernel.proxy.narrator import Narrator
from trainshed.kernel.proxy.requests import Request, Requests

# How long the first kernel_info_request waits for the real kernel's answer.
_INFO_PATIENCE = 3.0
# After this many deaths while restoring that no variable is to blame for, the kernel starts empty.
_MOST_RESTORES = 3
_CAUSES_FROM_OUTSIDE = ("killed", "worker_lost")
_MOST_HELD = 10_000
_WAKING_REQUESTS = ("complete_request", "inspect_request", "debug_request")


class Phase(enum.Enum):
    # Nothing runs, and nothing will until a cell comes.
    ASLEEP = enum.auto()
    STARTING = enum.auto()
    RESTORING = enum.auto()
    READY = enum.auto()
    # Idle, and asked to exit if it can do so without loss.
    DOZING = enum.auto()
    # It has agreed to.
    RETIRING = enum.auto()
    # Dead, with its diagnosis still to come.
    DEAD = enum.auto()


@dataclass
class _Life:
    link: Link = field(default_factory=Link)
    send: Callable[[bytes], None] | None = None
    comms: set[str] = field(default_factory=set)
    subshells: set[str] = field(default_factory=set)
    ran_code: bool = False
    # The variables that are being loaded, if that is known.
    restoring: list[str] = field(default_factory=list)


class Router:
    """Call `advance` after each batch of the other calls, and a few times a second."""

    def __init__(self, front_end: FrontEnd, lives: Lives, flags: Flags) -> None:
        self._front_end = front_end
        self._lives = lives
        self._idle_timeout = flags.idle_timeout
        self._checkpoint_dir = flags.checkpoint_dir
        self._requests = Requests(front_end)
        self._narrator = Narrator(front_end, self._requests)
        self._phase = Phase.ASLEEP
        self._life = _Life()
        self._kernel_info: Json | None = None
        self._dead_subshells: set[str] = set()
        self._last_use = time.monotonic()
        self._slept_by_choice = False
        self._recovering = False
        self._restore_deaths = 0
        self._deadly: dict[str, str] = {}
        # What a loss would cost: the last cell that finished, and the variables after it.
        self._last_cell: int | None = None
        self._variables: list[str] = []
        self.finished = False
        self._start()

    @property
    def full(self) -> bool:
        """If so, leave the shell's messages where they are."""
        return self._life.link.full or len(self._requests.held) >= _MOST_HELD

    @property
    def hurried(self) -> bool:
        return self._life.link.owes_ack

    @property
    def connected(self) -> bool:
        return self._life.send is not None

    def from_front_end(self, lane: Lane, message: Message) -> None:
        self._leave_dead_subshell(message)
        if message.type == "shutdown_request":
            self._shut_down(lane, message)
        elif message.type == "interrupt_request":
            self.interrupt()
            self._front_end.answer(lane, message, {"status": "ok"})
        elif lane is Lane.STDIN:
            if self._phase is Phase.READY:
                self._life.link.send(lane, message.parts())
        elif message.type == "execute_request" and not isinstance(message.content.get("code"), str):
            refusal = wording.error("BadRequest", "The request has no code.")
            self._requests.fail(Request(lane, message), refusal)
        else:
            self._requests.held.append(Request(lane, message))

    def interrupt(self) -> None:
        if self._phase is Phase.READY:
            self._life.link.send_note("interrupt", paused=self._lives.paused)
            self._lives.let_answer()
        elif self._requests.running is None:
            text = "Interrupted while waiting for the kernel. The cell did not run."
            self._fail_held_cells(wording.error("KeyboardInterrupt", text))

    def close(self) -> None:
        """Asks the kernel to exit. `connected` is false once it has."""
        self.finished = True
        self._life.link.send_note("close")

    def from_server(self, event: Event) -> None:
        match event:
            case Waiting(reason):
                self._narrator.set_wait_reason(reason)
            case Connected(send):
                self._on_connected(send)
            case Received(data):
                for frame in self._life.link.receive(data):
                    if frame.lane is Lane.NOTE:
                        self._on_note(frame.note)
                    else:
                        self._from_kernel(frame.lane, Message(frame.parts))
            case Ended():
                self._on_ended(event)
            case JobGone(summary):
                self._narrator.tell_next_cell([f"The kernel's job ended. {summary}"])
                self._forget_variables()
            case Notice(text):
                self._narrator.tell_next_cell([text])

    def advance(self) -> None:
        if not self.finished:
            if self._phase is Phase.READY:
                self._send_requests()
                self._doze_if_idle()
            elif self._requests.held:
                self._manage_without_kernel()
            self._narrator.explain_wait()
        if self._life.send and (output := self._life.link.take_output()):
            self._life.send(output)

    def _start(self) -> None:
        self._phase = Phase.STARTING
        # Until now the job was waiting only to be wanted.
        self._narrator.set_wait_reason("")
        self._lives.wake()

    def _leave_dead_subshell(self, message: Message) -> None:
        """A front end sees no restart, so it keeps the subshells that an earlier life gave it."""
        if str(message.header.get("subshell_id")) in self._dead_subshells:
            message.drop_from_header("subshell_id")

    def _send_requests(self) -> None:
        for request in self._requests.take_sendable():
            message = request.message
            if request.is_cell:
                self._narrator.catch_up(request)
            if request.lane is Lane.SHELL and message.type != "kernel_info_request":
                self._last_use = time.monotonic()
            self._life.ran_code |= message.type == "execute_request"
            self._track_comms(message)
            self._life.link.send(request.lane, message.parts())

    def _doze_if_idle(self) -> None:
        if self._requests.running:
            self._last_use = time.monotonic()
        elif self._requests.quiet and 0 < self._idle_timeout <= time.monotonic() - self._last_use:
            self._phase = Phase.DOZING
            self._life.link.send_note("doze")

    def _manage_without_kernel(self) -> None:
        if self._phase is Phase.ASLEEP and any(map(self._wakes, self._requests.held)):
            self._start()
        if self._requests.running is None and (cell := self._requests.first_held_cell):
            self._requests.begin(cell)
        for request in self._requests.take_held(self._needs_stand_in):
            message = request.message
            if message.type == "comm_open":
                self._close_comm(message.content.get("comm_id"), message)
            info = self._kernel_info or stand_in.guessed_kernel_info()
            self._front_end.answer(request.lane, message, stand_in.reply_to(message, info))

    def _wakes(self, request: Request) -> bool:
        kind = request.message.type
        return kind == "execute_request" or (self._slept_by_choice and kind in _WAKING_REQUESTS)

    def _needs_stand_in(self, request: Request) -> bool:
        if request.is_cell:
            return False
        if self._phase is Phase.ASLEEP or self._narrator.blocked:
            return True
        waited = time.monotonic() - request.arrival
        return request.message.type == "kernel_info_request" and (
            self._kernel_info is not None or waited > _INFO_PATIENCE
        )

    def _shut_down(self, lane: Lane, request: Message) -> None:
        content = {"status": "ok", "restart": bool(request.content.get("restart"))}
        self._front_end.answer(lane, request, content)
        self._front_end.publish("shutdown_reply", content, request)
        self.finished = True

    def _from_kernel(self, lane: Lane, message: Message) -> None:
        running = self._requests.running
        if message.type == "execute_reply":
            if running and running.message.id == message.parent_id and running.count:
                self._last_cell = running.count
            # `exit` ends the kernel for good, as it ends any other.
            self.finished |= any(
                item.get("source") == "ask_exit" and not item.get("keepkernel")
                for item in message.content.get("payload", ())
            )
        elif message.type == "create_subshell_reply" and "subshell_id" in message.content:
            self._life.subshells.add(message.content["subshell_id"])
        self._track_comms(message)
        self._requests.from_kernel(lane, message)

    def _track_comms(self, message: Message) -> None:
        if message.type == "comm_open":
            self._life.comms.add(str(message.content.get("comm_id")))
        elif message.type == "comm_close":
            self._life.comms.discard(str(message.content.get("comm_id")))

    def _close_comm(self, comm_id: object, parent: Message | None) -> None:
        self._front_end.publish("comm_close", {"comm_id": comm_id, "data": {}}, parent)

    def _on_connected(self, send: Callable[[bytes], None]) -> None:
        if self._life.send is None:
            self._life.link.send_note(
                "start",
                session=self._front_end.session,
                next_count=self._requests.next_count,
                restore=self._restore_deaths < _MOST_RESTORES,
                leave_out=self._deadly,
                checkpoint_dir=self._checkpoint_dir,
            )
        self._life.send = send
        self._life.link.reconnect()

    def _on_note(self, note: Note) -> None:
        match note["kind"]:
            case "restoring":
                self._phase = Phase.RESTORING
                self._life.restoring = note["names"]
            case "ready":
                self._on_ready(note)
            case "variables":
                self._variables = note["names"]
            case "awake":
                self._phase = Phase.READY
                self._last_use = time.monotonic()
            case "retiring":
                self._phase = Phase.RETIRING
            case "exited":
                if self._phase in (Phase.READY, Phase.DOZING):
                    self._phase = Phase.DEAD
                # The agent waits for this before it lets the attempt end.
                self._life.link.acknowledge()

    def _on_ready(self, note: Note) -> None:
        self._phase = Phase.READY
        self._kernel_info = note["kernel_info"]
        self._last_use = time.monotonic()
        report = note["report"]
        lines, whole = wording.recovery(report, self._last_cell)
        if self._restore_deaths >= _MOST_RESTORES:
            lines, whole = [wording.loss(self._variables)], False
        if self._recovering:
            self._narrator.end_recovery("Recovered.", lines, whole=whole)
        elif not whole:
            self._narrator.tell_next_cell(lines)
        self._last_cell = report["cell"]
        self._variables = report["restored"]
        self._recovering = False
        self._slept_by_choice = False
        self._restore_deaths = 0
        self._deadly = {}

    def _on_ended(self, ended: Ended) -> None:
        phase, life = self._phase, self._life
        self._phase, self._life = Phase.ASLEEP, _Life()
        self._narrator.set_wait_reason("")
        self._dead_subshells |= life.subshells
        for request in self._requests.held:
            self._leave_dead_subshell(request.message)
        for comm_id in life.comms:
            self._close_comm(comm_id, None)
        if self.finished:
            return
        if phase is Phase.RETIRING:
            self._slept_by_choice = True
        elif phase is Phase.RESTORING and not ended.final:
            self._after_deadly_restore(ended, life.restoring)
        elif phase in (Phase.STARTING, Phase.RESTORING):
            self._after_failed_start(ended)
        else:
            self._after_death(ended, life)
        if ended.final:
            self._forget_variables()

    def _after_death(self, ended: Ended, life: _Life) -> None:
        cell = self._requests.running
        if cell is None or cell.replied or cell.silent:
            self._narrator.tell_next_cell([f"The kernel died. {wording.diagnosis(ended)}"])

        def show_recovery() -> None:
            if cell and not ended.final:
                self._narrator.start_recovery(cell.message)

        self._requests.fail_sent(wording.death("KernelDied", ended), show_recovery)
        if cell:
            self._requests.abort_cells()
        self._recovering = True
        # One that dies with no code of the user's would only do so again.
        if life.ran_code and not ended.final:
            self._start()

    def _after_deadly_restore(self, ended: Ended, variables: list[str]) -> None:
        if variables and ended.cause not in _CAUSES_FROM_OUTSIDE:
            self._deadly |= dict.fromkeys(variables, "restoring it killed the kernel")
            what = f"Restoring {wording.names(variables)} killed the kernel."
        else:
            self._restore_deaths += 1
            what = "The kernel died while its variables were being restored."
        self._narrator.tell_next_cell([f"{what} {wording.diagnosis(ended)}"])
        if self._restore_deaths <= _MOST_RESTORES:
            self._start()
        else:
            self._after_failed_start(ended)

    def _after_failed_start(self, ended: Ended) -> None:
        if self._recovering:
            lines = [f"A new kernel could not start. {wording.diagnosis(ended)}"]
            self._narrator.end_recovery("Not recovered.", lines, whole=False)
        self._fail_held_cells(wording.death("KernelCannotStart", ended))

    def _fail_held_cells(self, error: Json) -> None:
        if cell := self._requests.first_held_cell:
            self._requests.held.remove(cell)
            self._narrator.catch_up(cell)
            self._requests.fail(cell, error)
            self._requests.abort_cells()

    def _forget_variables(self) -> None:
        if self._last_cell or self._variables:
            self._narrator.tell_next_cell([wording.loss(self._variables)])
        self._last_cell = None
        self._recovering = False
        self._variables = []
        self._restore_deaths = 0
        self._deadly = {}
