"""Work done by a forked child, on a frozen image of this process's memory."""

import contextlib
import dataclasses
import faulthandler
import gc
import json
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from trainshed.state import budget
from trainshed.state.errors import describe, without_warnings

Tick = Callable[[], None]
_BEAT = b"\0"
_DONE = b"\1"
_BEAT_SECONDS = 0.25


@dataclasses.dataclass(frozen=True)
class Outcome:
    # What the work returned, which JSON must be able to hold.
    value: Any = None
    problem: str | None = None
    cpu_seconds: float = 0.0
    # It died, or with `hung` it was killed for its silence.
    lost: bool = False
    hung: bool = False
    # It died of SIGKILL, which is how the worker makes room.
    killed: bool = False


class Child:
    """Runs `work(tick)`. It is killed if `patience` seconds pass without a tick.

    A thread collects it, and calls `ended` with its outcome. One that is abandoned reports nothing.
    """

    def __init__(
        self, work: Callable[[Tick], object], patience: float, ended: Callable[[Outcome], None]
    ) -> None:
        reader, writer = os.pipe()
        try:
            # The child takes no lock that another thread could have held.
            with without_warnings():
                self.pid = os.fork()
        except OSError:
            os.close(reader)
            os.close(writer)
            raise
        if self.pid == 0:
            _run(work, writer)
        os.close(writer)
        self.done = threading.Event()
        self._abandoned = False
        # Held while the PID is used, so that it is never used after it has been collected.
        self._lock = threading.Lock()
        self._collected = False
        args = (reader, patience, ended)
        threading.Thread(target=self._watch, args=args, name="trainshed-save", daemon=True).start()

    def abandon(self) -> None:
        self._abandoned = True
        self._kill()

    def _kill(self) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            if not self._collected:
                os.kill(self.pid, signal.SIGKILL)

    def _watch(self, reader: int, patience: float, ended: Callable[[Outcome], None]) -> None:
        try:
            outcome = self._listen(reader, patience)
            os.close(reader)
            self._kill()
            with self._lock:
                self._collected = True
            with contextlib.suppress(ChildProcessError):  # The user's code may collect children.
                status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                if outcome.lost and not outcome.hung and status == -signal.SIGKILL:
                    outcome = dataclasses.replace(outcome, killed=True)
            if not self._abandoned:
                ended(outcome)
        finally:
            self.done.set()

    def _listen(self, reader: int, patience: float) -> Outcome:
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        said = b""
        # Counted in steps, so that a pause of the whole job is not taken for a hang.
        silence = 0.0
        while not said.endswith(_DONE):
            if not poller.poll(_BEAT_SECONDS * 1000):
                silence += _BEAT_SECONDS
                if silence >= patience:
                    problem = f"the process that was saving hung for {patience:g} s"
                    return Outcome(problem=problem, lost=True, hung=True)
            elif piece := os.read(reader, 4096):
                said += piece.replace(_BEAT, b"")
                silence = 0.0
            else:
                return Outcome(problem="the process that was saving died", lost=True)
        return Outcome(*json.loads(said.removesuffix(_DONE)))


def _run(work: Callable[[Tick], object], writer: int) -> NoReturn:
    try:
        _detach(writer)
        last_beat = time.monotonic()

        def tick() -> None:
            nonlocal last_beat
            if (now := time.monotonic()) - last_beat >= _BEAT_SECONDS:
                last_beat = now
                with contextlib.suppress(OSError):  # The work outlives the parent.
                    os.write(writer, _BEAT)

        value, problem = None, None
        try:
            value = work(tick)
        except BaseException as error:
            problem = describe(error)
        with open(writer, "wb") as pipe:
            pipe.write(json.dumps([value, problem, time.process_time()]).encode() + _DONE)
    finally:
        os._exit(0)


def _detach(writer: int) -> None:
    """Lets go of the parent's sockets, output and signals. Only `writer` stays."""
    budget.name_process("trainshed-saver")
    gc.disable()  # Finalizers would act on the parent's files.
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGABRT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_IGN)
    # Each is pointed at nothing rather than closed, so that a stray write lands in no snapshot.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (writer, nothing):
            os.dup2(nothing, descriptor)
