"""Relays between the proxy and the real kernel, for one life of the kernel.

It is a process of its own so that it goes on while the kernel holds the GIL, and after the kernel
has died: it delivers the last output, and then ends as the kernel did, for the diagnosis.
"""

import os
import resource
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import zmq

from trainshed.kernel.job.child import STREAMS, Child
from trainshed.kernel.job.last_words import topic_of
from trainshed.kernel.job.pulse import Pulse
from trainshed.kernel.job.savers import WATCH_INTERVAL
from trainshed.kernel.job.uplink import Uplink
from trainshed.kernel.link import ACK_DELAY, Lane, Note
from trainshed.kernel.messages import Message

_GREETING_INTERVAL = 0.05
# What a dead kernel had sent is all here once its sockets have been quiet for this long.
_QUIET = 0.03
# How long a kernel that is told to exit has for its exit handlers.
_EXIT_PATIENCE = 1.5
# How long the last output may take to reach the proxy, once the worker wants the job gone.
_LAST_DELIVERY = 0.5
_START_PATIENCE = 1.0
_MOST_AT_ONCE = 256


class Agent:
    def __init__(self, channel: Path, checkpoints: Path) -> None:
        self._uplink = Uplink(channel)
        self._link = self._uplink.link
        self._scratch = channel.parent / "kernel"
        self._checkpoints = checkpoints
        self._pulse = Pulse(checkpoints)
        self._child: Child | None = None
        self._session = ""
        # The kernel's "ready", kept back until its sockets have answered.
        self._unconfirmed: Note | None = None
        self._next_greeting = 0.0
        self._greetings: set[str] = set()
        self._subscribed = False
        # Native output goes to the latest cell.
        self._cell: Message | None = None
        self._unstarted_cells: set[str] = set()
        # An interrupt for a cell that has not begun, and when to stop waiting for it to.
        self._interrupt_on_start = False
        self._interrupt_time: float | None = None
        self._relayed: Counter[bytes] = Counter()
        self._closing = False
        self._stop_time: float | None = None

        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # SIGABRT is the worker's call for stacks. Only the kernel's are of use.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGABRT):
            signal.signal(number, lambda *_: None)

    def run(self) -> NoReturn:
        while self._child is None:
            if self._stop_time is not None:
                _end_as(0)
            self._step()
        child = self._child
        while child.process.poll() is None:
            if self._stop_time is not None and time.monotonic() > self._stop_time:
                child.process.kill()
            self._step()
        self._wind_up(child)
        _end_as(0 if self._closing else child.process.returncode)

    def _wind_up(self, child: Child) -> None:
        self._read_notes(child)
        child.savers.outlive_kernel()
        self._pulse.running_cells = 0
        self._pulse.end_chore()
        # A process that the kernel left behind may write for ever, so only the sockets count.
        while self._step(_QUIET) & set(child.sockets.values()) or self._link.full:
            if self._overdue():
                break
        self._read_outputs(child)
        for name, words in child.last_words.items():
            self._print(name, words.after(self._relayed[topic_of(name)]))
        for output in child.outputs.values():
            output.flush()
        if self._closing:
            shutil.rmtree(self._checkpoints / "kernel", ignore_errors=True)
        self._link.send_note("exited")
        self._uplink.flush()
        # The cell before the fatal one may still be on its way to the disk.
        while not self._overdue() and (
            not self._link.delivered or (child.savers.at_work and not self._closing)
        ):
            self._step()

    def _overdue(self) -> bool:
        return self._stop_time is not None and time.monotonic() > self._stop_time + _LAST_DELIVERY

    def _step(self, timeout: float | None = None) -> set[object]:
        """Waits for something to do and does it. Returns what was ready."""
        child = self._child
        wanted: list[tuple[Any, int]] = [(self._signals, zmq.POLLIN), *self._uplink.interests()]
        if child and not child.notes.closed:
            wanted.append((child.notes.socket.fileno(), zmq.POLLIN))
        if self._link.full:
            # The kernel's output waits in its sockets and pipes, and the wait is not its fault.
            self._pulse.hear()
        elif child:
            wanted += [(end, zmq.POLLIN) for end in child.sockets.values()]
            wanted += [(out.reader, zmq.POLLIN) for out in child.outputs.values() if not out.closed]
        if timeout is None and child and child.savers.at_work:
            timeout = WATCH_INTERVAL
        elif timeout is None:
            hurried = self._link.owes_ack or self._unconfirmed or self._stop_time
            timeout = ACK_DELAY if hurried else self._pulse.interval
        ready: set[object] = {source for source, _ in zmq.zmq_poll(wanted, int(timeout * 1000))}

        if self._signals in ready:
            self._on_signals(os.read(self._signals, 256))
        if child:
            self._serve_kernel(child, ready)
        for frame in self._uplink.receive(ready):
            if frame.lane is Lane.NOTE:
                self._on_proxy_note(frame.note)
            elif self._child:
                self._to_kernel(self._child, frame.lane, Message(frame.parts))
        self._uplink.flush()
        self._pulse.beat()
        return ready

    def _serve_kernel(self, child: Child, ready: set[object]) -> None:
        self._read_notes(child)
        if self._interrupt_time and time.monotonic() > self._interrupt_time:
            self._interrupt_time = None
            if self._interrupt_on_start:
                child.interrupt()  # The cell may be stuck behind a widget's callback.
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
                if self._link.full:
                    break
        if self._unconfirmed and time.monotonic() >= self._next_greeting:
            # A subscription takes effect unannounced, so ask until the asking is heard on IOPub.
            greeting = Message.make(self._session, "kernel_info_request", {})
            self._greetings.add(greeting.id)
            child.sockets[Lane.SHELL].send_multipart(greeting.parts())
            self._next_greeting = time.monotonic() + _GREETING_INTERVAL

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
            self._session = note["session"]
            self._pulse.start_chore()
            self._child = Child(note, self._scratch)
        elif note["kind"] == "close":
            self._closing = True
            self._stop()
        elif self._child is None:
            return
        elif note["kind"] == "doze":
            self._child.notes.send("doze")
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

    def _read_notes(self, child: Child) -> None:
        for note in child.notes.receive():
            self._on_kernel_note(child, note)

    def _on_kernel_note(self, child: Child, note: Note) -> None:
        match note["kind"]:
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
                self._link.send_note(kind, **note)

    def _to_kernel(self, child: Child, lane: Lane, message: Message) -> None:
        if message.type == "execute_request":
            self._cell = message
            self._unstarted_cells.add(message.id)
            if not self._pulse.running_cells:
                self._pulse.start_chore()
        elif lane is Lane.STDIN:
            self._pulse.awaits_user = False
            self._pulse.hear()
        child.sockets[lane].send_multipart(message.parts())

    def _from_kernel(self, child: Child, lane: Lane, message: Message) -> None:
        if message.type == "stream" and message.route:
            self._relayed[message.route[0]] += len(message.content.get("text", ""))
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
        self._link.send(lane, message.parts())

    def _on_greeting_heard(self, lane: Lane, message: Message) -> None:
        self._subscribed |= lane is Lane.IOPUB
        if self._unconfirmed and message.type == "kernel_info_reply":
            self._unconfirmed["kernel_info"] = message.content
        if self._unconfirmed and self._subscribed and "kernel_info" in self._unconfirmed:
            self._link.send_note("ready", **self._unconfirmed)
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
            self._link.send(Lane.IOPUB, message.parts())


def _end_as(status: int) -> NoReturn:
    """`status` is as `subprocess` gives it: negative for a signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)
