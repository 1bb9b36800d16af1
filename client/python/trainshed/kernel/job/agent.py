"""Relays between the proxy and the real kernel, for one attempt.

It is a process of its own so that it goes on while the kernel holds the GIL, and after the kernel
has died: it delivers the last output, and then ends as the kernel did, for the diagnosis. With no
proxy it lets a running cell finish, and then has the kernel save and exit.
"""

import math
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import zmq

from trainshed.kernel.job.child import STREAMS, Child
from trainshed.kernel.job.files import Files
from trainshed.kernel.job.last_words import topic_of
from trainshed.kernel.job.orphans import Orphans, is_output
from trainshed.kernel.job.pulse import Pulse
from trainshed.kernel.job.savers import WATCH_INTERVAL
from trainshed.kernel.job.spares import Spares
from trainshed.kernel.job.uplink import Uplink
from trainshed.kernel.link import ACK_DELAY, KERNEL_FOLDER, Lane, Link, Note
from trainshed.kernel.messages import Message

_GREETING_INTERVAL = 0.02
# What a dead kernel had sent is all here once its sockets have been quiet for this long.
_QUIET = 0.03
# How long a kernel that is told to exit has for its exit handlers.
_EXIT_PATIENCE = 1.5
# How long the last output may take to reach the proxy, once the worker wants the job gone.
_LAST_DELIVERY = 0.5
_START_PATIENCE = 1.0
_MOST_AT_ONCE = 256
# How often a kernel that has no proxy, and has stayed awake, is asked again.
_DOZE_INTERVAL = 600.0
# However short the lease, the proxy has this long to connect at first.
_FIRST_PATIENCE = 30.0
_RECORD_OF_FILES = "files.json"


