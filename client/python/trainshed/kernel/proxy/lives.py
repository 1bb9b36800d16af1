"""The kernel's job on the server, and the attempts in which the kernel lives."""

import contextlib
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable

import trainshed
from trainshed.client import Client
from trainshed.errors import ChannelError, NotFound, TrainshedError
from trainshed.files.temporary import scratch_folder
from trainshed.job import Job
from trainshed.kernel.flags import Flags
from trainshed.kernel.link import KERNEL_FOLDER, NAME_BYTES, REFUSED, UNDELIVERED
from trainshed.kernel.proxy import earlier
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
from trainshed.kernel.proxy.rest import Rest, can_park
from trainshed.records import Attempt, JobStatus
from trainshed.rpc.channel import Channel
from trainshed.spec import wants_upload

_log = logging.getLogger(__name__)
# The most that a server allows.
_MOST_LIVES = 1000
_RECONNECT_PAUSE = 0.05


class Lives:
    """Does all the waiting on the server, in threads of its own. They report through `post`.

    After a Restart, `restarted` is the job whose files the first one starts with, or is empty.
    """

    def __init__(self, flags: Flags, post: Callable[[Event], None], restarted: str | None) -> None:
        self.max_upload_bytes = 0
        self._flags = flags
        self._post = post
        self._client: Client | None = None
        self._job: Job[None] | None = None
        self._is_upload = False
        self._restarted = restarted
        self._offers = restarted is None
        # The job that the next life is to go on with, and the ended one that this job goes on from.
        self._next = restarted or ""
        self._resumed: Job[None] | None = None
        self._changed = threading.Condition()
        # From here on, guarded by `_changed`.
        self._wanted = False
        self._closing = False
        self._attaching_to = ""
        self._status: JobStatus | None = None
        # How the job ended, once it has, and which job then has the variables.
        self._epitaph: str | None = None
        self._kept_by = ""
        # The attempt that is this life, and a channel that is waiting to reach it, or has.
        self._attempt = 0
        self._opening: Channel | None = None
        self._channel: Channel | None = None
        self._thread = threading.Thread(target=self._run, name="lives", daemon=True)
        self._thread.start()

    @property
    def paused(self) -> bool:
        """Whether the kernel was last heard to be paused for memory."""
        status = self._status
        return status is not None and status.wait_reason.startswith("paused")

    @property
    def can_park(self) -> bool:
        return self._status is not None and can_park(self._status)

    @property
    def job_with_files(self) -> str:
        """The job that has the files which the kernel wrote, unless it ran in place."""
        return self._next or (self._job.id if self._job and self._is_upload else "")

    def wake(self) -> None:
        """Starts a life, with a new job if need be. Exactly one `Ended` follows, or `Attached`."""
        with self._changed:
            self._wanted = True
            self._changed.notify_all()

    def rest(self) -> Rest | None:
        """`Rested` follows, unless the job is gone."""
        return Rest(job, lambda: self._post(Rested())) if (job := self._job) else None

    def let_answer(self) -> None:
        """A kernel that is paused for memory would not see the interrupt that was sent to it."""
        if job := self._job:
            _in_background(job.interrupt)

    def attach(self, job_id: str) -> None:
        """`Attached` follows. The kernel is left alone if that is a refusal."""

        def check() -> None:
            try:
                if self._status and not self._epitaph and self._status.id == job_id:
                    raise TrainshedError(f"job {job_id} is this notebook's kernel already")
                with trainshed.connect(self._flags.server, notify=lambda _: None) as client:
                    earlier.check_attachable(client, job_id)
            except (TrainshedError, OSError) as error:
                return self._post(Attached(str(error)))
            with self._changed:
                self._post(Leaving())
                self._attaching_to = job_id
                if self._channel:
                    self._channel.close()
                self._tell_waiters()
            return None

        _in_background(check)

    def note_ready(self) -> None:
        """The job now has all that the one which it resumes had."""
        resumed, self._resumed = self._resumed, None
        if resumed:
            _in_background(lambda: resumed.remove(force=True))

    def close(self, timeout: float, *, restart: bool, at_work: bool) -> None:
        """Ends the job, unless the kernel is still `at_work`, and so will exit by itself."""
        with self._changed:
            self._closing = True
            self._tell_waiters()

        def end_job() -> None:
            if self._job is None:
                self._thread.join()  # It may be submitting one.
            if self._job and restart and self._is_upload:
                self._job.cancel(force=True)
            else:
                self._put_away(force=True, discard=restart)

        # Another notebook may have attached to it while it slept.
        last = self._status.last_attempt if self._status else None
        is_anothers = last is not None and not last.ended and 0 < self._attempt < last.number
        if (restart or not at_work) and not is_anothers:
            _in_background(end_job).join(timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: (
                        self._wanted
                        or self._closing
                        or self._attaching_to
                        or (self._status and self._epitaph)
                    )
                )
                if self._closing:
                    return
                if self._status and self._epitaph:
                    if not self._next:
                        self._post(JobGone(self._epitaph, self._kept_by))
                    self._status = None
                    continue
                self._wanted = False
            if self._attaching_to:
                self._change_job()
                continue
            try:
                ended = self._live()
            except Exception as error:
                if not isinstance(error, TrainshedError | OSError):
                    _log.exception("the kernel's job failed unexpectedly")
                ended = Ended("", str(error))
            self._post(ended)

    def _change_job(self) -> None:
        if (kept := self._put_away(force=False) or self._next) and kept != self._attaching_to:
            self._post(Notice(f"The variables that this kernel had are kept in job {kept}."))
        with self._changed:
            self._next, self._attaching_to = self._attaching_to, ""
            self._status = self._epitaph = None
            self._wanted = self._offers = False
            self._post(Attached())

    def _live(self) -> Ended:
        job = self._job if self._job and self._status else self._take_up_job()
        with self._changed:
            assert self._status is not None
            self._attempt = 1 + sum(attempt.ended for attempt in self._status.attempts)
        self._post(Waiting(self._wait_reason()))
        name, reached = secrets.token_bytes(NAME_BYTES), False
        while True:
            with self._changed:
                if self._is_over():
                    break
                channel = job.channel(self._attempt if reached else 0)
                self._opening = self._channel = channel
            with contextlib.suppress(ChannelError, NotFound), channel:
                channel.open()
                with self._changed:
                    self._opening = None
                    self._attempt = channel.attempt
                reached = True
                if not self._relay(channel, name):
                    with self._changed:
                        self._job = self._status = None
                    text = "Another notebook has attached to this kernel."
                    return Ended("", text, final=True, kept_by=job.id)
            with self._changed:
                self._changed.wait_for(self._is_over, _RECONNECT_PAUSE)
        if reached and self._ended_attempt():
            self._fetch_undelivered(job)
        with self._changed:
            return self._ending()

    def _take_up_job(self) -> Job[None]:
        if not self._next:
            self._put_away(force=True)
        if self._client:
            self._client.close()
        self._client = self._job = self._resumed = None
        self._client = client = trainshed.connect(self._flags.server, notify=self._notify)
        self.max_upload_bytes = client.max_upload_bytes
        self._is_upload = wants_upload(self._flags.job, client.is_local)
        job: Job[None] | None = None
        if self._next:
            try:
                job = client.job(self._next)
            except NotFound:
                self._post(Notice(f"Job {self._next} has been removed, with all that it kept."))
        if job and job.id == self._restarted:
            job.cancel(force=True)  # The proxy before may not have lived to.
            self._post(Waiting(f"the earlier kernel (job {job.id}) is storing its files"))
            job.wait()
        if job is None or job.status().ended:
            resumed, job = job, self._submit(client, job.id if job else "")
            self._resumed = resumed
        self._next, self._job = "", job
        status = job.status()
        with self._changed:
            self._status, self._epitaph = status, None
        threading.Thread(target=self._follow, args=(job,), name="follower", daemon=True).start()
        if self._offers:
            self._offers = False
            with contextlib.suppress(TrainshedError):
                if offer := earlier.review(client, job.id):
                    self._post(Notice(offer))
        return job

    def _submit(self, client: Client, resume_from: str) -> Job[None]:
        name = f"kernel {earlier.notebook_name()}".strip().encode(errors="replace")[:200]
        folder = "upload" if self._is_upload else "in-place"
        return client.submit_module(
            earlier.MODULE,
            [f"{self._flags.lease:g}", folder, earlier.notebook_key()],
            likeness=name.decode(errors="ignore"),
            on_demand=True,
            lease=self._flags.lease,
            max_attempts=_MOST_LIVES,
            same_python=False,
            needs=["ipykernel"],
            resume_from=resume_from,
            name=name.decode(errors="ignore"),
            **self._flags.job,
        )

    def _notify(self, text: str) -> None:
        # Before there is a job, this is about its upload. Afterwards, about the server's absence.
        self._post(Waiting(text) if self._job else Notice(text))

    def _follow(self, job: Job[None]) -> None:
        """Following the job is also what holds its lease."""
        try:
            for update in job.follow():
                with self._changed:
                    if self._job is not job:
                        return
                    self._status = status = update.status
                    self._post(Waiting(self._wait_reason()))
                    if status.ended:
                        self._epitaph = status.summary or f"Job {job.id} has ended."
                        self._kept_by = job.id
                        # Nobody meant it to end, so the next cell goes on from it.
                        self._next = job.id if status.summary.endswith("its lease.") else ""
                    self._tell_waiters()
                    if self._epitaph:
                        return
        except TrainshedError as error:
            with self._changed:
                if self._job is job:
                    self._epitaph = f"Job {job.id} is lost: {error}"
                    self._kept_by = "" if isinstance(error, NotFound) else job.id
                    self._tell_waiters()

    def _relay(self, channel: Channel, name: bytes) -> bool:
        """False if another proxy has taken the kernel over."""
        outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

        def write() -> None:
            while data := outbox.get():
                channel.send(data)

        channel.send(name)
        if not (data := channel.recv()) or data.startswith(REFUSED):
            return not data
        _in_background(write)
        self._post(Connected(outbox.put))
        self._post(Received(data[1:]))
        self._post(Waiting(self._wait_reason()))
        try:
            while data := channel.recv():
                self._post(Received(data))
        finally:
            outbox.put(b"")
        return True

    def _fetch_undelivered(self, job: Job[None]) -> None:
        """The attempt may have ended while this machine slept."""
        path = f"{KERNEL_FOLDER}/{UNDELIVERED}{self._attempt}"
        with contextlib.suppress(TrainshedError, OSError), scratch_folder() as folder:
            for file in job.download_checkpoints({path: "frames"}, folder):
                self._post(Connected(lambda _: None))
                self._post(Received(file.read_bytes()))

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
        return bool(self._closing or self._attaching_to or self._epitaph or self._ended_attempt())

    def _ending(self) -> Ended:
        attempt, final = self._ended_attempt(), self._epitaph is not None and not self._next
        if self._epitaph:
            self._status = None
        if attempt is None or attempt.cause == "cancelled":
            summary = self._epitaph or "The kernel was stopped."
            return Ended("", summary, final=final, kept_by=self._kept_by)
        details = (attempt.summary, attempt.advice, attempt.evidence)
        return Ended(attempt.cause, *details, final, self._kept_by)

    def _put_away(self, *, force: bool, discard: bool = False) -> str:
        """Ends the job. It is removed unless it holds variables, and then its ID is returned."""
        job, self._job = self._job, None
        if job is None:
            return ""
        try:
            job.cancel(force=force)
            job.wait()
            if self._is_upload:
                job.note_copies(os.getcwd())
            if not discard and earlier.has_variables(job):
                return job.id
            # Refused if the notebook left results that nobody has fetched.
            job.remove()
        except NotFound:
            pass
        except TrainshedError as error:
            _log.warning("the kernel's job %s is kept: %s", job.id, error)
        return ""


def _in_background(call: Callable[[], object]) -> threading.Thread:
    """For a call to the server whose failure the follower will report, or that need not work."""

    def run() -> None:
        with contextlib.suppress(TrainshedError):
            call()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
