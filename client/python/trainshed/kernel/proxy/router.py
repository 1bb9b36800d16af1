"""Decides what becomes of each message, through the kernel's lives and between them."""

import enum
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainshed.kernel.flags import Flags
from trainshed.kernel.link import ATTACH, Lane, Link, Note
from trainshed.kernel.messages import Json, Message
from trainshed.kernel.proxy import earlier, stand_in, wording
from trainshed.kernel.proxy.events import (
    Attached,
    Connected,
    Ended,
    Event,
    JobGone,
    Leaving,
    Notice,
    Received,
    Rested,
    Waiting,
)
from trainshed.kernel.proxy.files import Files
from trainshed.kernel.proxy.front_end import FrontEnd
from trainshed.kernel.proxy.lives import Lives
from trainshed.kernel.proxy.narrator import Narrator
from trainshed.kernel.proxy.recovery import Recovery
from trainshed.kernel.proxy.requests import Request, Requests
from trainshed.kernel.proxy.rest import Rest

# How long the first kernel_info_request waits for the real kernel's answer.
_INFO_PATIENCE = 3.0
# Jupyter interrupts a kernel just before it shuts it down, and that must not end a running cell.
_INTERRUPT_DELAY = 0.1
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
    # Idle and alive, with its GPU memory on the host; and then waiting for that to come back.
    PARKED = enum.auto()
    RETURNING = enum.auto()
    # Dead, with its diagnosis still to come.
    DEAD = enum.auto()


@dataclass
class _Life:
    link: Link = field(default_factory=Link)
    send: Callable[[bytes], None] | None = None
    files: Files | None = None
    rest: Rest | None = None
    # The kernel is gone, and the attempt is about to end.
    exited: bool = False
    comms: set[str] = field(default_factory=set)
    subshells: set[str] = field(default_factory=set)
    ran_code: bool = False
    # The variables that are being loaded, if that is known.
    restoring: list[str] = field(default_factory=list)


def _is_use(request: Request) -> bool:
    """Front ends send the other requests by themselves."""
    return request.lane is Lane.SHELL and request.message.type != "kernel_info_request"


