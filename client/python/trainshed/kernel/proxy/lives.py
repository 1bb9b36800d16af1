"""The kernel's job on the server. Each attempt of it is one life of the kernel."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

import trainshed
from trainshed.client import Client
from trainshed.errors import ChannelError, NotFound, TrainshedError
from trainshed.job import Job
from trainshed.kernel.flags import Flags
from trainshed.kernel.proxy.events import (
    Connected,
    Ended,
    Event,
    JobGone,
    Notice,
    Received,
    Waiting,
)
from trainshed.records import Attempt, JobStatus
from trainshed.rpc.channel import Channel

_log = logging.getLogger(__name__)
# The most that a server allows.
_MOST_LIVES = 1000
_RECONNECT_PAUSE = 0.05


class Lives:
    """Does all the waiting on the server, in threads of its own. They report through `post`."""

    def __init__(self, flags: Flags, post: Callable[[Event], None]) -> None:
        self._flags = flags
        self._post = post
        self._client: Client | None = None
        self._job: Job[None] | None = None
        self._changed = threading.Condition()
        # From here on, guarded by `_changed`.
        self._wanted = False
        self._closing = False
        self._status: JobStatus | None = None
        # How the job ended, once it has.
        self._epitaph: str | None = None
        # The attempt that is this life, and a channel that is waiting to reach it.
        self._attempt = 0
        self._opening: Channel | None = None
        self._thread = threading.Thread(target=self._run, name="lives", daemon=True)
        self._thread.start()

    @property
    def paused(self) -> bool:
        """Whether the kernel was last heard to be paused for memory."""
        status = self._status
        return status is not None and status.wait_reason.startswith("paused")

    def wake(self) -> None:
        """Starts a life, with a new job if need be. Exactly one `Ended` follows."""
        with self._changed:
            self._wanted = True
            self._changed.notify_all()

    def let_answer(self) -> None:
        """A kernel that is paused for memory would not see the interrupt that was sent to it."""

        def ask(job: Job[None]) -> None:
            with contextlib.suppress(TrainshedError):
                job.let_answer()

        if self._job:
            threading.Thread(target=ask, args=(self._job,), daemon=True).start()

    def close(self, timeout: float) -> None:
        """Ends the job and removes it."""
        with self._changed:
            self._closing = True
            self._tell_waiters()
        disposal = threading.Thread(target=self._dispose_at_close, daemon=True)
        disposal.start()
        disposal.join(timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._wanted or self._closing or (self._status and self._epitaph)
                )
                if self._closing:
                    return
                if self._status and self._epitaph:
                    self._post(JobGone(self._epitaph))
                    self._status = None
                    continue
                self._wanted = False
            try:
                ended = self._live()
            except Exception as error:
                if not isinstance(error, TrainshedError | OSError):
                    _log.exception("the kernel's job failed unexpectedly")
                ended = Ended("", str(error))
            self._post(ended)

    def _live(self) -> Ended:
        job = self._job if self._job and self._status else self._submit()
        with self._changed:
            assert self._status is not None
            self._attempt = 1 + sum(attempt.ended for attempt in self._status.attempts)
        self._post(Waiting(self._wait_reason()))
        reached = False
        while True:
            with self._changed:
                if self._is_over():
                    return self._ending()
                channel = self._opening = job.channel(self._attempt if reached else 0)
            with contextlib.suppress(ChannelError, NotFound), channel:
                channel.open()
                with self._changed:
                    self._opening = None
                    self._attempt = channel.attempt
                reached = True
                self._relay(channel)
            with self._changed:
                self._changed.wait_for(self._is_over, _RECONNECT_PAUSE)

    def _submit(self) -> Job[None]:
        self._dispose()
        if self._client:
            self._client.close()
            self._client = None
        self._client = trainshed.connect(self._flags.server, notify=self._notify)
        notebook = os.environ.get("JPY_SESSION_NAME", "")
        name = f"kernel {Path(notebook).name}".strip().encode(errors="replace")[:200]
        job = self._client.submit_module(
            "trainshed.kernel.job",
            likeness=name.decode(errors="ignore"),
            on_demand=True,
            lease=self._flags.lease,
            max_attempts=_MOST_LIVES,
            same_python=False,
            name=name.decode(errors="ignore"),
            **self._flags.job,
        )
        self._job = job
        status = job.status()
        with self._changed:
            self._status, self._epitaph = status, None
        threading.Thread(target=self._follow, args=(job,), name="follower", daemon=True).start()
        return job

    def _notify(self, text: str) -> None:
        # Before there is a job, this is about its upload. Afterwards, about the server's absence.
        self._post(Waiting(text) if self._job else Notice(text))

    def _follow(self, job: Job[None]) -> None:
        """Following the job is also what holds its lease."""
        try:
            for update in job.follow():
                with self._changed:
                    self._status = update.status
                    self._post(Waiting(self._wait_reason()))
                    if update.status.ended:
                        self._epitaph = update.status.summary or f"Job {job.id} has ended."
                    self._tell_waiters()
                    if self._epitaph:
                        return
        except TrainshedError as error:
            with self._changed:
                self._epitaph = f"Job {job.id} is lost: {error}"
                self._tell_waiters()

    def _relay(self, channel: Channel) -> None:
        outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

        def write() -> None:
            with contextlib.suppress(TrainshedError):
                while data := outbox.get():
                    channel.send(data)

        threading.Thread(target=write, name="writer", daemon=True).start()
        self._post(Connected(outbox.put))
        self._post(Waiting(self._wait_reason()))
        try:
            while data := channel.recv():
                self._post(Received(data))
        finally:
            outbox.put(b"")

    def _wait_reason(self) -> str:
        status = self._status
        if status is None or not status.wait_reason:
            return ""
        return f"the kernel (job {status.id}) is {status.state}: {status.wait_reason}"

    def _tell_waiters(self) -> None:
        # Left to wait, a channel would wake one doomed attempt after another.
        if self._opening and self._is_over():
            self._opening.close()
        self._changed.notify_all()

    def _ended_attempt(self) -> Attempt | None:
        attempts = self._status.attempts if self._status else ()
        return next((a for a in attempts if a.number == self._attempt and a.ended), None)

    def _is_over(self) -> bool:
        return bool(self._closing or self._epitaph or self._ended_attempt())

    def _ending(self) -> Ended:
        attempt, final = self._ended_attempt(), self._epitaph is not None
        if final:
            self._status = None
        if attempt is None or attempt.cause == "cancelled":
            return Ended("", self._epitaph or "The kernel was stopped.", final=final)
        return Ended(attempt.cause, attempt.summary, attempt.advice, attempt.evidence, final)

    def _dispose_at_close(self) -> None:
        if self._job is None:
            self._thread.join()  # It may be submitting one.
        self._dispose()

    def _dispose(self) -> None:
        job, self._job = self._job, None
        if job is None:
            return
        try:
            job.cancel(force=True)
            job.wait()
            # Refused if the notebook left results that nobody has fetched.
            job.remove()
        except NotFound:
            pass
        except TrainshedError as error:
            _log.warning("the kernel's job %s is kept: %s", job.id, error)
