"""Gives a job its terminal or its piped input from this process."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from trainshed.errors import EXIT_OWN_FAILURE, ChannelBroken, TrainshedError
from trainshed.narrator import Console
from trainshed.reach.inputs import OwnInput
from trainshed.reach.session import Detached, InputLost, Session
from trainshed.records import JobStatus

if TYPE_CHECKING:
    from trainshed.job import Job

_TIME_BEFORE_REOPENING = 0.1


class JobInput:
    """It lasts over all the job's attempts. If the user detaches, it ends the process."""

    def __init__(self, job: Job[Any], console: Console, *, on_terminal: bool) -> None:
        self._job, self._console = job, console
        self._source = None if on_terminal else OwnInput()
        self._stopped = threading.Event()
        self._channel = job.channel(input=True)
        self._thread = threading.Thread(target=self._run, name="trainshed-input", daemon=True)
        self._thread.start()

    def finish(self, status: JobStatus | None) -> None:
        """Takes from standard input just what the job has read."""
        self._stopped.set()
        self._channel.close()
        self._thread.join()
        if self._source and status:
            self._source.take_up_to(max((a.input_bytes for a in status.attempts), default=0))

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                Session(self._channel.open(), self._source).run(self._console.write)
            except Detached:
                attach = f"python -m trainshed attach {self._job.id}"
                self._console.say(
                    f"detached; job {self._job.id} goes on, and '{attach}' returns to it"
                )
                os._exit(0)
            except InputLost as error:
                # It would wait for ever, or take part of its input for the whole.
                self._console.say(f"{error}, so job {self._job.id} is cancelled")
                self._job.cancel()
                os._exit(EXIT_OWN_FAILURE)
            except ChannelBroken:
                self._stopped.wait(_TIME_BEFORE_REOPENING)
            except TrainshedError:
                return
            self._channel = self._job.channel(input=True)
