"""Starts the kernels of one attempt, and keeps one ready that has done the notebook's imports."""

import contextlib
import itertools
import json
import os
import secrets
import signal
import time
from pathlib import Path

from trainshed.kernel.job.child import Child
from trainshed.kernel.link import Note

# So that it does not slow the start of the kernel that it is to stand in for.
_DELAY = 1.0
# After the worker has ended a spare to make room.
_PAUSE = 300.0
_DIAGNOSIS_PATIENCE = 2.0
_POLL_SECONDS = 0.002
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Spares:
    def __init__(self, local: Path, kept: Path) -> None:
        """`local` is the folder of the job's channel. What is in `kept` outlives the attempt."""
        self._local = local
        self._scratches = itertools.cycle(local / f"kernel-{number}" for number in (1, 2))
        self._hash_seed = _hash_seed(kept / "hash-seed")
        self._spare: Child | None = None
        self._scratch = next(self._scratches)
        self._start_time: float | None = None

    def take(self, session: str) -> Child:
        """The spare, or else a new kernel."""
        self.advance(None)
        kernel = self._spare or Child(session, self._scratch, self._hash_seed)
        self._spare, self._start_time, self._scratch = None, None, next(self._scratches)
        return kernel

    def want(self) -> None:
        """The kernel has imported more, and has room for a spare."""
        if self._spare:
            self._spare.notes.stir()
        else:
            self._start_time = self._start_time or time.monotonic() + _DELAY

    def advance(self, session: str | None) -> None:
        """With no `session` it starts none."""
        if self._spare and self._spare.process.poll() is not None:
            self.discard()
            self._start_time = time.monotonic() + _PAUSE
        if session and not self._spare and self._start_time and time.monotonic() > self._start_time:
            with contextlib.suppress(OSError):
                self._start_time = None
                self._spare = Child(session, self._scratch, self._hash_seed, spare=True)

    def discard(self) -> None:
        if self._spare:
            self._spare.close()
        self._spare = self._start_time = None

    def diagnose(self, status: int) -> Note | None:
        """The worker's diagnosis of a kernel's death, if the spare may take over after it."""
        self.advance(None)
        if self._spare is None or -status not in _CRASHES:
            return None
        question, answer = self._local / "kernel-death", self._local / "kernel-diagnosis"
        with contextlib.suppress(OSError):
            answer.unlink(missing_ok=True)
            question.with_suffix(".tmp").write_text(str(-status))
            question.with_suffix(".tmp").rename(question)
            with contextlib.suppress(PermissionError):  # It only wakes the worker sooner.
                os.kill(os.getppid(), signal.SIGCHLD)
            deadline = time.monotonic() + _DIAGNOSIS_PATIENCE
            while not answer.exists() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            question.unlink(missing_ok=True)
            diagnosis: Note = json.loads(answer.read_bytes())
            return diagnosis or None
        return None


def _hash_seed(path: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(path.read_text())
    seed = 1 + secrets.randbelow(2**32 - 1)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(seed))
    return seed