class Agent:
    def __init__(self, channel: Path, checkpoints: Path, *, lease: float, is_upload: bool) -> None:
        self._uplink = Uplink(channel, self._on_takeover)
        self._folder = checkpoints / KERNEL_FOLDER
        self._lease = lease or math.inf
        self._pulse = Pulse(checkpoints)
        self._spares = Spares(channel.parent, self._folder)
        self._orphans = Orphans(self._folder)
        self._files = Files(Path.cwd(), self._folder / _RECORD_OF_FILES) if is_upload else None
        self._child: Child | None = None
        # The proxy's orders for the latest kernel, and what a proxy that takes over needs to know.
        self._orders: Note = {}
        self._state: Note = {}
        self._session = ""
        self._greeted_files = False
        # Native output goes to the latest cell.
        self._cell: Message | None = None
        self._dropped_output = False
        # The proxy has asked for a fresh start, or has said that it is going for good.
        self._closing = False
        self._left = False
        self._retiring = False
        self._next_doze = 0.0
        self._stop_time: float | None = None
        self._forget_kernel()

        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # SIGABRT is the worker's call for stacks. Only the kernel's are of use.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGABRT):
            signal.signal(number, lambda *_: None)

    def _forget_kernel(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
        self._state = {}
        # The kernel's "ready", kept back until its sockets have answered.
        self._unconfirmed: Note | None = None
        self._next_greeting = 0.0
        self._greetings: set[str] = set()
        self._subscribed = False
        self._unfinished_cells: set[str] = set()
        self._unstarted_cells: set[str] = set()
        # An interrupt for a cell that has not begun, and when to stop waiting for it to.
        self._interrupt_on_start = False
        self._interrupt_time: float | None = None

    @property
    def _link(self) -> Link:
        return self._uplink.link

    @property
    def _alone(self) -> bool:
        """Whether nobody is expected back soon."""
        since = self._uplink.alone_since
        patience = self._lease if self._session else max(self._lease, _FIRST_PATIENCE)
        return since is not None and (self._left or time.monotonic() - since > patience)

    @property
    def _backed_up(self) -> bool:
        return self._link.full and not self._alone

    def run(self) -> NoReturn:
        while True:
            while self._child is None:
                if self._stop_time is not None or self._left or self._alone:
                    self._link.send_note("retiring")
                    self._end(0)
                self._step()
            child = self._child
            while child.process.poll() is None:
                if self._stop_time is not None and time.monotonic() > self._stop_time:
                    child.process.kill()
                self._step()
            self._hear_last_words(child)
            if not self._carry_on_without(child):
                self._end(0 if self._closing or self._retiring else child.process.returncode)

    def _hear_last_words(self, child: Child) -> None:
        self._read_notes(child)
        child.savers.outlive_kernel()
        self._pulse.running_cells = 0
        self._pulse.end_chore()
        # A process that the kernel left behind may write for ever, so only the sockets count.
        while self._step(_QUIET) & set(child.sockets.values()) or self._backed_up:
            if self._overdue():
                break
        self._read_outputs(child)
        for name, words in child.last_words.items():
            self._print(name, words.after(child.relayed[topic_of(name)]))
        for output in child.outputs.values():
            output.flush()

    def _carry_on_without(self, child: Child) -> bool:
        """Returns whether the attempt goes on after that kernel's end."""
        if self._stop_time is not None or self._left or self._alone:
            return False
        if child.is_spare:
            # It never began: one of its modules had changed, or the worker had just ended it.
            self._forget_kernel()
            self._start_kernel()
            return True
        if not self._state or not (diagnosis := self._spares.diagnose(child.process.returncode)):
            return False
        while child.savers.at_work:
            self._step()
        self._forget_kernel()
        self._link.send_note("died", **diagnosis)
        return True

    def _end(self, status: int) -> NoReturn:
        self._spares.discard()
        for path in self._folder.iterdir() if self._closing and self._folder.exists() else ():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _RECORD_OF_FILES:
                path.unlink()
        if self._files and self._greeted_files:
            self._files.report(self._link)
        self._link.send_note("exited")
        self._uplink.flush()
        # The cell before the fatal one may still be on its way to the disk.
        while self._child and self._child.savers.at_work and not self._closing:
            self._step()
        while not self._link.delivered and not self._overdue() and not self._alone:
            self._step()
        if not self._link.delivered and not self._closing:
            self._orphans.leave(self._link, os.environ["TRAINSHED_ATTEMPT"])
        _end_as(status)

    def _overdue(self) -> bool:
        return self._stop_time is not None and time.monotonic() > self._stop_time + _LAST_DELIVERY

    def _step(self, timeout: float | None = None) -> set[object]:
        """Waits for something to do and does it. Returns what was ready."""
        child = self._child
        self._uplink.flush()  # What was sent between two steps must not wait out the poll.
        wanted: list[tuple[Any, int]] = [(self._signals, zmq.POLLIN), *self._uplink.interests()]
        if child and not child.notes.closed:
            wanted.append((child.notes.socket.fileno(), zmq.POLLIN))
        if self._backed_up:
            # The kernel's output waits in its sockets and pipes, and the wait is not its fault.
            self._pulse.hear()
        elif child:
            wanted += [(end, zmq.POLLIN) for end in child.sockets.values()]
            wanted += [(out.reader, zmq.POLLIN) for out in child.outputs.values() if not out.closed]
        if timeout is None and child and child.savers.at_work:
            timeout = WATCH_INTERVAL
        elif timeout is None:
            hurried = self._link.owes_ack or self._stop_time
            timeout = ACK_DELAY if hurried else self._pulse.interval
            timeout = _GREETING_INTERVAL if self._unconfirmed else timeout
        ready: set[object] = {source for source, _ in zmq.zmq_poll(wanted, int(timeout * 1000))}

        if self._signals in ready:
            self._on_signals(os.read(self._signals, 256))
        if child:
            self._serve_kernel(child, ready)
        for frame in self._uplink.receive(ready):
            if frame.lane is Lane.NOTE:
                self._on_proxy_note(frame.note)
            elif frame.lane is Lane.FILE and self._files:
                self._files.receive(self._link, frame)
            elif self._child and self._child.sockets:
                self._to_kernel(self._child, frame.lane, Message(frame.parts))
        if self._files and self._greeted_files:
            connected = self._uplink.alone_since is None
            self._files.advance(self._link, cell_runs=connected and self._pulse.running_cells > 0)
        self._spares.advance(self._session if self._state and not self._alone else None)
        self._uplink.flush()
        self._pulse.beat()
        return ready

    def _serve_kernel(self, child: Child, ready: set[object]) -> None:
        self._read_notes(child)
        if self._interrupt_time and time.monotonic() > self._interrupt_time:
            self._interrupt_time = None
            if self._interrupt_on_start:
                child.interrupt()  # The cell may be stuck behind a widget's callback.
        self._doze_if_alone(child)
        child.savers.watch()
        if child.savers.holding:
            self._pulse.hear()
        if any(output.reader in ready for output in child.outputs.values()):
            self._read_outputs(child)
        for lane, end in child.sockets.items():
            for _ in range(_MOST_AT_ONCE if end in ready else 0):
                try:
                    self._from_kernel(child, lane, Message(end.recv_multipart(zmq.NOBLOCK)))
                except zmq.Again:
                    break
                except ValueError:
                    continue  # A cell's own writing on the kernel's socket.
                if self._backed_up:
                    break
        if self._unconfirmed and time.monotonic() >= self._next_greeting:
            # A subscription takes effect unannounced, so ask until the asking is heard on IOPub.
            greeting = Message.make(self._session, "kernel_info_request", {})
            self._greetings.add(greeting.id)
            child.sockets[Lane.SHELL].send_multipart(greeting.parts())
            self._next_greeting = time.monotonic() + _GREETING_INTERVAL

    def _doze_if_alone(self, child: Child) -> None:
        if not (self._left or self._alone) or self._pulse.running_cells or self._unstarted_cells:
            self._next_doze = 0.0
        elif self._state and time.monotonic() > self._next_doze:
            self._next_doze = time.monotonic() + _DOZE_INTERVAL
            child.notes.send("doze", why="shutdown" if self._left else "lease")

    def _on_takeover(self, old: Link) -> None:
        self._orphans.adopt(old.undelivered)
        self._orphans.requests |= self._unfinished_cells
        self._cell = None
        self._left = self._greeted_files = False

    def _on_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers:
            self._stop()
        if signal.SIGABRT in numbers:
            self._stop_time = time.monotonic()

    def _stop(self) -> None:
        if self._stop_time is not None:
            return
        self._stop_time = time.monotonic()
        if self._child and self._child.sockets:
            self._stop_time += _EXIT_PATIENCE
            if self._pulse.running_cells and not self._closing:
                # The cell should end with the reason for the stop, not with KeyboardInterrupt.
                self._child.savers.release()
                self._child.process.terminate()
                return
            self._child.interrupt()
            request = Message.make(self._session, "shutdown_request", {"restart": False})
            self._greetings.add(request.id)
            self._child.sockets[Lane.CONTROL].send_multipart(request.parts())

    def _on_proxy_note(self, note: Note) -> None:
        if note["kind"] == "start":
            self._on_start(note)
        elif note["kind"] == "files" and self._files:
            self._files.on_note(note)
        elif note["kind"] == "leave":
            self._left = True
        elif note["kind"] == "close":
            self._closing = True
            self._stop()
        elif self._child is None:
            return
        elif note["kind"] == "doze":
            self._child.notes.send("doze", why=note["why"])
        elif note["kind"] == "interrupt":
            self._pulse.awaits_user = False
            if note["paused"]:
                self._child.notes.send("out_of_memory")
            # Between cells the kernel ignores the signal.
            if self._unstarted_cells and not self._pulse.running_cells:
                self._interrupt_on_start = True
                self._interrupt_time = time.monotonic() + _START_PATIENCE
            else:
                self._child.interrupt()

    def _on_start(self, orders: Note) -> None:
        self._session, self._orders = orders["session"], orders
        if self._files and not self._greeted_files:
            self._greeted_files = True
            self._files.greet(self._link)
        if self._child is None and self._stop_time is None:
            self._orphans.clear_folder(adopt=orders["attaches"])
            self._start_kernel()
        elif self._child is None or self._child.process.poll() is not None or self._retiring:
            self._link.send_note("retiring")  # The next attempt will have a kernel for this proxy.
        elif self._state:
            busy = bool(self._pulse.running_cells)
            self._link.send_note("ready", **self._state, report={"alive": True, "busy": busy})

    def _start_kernel(self) -> None:
        self._pulse.start_chore()
        self._child = self._spares.take(self._session)
        self._child.begin(self._orders)

    def _read_notes(self, child: Child) -> None:
        for note in child.notes.receive():
            self._on_kernel_note(child, note)

    def _on_kernel_note(self, child: Child, note: Note) -> None:
        match note["kind"]:
            case "begun":
                child.is_spare = False
            case "imports":
                self._spares.want()
            case "saved":
                self._retiring = True
                self._link.send_note("retiring")
                self._stop()
            case "ready":
                child.connect()
                self._unconfirmed = note
            case "cells":
                child.cell_names.update(note["names"])
            case "accepted":
                self._unstarted_cells.discard(note["request"])
                if self._interrupt_on_start:
                    self._interrupt_on_start = False
                    child.interrupt()
            case "running":
                self._pulse.end_chore()
                self._pulse.running_cells += 1
            case "done":
                self._pulse.running_cells = max(0, self._pulse.running_cells - 1)
                self._pulse.awaits_user = False
            case "saving":
                child.savers.replace(note["processes"])
            case kind:
                self._retiring |= kind == "retiring"
                if kind == "variables" and self._state:
                    self._state["variables"] = note["names"]
                self._link.send_note(kind, **note)

    def _to_kernel(self, child: Child, lane: Lane, message: Message) -> None:
        if message.type == "execute_request":
            self._unstarted_cells.add(message.id)
            self._unfinished_cells.add(message.id)
            self._cell = message
            self._orphans.show_under(message, self._link)
            if not self._pulse.running_cells:
                self._pulse.start_chore()
        elif lane is Lane.STDIN:
            self._pulse.awaits_user = False
            self._pulse.hear()
        child.sockets[lane].send_multipart(message.parts())

    def _from_kernel(self, child: Child, lane: Lane, message: Message) -> None:
        if message.type == "stream" and message.route:
            child.relayed[message.route[0]] += len(message.content.get("text", ""))
        if message.parent_id in self._greetings:
            self._on_greeting_heard(lane, message)
            return
        if message.type == "iopub_welcome" or self._unconfirmed:
            return
        if lane is Lane.IOPUB and message.type != "status":
            self._pulse.hear()
        if lane is Lane.STDIN:
            self._pulse.awaits_user = True
        elif message.type == "debug_event" and message.content["event"] in ("stopped", "continued"):
            self._pulse.awaits_user = message.content["event"] == "stopped"
        elif message.type == "execute_reply" and message.parent_id in self._unstarted_cells:
            # It was refused or aborted.
            self._unstarted_cells.discard(message.parent_id)
            self._interrupt_on_start = False
            self._pulse.end_chore()
        elif message.status == "idle":
            # Front ends take no more output for a cell after its idle.
            self._read_outputs(child)
            if message.parent_id in self._unfinished_cells:
                self._unfinished_cells.remove(message.parent_id)
                self._read_notes(child)
                if self._files and self._greeted_files:
                    self._files.report(self._link)
        if message.type == "execute_input":
            self._state["next_count"] = message.content["execution_count"] + 1
        self._pass_on(lane, message)

    def _pass_on(self, lane: Lane, message: Message) -> None:
        if self._link.full and self._alone and is_output(lane, message):
            self._drop(message)
        elif message.parent_id in self._orphans.requests:
            self._orphans.add(lane, message)
            self._orphans.show_under(self._cell, self._link)
        else:
            self._dropped_output &= not is_output(lane, message)
            self._link.send(lane, message.parts())

    def _drop(self, message: Message) -> None:
        """Holding it back would hold up the cell, with nobody there to read it."""
        if not self._dropped_output:
            self._dropped_output = True
            job = os.environ["TRAINSHED_JOB_ID"]
            text = f"\ntrainshed: what was printed from here on is in `trainshed logs {job}`\n"
            notice = Message.make(
                self._session, "stream", {"name": "stderr", "text": text}, message.parent()
            )
            self._link.send(Lane.IOPUB, notice.parts())
        sys.stdout.buffer.write(message.content.get("text", "").encode(errors="replace"))
        sys.stdout.flush()

    def _on_greeting_heard(self, lane: Lane, message: Message) -> None:
        self._subscribed |= lane is Lane.IOPUB
        if self._unconfirmed and message.type == "kernel_info_reply":
            self._unconfirmed["kernel_info"] = message.content
        if self._unconfirmed and self._subscribed and "kernel_info" in self._unconfirmed:
            self._link.send_note("ready", **self._unconfirmed)
            self._state = {
                name: self._unconfirmed[name] for name in ("kernel_info", "next_count", "variables")
            }
            self._unconfirmed = None
            self._pulse.end_chore()

    def _read_outputs(self, child: Child) -> None:
        for name, output in child.outputs.items():
            text = output.read()
            if name in STREAMS:
                self._print(name, text)

    def _print(self, stream: str, text: str) -> None:
        if text and self._cell:
            content = {"name": stream, "text": text}
            message = Message.make(self._session, "stream", content, self._cell, route=[b"stream"])
            self._pass_on(Lane.IOPUB, message)


def _end_as(status: int) -> NoReturn:
    """`status` is as `subprocess` gives it: negative for a signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)
