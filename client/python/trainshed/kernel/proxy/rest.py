"""Has an idle kernel's GPU memory parked on the host, and brought back."""

import contextlib
import threading
from collections.abc import Callable

from trainshed.errors import TrainshedError
from trainshed.job import Job
from trainshed.records import JobStatus


def can_park(status: JobStatus) -> bool:
    attempt = status.last_attempt
    return bool(attempt and not attempt.ended and attempt.devices and not attempt.park_obstacle)


class Rest:
    """Calls `on_over` when the kernel has its GPU again: after `end`, or if it cannot be parked."""

    def __init__(self, job: Job[None], on_over: Callable[[], None]) -> None:
        self._job = job
        self._on_over = on_over
        self._updates = job.follow()
        threading.Thread(target=self._run, name="rest", daemon=True).start()

    def end(self) -> None:
        self._updates.close()

    def _run(self) -> None:
        # If the server is away, the channel that is opened on its return ends the rest.
        with contextlib.suppress(TrainshedError):
            attempt = self._job.status().last_attempt
            # One with nothing on its GPU frees more by exiting.
            if attempt and any(device.used_bytes for device in attempt.devices):
                self._park_and_return()
        self._on_over()

    def _park_and_return(self) -> None:
        self._job.set_idle(True)
        with self._updates:
            next((update for update in self._updates if not can_park(update.status)), None)
        self._job.set_idle(False)
        with self._job.follow() as updates:
            for update in updates:
                attempt = update.status.last_attempt
                if not attempt or attempt.ended or not attempt.parked_bytes:
                    return
