"""A handle on one job."""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from subprocess import CompletedProcess
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from trainshed.control import Controllable
from trainshed.errors import (
    ChannelBroken,
    FetchIncomplete,
    InvalidOption,
    JobEnded,
    JobFailed,
    ServerError,
    TrainshedError,
)
from trainshed.files.folder import Folder
from trainshed.files.stamps import stamp_at
from trainshed.files.temporary import scratch_folder
from trainshed.metrics import parse_metrics
from trainshed.options import Options, StrPath
from trainshed.reach.forward import Forward
from trainshed.reach.inputs import BytesInput
from trainshed.reach.session import Session
from trainshed.records import JobFile, JobStatus, LogPosition, Stream
from trainshed.resume import resume
from trainshed.rpc.channel import Channel
from trainshed.rpc.connection import Connection
from trainshed.rpc.follower import Follower
from trainshed.rpc.job_files import Listing
from trainshed.rpc.protocol import Message, decode_path, enum_number, to_record, to_status
from trainshed.runtime import outcome
from trainshed.spec import Command, words_of
from trainshed.units import Duration, parse_duration

if TYPE_CHECKING:
    from typing import Unpack

T = TypeVar("T")

# Among a job's results, what is meant for this package and not for `fetch`.
_OWN_RESULTS = ".trainshed"
_BEGINNING = LogPosition()
_LAST_PORT = 65535
# A save that is under way is often over in a moment.
_TRIES_WHILE_WRITTEN = 5
_TIME_TO_FINISH_WRITING = 0.4


def _below(prefix: str, path: str) -> str | None:
    """The rest of a path that is inside the folder `prefix`."""
    return path[len(prefix) + 1 :] if path.startswith(prefix + "/") else None


def _version_of(entry: Message) -> tuple[bytes, str, int]:
    return entry.path, entry.digest, entry.modify_time_ns


