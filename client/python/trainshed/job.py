"""A handle on one job."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import grpc

from trainshed.errors import FetchIncomplete, JobFailed
from trainshed.files.folder import Folder
from trainshed.files.stamps import stamp_at
from trainshed.files.temporary import scratch_folder
from trainshed.metrics import parse_metrics
from trainshed.options import Options, StrPath
from trainshed.records import JobStatus, LogPosition, Stream
from trainshed.resume import resume
from trainshed.rpc.channel import Channel
from trainshed.rpc.connection import Connection, code_of
from trainshed.rpc.follower import Follower
from trainshed.rpc.job_files import Listing
from trainshed.rpc.protocol import Message, decode_path, to_status
from trainshed.runtime import outcome
from trainshed.units import Duration, parse_duration

if TYPE_CHECKING:
    from typing import Unpack

    from trainshed.spec import Command

T = TypeVar("T")

# Among a job's results, what is meant for this package and not for `fetch`.
_OWN_RESULTS = ".trainshed"
_BEGINNING = LogPosition()


def _below(prefix: str, path: str) -> str | None:
    """The rest of a path that is inside the folder `prefix`."""
    return path[len(prefix) + 1 :] if path.startswith(prefix + "/") else None


def _version_of(entry: Message) -> tuple[bytes, str, int]:
    return entry.path, entry.digest, entry.modify_time_ns


class Job(Generic[T]):
    """The job lives on the server: it goes on without this object, and without this process."""

    def __init__(self, connection: Connection, status: JobStatus) -> None:
        self._connection = connection
        # An admin may read another user's results, but that does not fetch them for their owner.
        self._is_own = connection.user in ("", status.owner)
        self.id = status.id
        self.name = status.name
        self._copied: set[tuple[bytes, str, int]] = set()
        self._value: list[T] = []

    def __repr__(self) -> str:
        return f"<trainshed.Job {self.id}{f' {self.name!r}' if self.name else ''}>"

    def _ipython_display_(self) -> None:
        from trainshed.view import LiveView

        LiveView(self).show()

    def status(self) -> JobStatus:
        return to_status(self._connection.call("GetJob", id=self.id).job)

    def wait(self, timeout: Duration | None = None) -> JobStatus:
        """Returns once the job has ended, in whatever way.

        A TimeoutError or a KeyboardInterrupt leaves the job running.
        """
        if (status := self.status()).ended:
            return status
        with self.follow() as updates:
            alarm = threading.Timer(
                0 if timeout is None else parse_duration(timeout), updates.close
            )
            if timeout is not None:
                alarm.start()
            try:
                for update in updates:
                    status = update.status
            finally:
                alarm.cancel()
        if not status.ended:
            why = f": {status.wait_reason}" if status.wait_reason else ""
            raise TimeoutError(f"job {self.id} is still {status.state}{why}")
        return status

    def result(self, timeout: Duration | None = None) -> T:
        """Waits, and returns what the function returned; for a command, None. Raises JobFailed."""
        if self._value:
            return self._value[0]
        status = self.wait(timeout)
        listing = Listing(self._connection, id=self.id)
        with scratch_folder() as folder:
            self._copy(listing, folder, lambda _, path: _below(outcome.FOLDER, path))
            if status.state != "succeeded":
                error = outcome.read_error(folder, len(status.attempts))
                self._mark_if_all_copied(status, listing)
                raise JobFailed(status) from error
            self._value.append(cast(T, outcome.read_value(folder, status.results)))
        self._mark_if_all_copied(status, listing)
        return self._value[0]

    def follow(
        self,
        streams: Iterable[Stream] = (),
        start: LogPosition = _BEGINNING,
        *,
        snapshot: bool = False,
        single_attempt: bool = False,
    ) -> Follower:
        """The job's changes and the chosen streams of its log, as they happen.

        `snapshot` ends after what exists now, and `single_attempt` after the attempt in `start`.
        """
        return Follower(
            self._connection,
            self.id,
            (cast(Stream, streams),) if isinstance(streams, str) else streams,
            start,
            snapshot=snapshot,
            single_attempt=single_attempt,
        )

    def logs(self, *streams: Stream, attempt: int = 0) -> str:
        """The output so far, of every attempt or of one. By default, stdout and stderr together."""
        return self._read_log(streams or ("stdout", "stderr"), attempt).decode(errors="replace")

    def metrics(self, attempt: int = 0) -> list[dict[str, Any]]:
        """What the job has reported so far, oldest first."""
        return [parse_metrics(line) for line in self._read_log(["metrics"], attempt).splitlines()]

    def _read_log(self, streams: Iterable[Stream], attempt: int) -> bytes:
        start = LogPosition(attempt)
        with self.follow(streams, start, snapshot=True, single_attempt=attempt != 0) as updates:
            return b"".join(chunk.data for update in updates for chunk in update.chunks)

    def cancel(self, *, force: bool = False) -> JobStatus:
        """Sends SIGTERM, or with `force` SIGKILL. It does not wait for the end."""
        return to_status(self._connection.call("CancelJob", id=self.id, force=force).job)

    def interrupt(self) -> None:
        """Sends SIGINT, as Ctrl-C would. A job that runs on demand is only let out of a pause."""
        self._connection.call("InterruptJob", id=self.id)

    def rerun(self) -> Job[T]:
        """Submits an ended job again, as a new job."""
        again = self._connection.call("RerunJob", id=self.id, idempotency_key=secrets.token_hex(16))
        return Job(self._connection, to_status(again.job))

    def resume(
        self,
        command: Command | None = None,
        /,
        *,
        same_code: bool = False,
        **options: Unpack[Options],
    ) -> Job[T]:
        """Submits a job that goes on from this ended one's checkpoints and written files.

        It runs today's code, unless `same_code`. What is left out stays as it was, but for `after`.
        """
        return Job(self._connection, resume(self._connection, self.id, command, same_code, options))

    def remove(self, *, force: bool = False) -> None:
        """Deletes an ended job. Checkpoints, and results that were never fetched, need `force`."""
        tries = 0

        def try_once() -> None:
            nonlocal tries
            tries += 1
            try:
                self._connection.call_once("RemoveJob", id=self.id, force=force)
            except grpc.RpcError as error:
                # The try whose answer was lost may have done the work.
                if tries == 1 or code_of(error) != "NOT_FOUND":
                    raise

        self._connection.retry(try_once)

    def channel(self, attempt: int = 0) -> Channel:
        """A channel that is not open yet, so that another thread can give up on its `open`."""
        return Channel(self._connection, self.id, attempt)

    def open_channel(self, attempt: int = 0) -> Channel:
        """Waits until the job, or the given attempt of it, listens on its TRAINSHED_CHANNEL."""
        return self.channel(attempt).open()

    def fetch(
        self,
        folder: StrPath | None = None,
        *,
        attempt: int = 0,
        checkpoints: bool = False,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies the results into `folder` (default ./trainshed-ID), and returns their paths.

        They are what the job had written when its latest attempt ended, or when `attempt` did. With
        `checkpoints` it copies those instead. It does not wait. It raises FetchIncomplete if a file
        cannot be read, or would replace one that was edited since the submit, unless `overwrite`.
        """
        status = self.status()
        destination = Path(f"trainshed-{self.id}" if folder is None else folder).expanduser()
        listing = Listing(self._connection, id=self.id, attempt=attempt, checkpoints=checkpoints)
        edited: list[str] = []

        def place(file: Message, path: str) -> str | None:
            if path.partition("/")[0] == _OWN_RESULTS:
                return None
            assert status.submit_time is not None
            if overwrite or not listing.is_edited(file, destination / path, status.submit_time):
                return path
            edited.append(path)
            return None

        paths = self._copy(listing, destination, place)
        if listing.missing or edited:
            raise FetchIncomplete(paths, listing.missing, edited)
        if not attempt and not checkpoints:
            self._mark_if_all_copied(status, listing)
        return paths

    def download(self, prefix: str, folder: StrPath) -> list[Path]:
        """Copies the results that are inside the folder `prefix`, without that part of their path.

        Once this object has copied every result, by whatever method, the job counts as fetched.
        """
        status = self.status()
        listing = Listing(self._connection, id=self.id)
        paths = self._copy(listing, Path(folder), lambda _, path: _below(prefix.rstrip("/"), path))
        self._mark_if_all_copied(status, listing)
        return paths

    def checkpoint_names(self) -> list[str]:
        """The paths of the files in its checkpoint folder."""
        listing = Listing(self._connection, id=self.id, checkpoints=True)
        return [decode_path(f.entry.path) for f in listing.files if f.entry.HasField("digest")]

    def download_checkpoints(self, places: Mapping[str, str], folder: StrPath) -> list[Path]:
        """Copies those of the checkpoint folder's files that `places` gives a path in `folder`."""
        listing = Listing(self._connection, id=self.id, checkpoints=True)
        return self._copy(listing, Path(folder), lambda _, path: places.get(path))

    def note_copies(self, folder: StrPath) -> None:
        """Counts the job as fetched if `folder` has all its results, as it left them."""
        status, listing = self.status(), Listing(self._connection, id=self.id)
        for entry in (file.entry for file in listing.files):
            stamp = stamp_at(Path(folder, decode_path(entry.path)))
            if entry.directory or stamp == (entry.size_bytes, entry.modify_time_ns):
                self._copied.add(_version_of(entry))
        self._mark_if_all_copied(status, listing)

    def _copy(
        self, listing: Listing, destination: Path, place: Callable[[Message, str], str | None]
    ) -> list[Path]:
        """`place` gives a file's path in `destination`, or None to leave it out."""
        paths = []
        folder = None
        for file in listing.files:
            if (path := place(file, decode_path(file.entry.path))) is not None:
                folder = folder or Folder(destination)
                paths.append(listing.copy(file, folder, path))
                self._copied.add(_version_of(file.entry))
        if folder:
            folder.date_folders()
        return paths

    def _mark_if_all_copied(self, status: JobStatus, listing: Listing) -> None:
        results = status.results
        if not listing.files or listing.missing or (results and results.fetched):
            return
        if self._is_own and all(
            _version_of(entry) in self._copied
            or (entry.directory and decode_path(entry.path).partition("/")[0] == _OWN_RESULTS)
            for entry in (file.entry for file in listing.files)
        ):
            manifest = results.manifest if results else ""
            self._connection.call("MarkFetched", id=self.id, manifest=manifest)