class Router:
    """Call `advance` after each batch of the other calls, and a few times a second."""

    def __init__(self, front_end: FrontEnd, lives: Lives, flags: Flags, *, fresh: bool) -> None:
        """With `fresh` the first kernel starts empty, whatever its job holds."""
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
        self._recovery = Recovery(self._requests, self._narrator, fresh=fresh)
        # The cell that has asked to attach to a job, until that job's kernel has been given it.
        self._attach_cell: Request | None = None
        self._choosing_job = self._leaving = False
        self._interrupt_time: float | None = None
        self._folder = Path(os.getcwd())
        self._left_out = [
            earlier.notebook_name(),
            *(name for _, name in flags.job.get("mount", ())),
        ]
        self._brought: set[str] = set()
        # The cell whose edits have been sent, and an idle that waits for its cell's files.
        self._cell_with_edits: Request | None = None
        self._held_idle: Message | None = None
        self.finished = False
        self.restarts = False
        self._start()

    @property
    def full(self) -> bool:
        """If so, leave the shell's messages where they are."""
        return self._life.link.full or len(self._requests.held) >= _MOST_HELD

    @property
    def hurried(self) -> bool:
        return self._life.link.owes_ack or self._interrupt_time is not None

    @property
    def at_work(self) -> bool:
        """Whether a kernel may be alive that has variables."""
        if self._recovery.attaching:
            return True
        has_started = self._phase not in (Phase.ASLEEP, Phase.STARTING, Phase.RESTORING)
        return has_started and not self._life.exited

    @property
    def worth_waiting_for(self) -> bool:
        """After `close`: whether the kernel is about to exit, or has yet to hear of it."""
        life, goes_on = self._life, self._requests.running and not self.restarts
        return life.send is not None and not (goes_on and life.link.delivered)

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
        if self._held_idle:
            self._release_idle()  # Its files go on coming.
        elif self._phase is Phase.READY and (self._requests.running or not self._requests.held):
            self._interrupt_time = self._interrupt_time or time.monotonic() + _INTERRUPT_DELAY
        elif self._requests.running is None:
            text = "Interrupted while waiting for the kernel. The cell did not run."
            self._recovery.fail_held_cells(wording.error("KeyboardInterrupt", text))

    def close(self) -> None:
        """Has the kernel forget its variables and exit, or else save them and exit when idle."""
        self.finished = True
        self._life.link.send_note("close" if self.restarts else "leave")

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
                    elif frame.lane is Lane.FILE and self._life.files:
                        self._life.files.receive(frame)
                    else:
                        self._from_kernel(frame.lane, Message(frame.parts))
            case Ended():
                self._on_ended(event)
            case JobGone(summary, kept_by) if not self._leaving:
                self._narrator.tell_next_cell([f"The kernel's job ended. {summary}"])
                self._recovery.after_end_of_job(kept_by)
            case Rested() if self._phase is Phase.RETURNING:
                self._phase = Phase.READY
            case Rested() if self._phase is Phase.PARKED:
                self._doze("idle")
            case Leaving():
                self._leaving = True
            case Attached(refusal):
                self._on_attached(refusal)
            case Notice(text):
                self._narrator.tell_next_cell([text])

    def advance(self) -> None:
        if self._life.files:
            self._life.files.advance()
        if self._held_idle and not (self._life.files and self._life.files.busy):
            self._release_idle()
        if not self.finished and not self._awaits_other_job():
            self._pass_on_interrupt()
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
        if self._life.send:
            self._order_kernel()
        else:
            self._lives.wake()

    def _order_kernel(self) -> None:
        self._life.link.send_note(
            "start",
            session=self._front_end.session,
            checkpoint_dir=self._checkpoint_dir,
            **self._recovery.orders(),
        )

    def _pass_on_interrupt(self) -> None:
        if self._interrupt_time and time.monotonic() >= self._interrupt_time:
            self._interrupt_time = None
            if self._phase is Phase.READY:
                self._life.link.send_note("interrupt", paused=self._lives.paused)
                self._lives.let_answer()

    def _awaits_other_job(self) -> bool:
        """Acts on a cell that asks to attach, which needs no kernel."""
        cell = self._requests.first_held_cell
        is_next = cell and cell is not self._attach_cell and not self._requests.running
        if (
            cell
            and is_next
            and not self._choosing_job
            and (asked := ATTACH.fullmatch(cell.message.content["code"]))
        ):
            self._attach_cell, self._choosing_job = cell, True
            self._requests.begin(cell)
            self._lives.attach(asked[1])
        return self._choosing_job

    def _on_attached(self, refusal: str) -> None:
        self._choosing_job = self._leaving = False
        if refusal:
            if self._requests.first_held_cell is self._attach_cell:
                self._recovery.fail_held_cells(wording.error("CannotAttach", refusal))
            return
        self._phase = Phase.ASLEEP
        self._recovery.attach()

    def _release_idle(self) -> None:
        if self._held_idle:
            self._requests.from_kernel(Lane.IOPUB, self._held_idle)
        self._held_idle = None

    def _leave_dead_subshell(self, message: Message) -> None:
        """A front end sees no restart, so it keeps the subshells that an earlier life gave it."""
        if str(message.header.get("subshell_id")) in self._dead_subshells:
            message.drop_from_header("subshell_id")

    def _send_requests(self) -> None:
        files, cell = self._life.files, self._requests.first_held_cell
        if files and cell and not self._requests.running and not cell.message.is_hidden:
            if cell is not self._cell_with_edits:
                self._cell_with_edits = cell
                self._requests.begin(cell)
                files.send_edits()
            if files.sending:
                return
        for request in self._requests.take_sendable():
            message = request.message
            if request.is_cell:
                self._narrator.catch_up(request)
                self._interrupt_time = None  # It was meant for the cell before.
            if _is_use(request):
                self._last_use = time.monotonic()
            self._life.ran_code |= message.type == "execute_request"
            self._track_comms(message)
            self._life.link.send(request.lane, message.parts())

    def _doze_if_idle(self) -> None:
        if self._requests.running:
            self._last_use = time.monotonic()
        elif self._requests.quiet and 0 < self._idle_timeout <= time.monotonic() - self._last_use:
            self._doze("rest" if self._lives.can_park else "idle")

    def _doze(self, why: str) -> None:
        self._phase = Phase.DOZING
        self._life.link.send_note("doze", why=why)

    def _manage_without_kernel(self) -> None:
        if (
            self._phase is Phase.PARKED
            and self._life.rest
            and any(map(_is_use, self._requests.held))
        ):
            self._phase = Phase.RETURNING
            self._life.rest.end()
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
        if self._phase in (Phase.ASLEEP, Phase.PARKED) or self._narrator.blocked:
            return True
        waited = time.monotonic() - request.arrival
        return request.message.type == "kernel_info_request" and (
            self._kernel_info is not None or waited > _INFO_PATIENCE
        )

    def _shut_down(self, lane: Lane, request: Message) -> None:
        self.restarts = bool(request.content.get("restart"))
        content = {"status": "ok", "restart": self.restarts}
        self._front_end.answer(lane, request, content)
        self._front_end.publish("shutdown_reply", content, request)
        self.finished = True

    def _from_kernel(self, lane: Lane, message: Message) -> None:
        running, files = self._requests.running, self._life.files
        # A kernel that was attached to has another proxy's, which would look like a restart.
        message.set_session(self._front_end.session)
        if (
            message.status == "idle"
            and running
            and running.message.id == message.parent_id
            and files
            and files.busy
        ):
            self._held_idle = message
            return
        if message.type == "execute_reply":
            if running and running.message.id == message.parent_id and running.count:
                self._recovery.last_cell = running.count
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
            self._order_kernel()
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
                self._recovery.variables = note["names"]
            case "awake":
                self._phase = Phase.READY
                self._last_use = time.monotonic()
            case "resting":
                self._phase, self._life.rest = Phase.PARKED, self._lives.rest()
            case "retiring":
                self._phase = Phase.RETIRING
            case "notice":
                for line in note["lines"]:
                    self._narrator.tell_soon(line)
            case "files":
                self._on_files(note)
            case "placed" if self._life.files:
                self._life.files.on_placed(note)
            case "fetch" if self._life.files:
                self._life.files.fetch(note["patterns"])
            case "fetch":
                self._narrator.tell_soon("This kernel runs in place, so there is nothing to bring.")
            case "died":
                old = self._life
                ended = Ended("native_crash", note["summary"], note["advice"], note["evidence"])
                self._on_ended(ended, _Life(old.link, old.send, old.files))
            case "exited":
                self._life.exited = True
                if self._phase in (Phase.READY, Phase.DOZING, Phase.PARKED, Phase.RETURNING):
                    self._phase = Phase.DEAD
                # The agent waits for this before it lets the attempt end.
                self._life.link.acknowledge()

    def _on_files(self, note: Note) -> None:
        life = self._life
        life.files = life.files or Files(
            life.link,
            self._folder,
            self._left_out,
            self._lives.max_upload_bytes,
            self._brought,
            self._narrator.tell_soon,
        )
        life.files.on_report(note)

    def _on_ready(self, note: Note) -> None:
        self._phase = Phase.READY
        self._kernel_info = note["kernel_info"]
        self._last_use = time.monotonic()
        self._slept_by_choice = False
        self._recovery.on_ready(note)
        self._lives.note_ready()

    def _on_ended(self, ended: Ended, in_same_attempt: _Life | None = None) -> None:
        self._release_idle()
        phase, life = self._phase, self._life
        if life.rest:
            life.rest.end()
        self._phase, self._life = Phase.ASLEEP, in_same_attempt or _Life()
        self._cell_with_edits = None
        self._narrator.set_wait_reason("")
        self._dead_subshells |= life.subshells
        for request in self._requests.held:
            self._leave_dead_subshell(request.message)
        for comm_id in life.comms:
            self._close_comm(comm_id, None)
        if self.finished:
            return
        if self._leaving:
            self._requests.fail_sent(wording.error("KernelDied", "It was replaced."), lambda: None)
            return
        if phase in (Phase.RETIRING, Phase.ASLEEP):
            self._slept_by_choice = True
            self._requests.hold_sent()
        elif phase is Phase.RESTORING and not ended.final:
            if self._recovery.after_deadly_restore(ended, life.restoring):
                self._start()
        elif phase in (Phase.STARTING, Phase.RESTORING):
            self._recovery.after_failed_start(ended)
        else:
            self._recovery.after_death(ended)
            # One that dies with no code of the user's would only do so again.
            if life.ran_code and not ended.final:
                self._start()
        if ended.final:
            self._recovery.after_end_of_job(ended.kept_by)
