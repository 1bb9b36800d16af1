"""Keeps the time that a job spends moving variables from counting as the cell's silence."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_BEAT_SECONDS = 0.25
# Of CPU time in one beat. Beating alone takes far less, so work that is stuck still falls silent.
_BUSY_SECONDS = 0.005


def _sign() -> Path:
    # The worker takes a write here for a sign of life, but not for progress, given the .tmp.
    return Path(os.environ["TRAINSHED_CHECKPOINT_DIR"], ".trainshed-pulse.tmp")


def show_life() -> None:
    with contextlib.suppress(OSError):
        _sign().touch()


@contextlib.contextmanager
def pulse() -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        before = time.process_time()
        while not done.wait(_BEAT_SECONDS):
            if time.process_time() - before > _BUSY_SECONDS:
                show_life()
            before = time.process_time()

    thread = threading.Thread(target=beat, name="trainshed-pulse", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            _sign().unlink()