class Job(Controllable, Generic[T]):
    """The job lives on the server: it goes on without this object, and without this process."""

    def __init__(self, connection: Connection, status: JobStatus | Message) -> None:
        self._connection = connection
        # An admin may read another user's results, but that does not fetch them for their owner.
        self._is_own = connection.user in ("", status.owner)
        self.id = status.id
        self.name: str = status.name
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
        source = outcome.folder_of(status.last_attempt.failed_rank if status.last_attempt else 0)
        with scratch_folder() as folder:
            self._copy(listing, folder, lambda _, path: _below(source, path))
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
        rank: int | None = None,
    ) -> Follower:
        """The job's changes and the chosen streams of its log, as they happen.

        `snapshot` ends after what exists now, and `single_attempt` after the attempt in `start`.
        `rank` is one of its nodes; by default it is rank 0, with the last lines of one that failed.
        """
        return Follower(
            self._connection,
            self.id,
            (cast(Stream, streams),) if isinstance(streams, str) else streams,
            start,
            snapshot=snapshot,
            single_attempt=single_attempt,
            rank=rank,
        )

    def logs(
        self, *streams: Stream, attempt: int = 0, tail: int | None = None, rank: int | None = None
    ) -> str:
        """The output so far, of every attempt or of one. By default, stdout and stderr together.

        With `tail` it is only that many of the last lines. `rank` is as for `follow`.
        """
        return self._read_log(streams or ("stdout", "stderr"), attempt, tail, rank).decode(
            errors="replace"
        )

    def tail_position(
        self, streams: Iterable[Stream], lines: int, attempt: int = 0, rank: int | None = None
    ) -> LogPosition:
        """Where `follow` must start for only the last lines of what exists now."""
        numbers = [enum_number("LogStream", stream) for stream in streams]
        fields = {
            "id": self.id,
            "lines": lines,
            "streams": numbers,
            "attempt": attempt,
            "rank": rank,
        }
        return to_record(LogPosition, self._connection.call("FindLogTail", **fields).start)

    def diff(self) -> str:
        """How the Git checkout that it was submitted from differed from its commit."""
        job = self._connection.call("GetJob", id=self.id, with_diff=True).job
        return decode_path(job.spec.checkout.diff)

    def metrics(self, attempt: int = 0) -> list[dict[str, Any]]:
        """What the job has reported, or else has shown TensorBoard or a bar, oldest first."""
        return [parse_metrics(line) for line in self._read_log(["metrics"], attempt).splitlines()]

    def follow_metrics(self) -> Iterator[dict[str, Any]]:
        """The same as they come, until the job has ended."""
        unfinished = b""
        with self.follow(["metrics"]) as updates:
            for update in updates:
                data = b"".join(chunk.data for chunk in update.chunks)
                *lines, unfinished = (unfinished + data).split(b"\n")
                yield from map(parse_metrics, lines)

    def _read_log(
        self,
        streams: Sequence[Stream],
        attempt: int,
        tail: int | None = None,
        rank: int | None = None,
    ) -> bytes:
        start = (
            LogPosition(attempt)
            if tail is None
            else self.tail_position(streams, tail, attempt, rank)
        )
        with self.follow(
            streams, start, snapshot=True, single_attempt=attempt != 0, rank=rank
        ) as updates:
            return b"".join(chunk.data for update in updates for chunk in update.chunks)

    def cancel(self, *, force: bool = False) -> JobStatus:
        """Sends SIGTERM, or with `force` SIGKILL. It does not wait for the end."""
        return to_status(self._connection.call("CancelJob", id=self.id, force=force).job)

    def interrupt(self) -> None:
        """Sends SIGINT, as Ctrl-C would. A job that runs on demand is only let out of a pause."""
        self._connection.call("InterruptJob", id=self.id)

    def set_idle(self, idle: bool) -> None:
        """While it is idle its GPU memory is parked if it can be, and its CUDA calls wait."""
        self._connection.call("UpdateJob", id=self.id, idle=idle)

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
        ended = self._connection.call("GetJob", id=self.id).job
        if not to_status(ended).ended:
            raise ServerError(f"job {self.id} has not ended", "FAILED_PRECONDITION")
        answer = resume(self._connection, self.id, ended.spec, command, same_code, options)
        return Job(self._connection, answer.job)

    def channel(self, attempt: int = 0, **target: Any) -> Channel:
        """A channel that is not open yet, so that another thread can give up on its `open`."""
        return Channel(self._connection, self.id, attempt, **target)

    def open_channel(self, attempt: int = 0) -> Channel:
        """Waits until the job, or the given attempt of it, listens on its TRAINSHED_CHANNEL."""
        return self.channel(attempt).open()

    def exec(
        self, command: Command, /, *, input: bytes = b"", rank: int = 0
    ) -> CompletedProcess[bytes]:
        """Runs a command in the job's folder, environment, account and budget, once it runs."""
        words = words_of(command)
        output: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        target = {"command": words, "piped_input": bool(input)}
        with self.channel(exec=target, rank=rank).open() as channel:
            session = Session(channel, BytesInput(input))
            status = session.run(lambda stream, data: output[stream].append(data))
        if status is None:
            raise ChannelBroken(f"the attempt of job {self.id} has ended")
        return CompletedProcess(words, status, *(b"".join(parts) for parts in output.values()))

    def stack(self, rank: int | None = None) -> str:
        """The stack of each of its Python processes, on all nodes or one. They go on undisturbed."""
        if rank is not None or (nodes := self.status().nodes) == 1:
            with self.channel(stacks=True, rank=rank or 0).open() as channel:
                return b"".join(iter(channel.recv, b"")).decode()
        parts = []
        for each in range(nodes):
            try:
                text = self.stack(each)
            except TrainshedError as error:
                if self.status().ended:
                    raise
                # One rank may have ended, or have no Python, and the others are still of interest.
                text = f"{error}\n"
            parts.append(f"Node rank {each}:\n{text}")
        return "\n".join(parts)

    def forward(self, port: int, local: int | None = None, *, rank: int = 0) -> Forward:
        """Carries a port of this machine's loopback to the job's own `port`, as for TensorBoard."""
        if not 0 < port <= _LAST_PORT or not 0 <= (local or 0) <= _LAST_PORT:
            raise InvalidOption(f"a port is a number from 1 to {_LAST_PORT}")
        if (status := self.status()).ended:
            raise JobEnded(f"job {self.id} has ended")
        if not 0 <= rank < status.nodes:
            raise InvalidOption(f"job {self.id} has no rank {rank}")
        return Forward(self._connection, self.id, rank, port, local)

    def ls(
        self, path: StrPath = "", *, attempt: int = 0, checkpoints: bool = False
    ) -> list[JobFile]:
        """The files that `fetch` would copy, or those at or below the path or pattern."""
        fields = {"attempt": attempt, "checkpoints": checkpoints, "only": [os.fsencode(path)]}
        listing = Listing(self._connection, id=self.id, now=True, **fields)
        return [
            JobFile(
                decode_path(file.entry.path),
                file.entry.size_bytes,
                datetime.fromtimestamp(file.entry.modify_time_ns / 1e9, timezone.utc),
                file.being_written,
            )
            for file in listing.files
            if decode_path(file.entry.path).partition("/")[0] != _OWN_RESULTS
        ]

    def fetch(
        self,
        folder: StrPath | None = None,
        *,
        attempt: int = 0,
        checkpoints: bool = False,
        only: str | Iterable[str] = (),
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies the results into `folder` (default ./trainshed-ID), and returns their paths.

        They are what the job has written so far, or had when `attempt` ended. With `checkpoints` it
        copies those instead, and with `only` just what these patterns name. It raises
        FetchIncomplete if a file is still being written, cannot be read, or would replace one that
        was edited since the submit, unless `overwrite`.
        """
        status = self.status()
        destination = Path(f"trainshed-{self.id}" if folder is None else folder).expanduser()
        patterns = [os.fsencode(one) for one in ([only] if isinstance(only, str) else only)]
        fields = {"attempt": attempt, "checkpoints": checkpoints, "only": patterns, "now": True}
        listing = Listing(self._connection, id=self.id, **fields)
        missing = list(listing.missing)
        edited: list[str] = []

        def place(file: Message, path: str) -> str | None:
            if path.partition("/")[0] == _OWN_RESULTS:
                return None
            assert status.submit_time is not None
            if overwrite or not listing.is_edited(file, destination / path, status.submit_time):
                return path
            edited.append(path)
            return None

        unfinished: dict[bytes, str] = {}
        paths = self._copy(listing, destination, place, unfinished)
        for _ in range(0 if status.ended else _TRIES_WHILE_WRITTEN):
            if not unfinished:
                break
            time.sleep(_TIME_TO_FINISH_WRITING)
            listing = Listing(self._connection, id=self.id, **fields)
            # A temporary file has another name by now.
            listing.files = [file for file in listing.files if file.entry.path in unfinished]
            unfinished.clear()
            paths += self._copy(listing, destination, place, unfinished)
        if (missing := missing + list(unfinished.values())) or edited:
            raise FetchIncomplete(paths, missing, edited)
        if status.ended and not attempt and not checkpoints and not patterns:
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
        self,
        listing: Listing,
        destination: Path,
        place: Callable[[Message, str], str | None],
        unfinished: dict[bytes, str] | None = None,
    ) -> list[Path]:
        """`place` gives a file's path in `destination`, or None to leave it out.

        `unfinished`, if given, takes the reason for each file that is not whole on the server.
        """
        paths = []
        folder = None
        for file in listing.files:
            if (path := place(file, decode_path(file.entry.path))) is not None:
                folder = folder or Folder(destination)
                try:
                    paths.append(listing.copy(file, folder, path))
                except ServerError as error:
                    # A stored file has a digest, and waiting would not mend it.
                    if unfinished is None or error.code != "DATA_LOSS" or file.entry.digest:
                        raise
                    unfinished[file.entry.path] = str(error)
                else:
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
