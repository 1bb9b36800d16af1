"""The kernelspec's command. Its arguments are the connection file, and then the kernel's flags."""

import contextlib
import json
import logging
import os
import queue
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

import zmq

from trainshed.kernel.flags import Flags, parse
from trainshed.kernel.link import ACK_DELAY, Lane
from trainshed.kernel.proxy.events import Event
from trainshed.kernel.proxy.front_end import FrontEnd
from trainshed.kernel.proxy.lives import Lives
from trainshed.kernel.proxy.parent import Parent
from trainshed.kernel.proxy.router import Router

_TICK = 0.25
# Jupyter kills a kernel that takes 5 s to shut down.
_KERNEL_EXIT_PATIENCE = 2.0
_CLEAN_UP_PATIENCE = 2.0


class Proxy:
    """The event loop. Every message passes through this one thread."""

    def __init__(self, connection_file: Path, flags: Flags) -> None:
        self._front_end = FrontEnd(json.loads(connection_file.read_text()))
        self._parent = Parent()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._doorbell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        # The proxy after a Restart has the same connection file, and finds this beside it.
        self._restart_note = connection_file.with_suffix(".restart")
        restarted = None
        with contextlib.suppress(OSError):
            restarted = self._restart_note.read_text()
            self._restart_note.unlink()
        self._lives = Lives(flags, self._post, restarted)
        self._router = Router(self._front_end, self._lives, flags, fresh=restarted is not None)
        self._signals: list[int] = []
        signal.set_wakeup_fd(self._bell_push.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))

    def run(self) -> None:
        while not self._router.finished and not self._parent.gone():
            self._step()
        self._router.close()
        if self._router.restarts:
            with contextlib.suppress(OSError):
                self._restart_note.write_text(self._lives.job_with_files)
        limit = time.monotonic() + _KERNEL_EXIT_PATIENCE
        while self._router.worth_waiting_for and time.monotonic() < limit:
            self._router.advance()
            self._step()
        self._lives.close(
            _CLEAN_UP_PATIENCE, restart=self._router.restarts, at_work=self._router.at_work
        )
        self._front_end.close()

    def _post(self, event: Event) -> None:
        self._events.put(event)
        with contextlib.suppress(BlockingIOError):
            self._bell_push.send(b"\0")

    def _step(self) -> None:
        sockets = self._front_end.sockets
        lanes = [lane for lane in sockets if lane is not Lane.SHELL or not self._router.full]
        sources: list[Any] = [self._doorbell.fileno(), *(sockets[lane] for lane in lanes)]
        timeout = ACK_DELAY if self._router.hurried else _TICK
        polled = zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], int(timeout * 1000))
        ready: set[object] = {source for source, _ in polled}
        if self._doorbell.fileno() in ready:
            self._doorbell.recv(4096)
        # Requests first, so that all the cells that were queued behind a failure are aborted.
        for lane in lanes:
            if sockets[lane] in ready:
                for message in self._front_end.receive(lane):
                    self._router.from_front_end(lane, message)
        for _ in range(self._events.qsize()):
            self._router.from_server(self._events.get())
        while self._signals:
            if self._signals.pop() == signal.SIGINT:
                self._router.interrupt()
            else:
                self._router.finished = True
        self._router.advance()


def main() -> None:
    logging.basicConfig(format="trainshed: %(message)s")
    Proxy(Path(sys.argv[1]), parse(sys.argv[2:])).run()
    # Threads may be stuck in calls to a server that is gone. The lease then ends the job.
    os._exit(0)
