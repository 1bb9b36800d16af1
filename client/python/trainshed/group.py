"""A handle on the runs of a sweep."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from trainshed.control import Controllable, list_jobs, sort_by_metric
from trainshed.errors import FetchIncomplete, NotFound
from trainshed.job import Job
from trainshed.options import Options, StrPath
from trainshed.records import GroupStatus, JobStatus, State
from trainshed.resume import resume
from trainshed.rpc.connection import Connection, Outage
from trainshed.rpc.protocol import Message, message_class, to_group_status
from trainshed.spec import Command
from trainshed.units import Duration, parse_duration

if TYPE_CHECKING:
    from typing import Unpack


class Group(Controllable):
    """Made by `Client.sweep`. Its runs go on without this object, and without this process."""

    def __init__(self, connection: Connection, group: Message) -> None:
        self._connection = connection
        self.id = group.id

    def __repr__(self) -> str:
        return f"<trainshed.Group {self.id}>"

    def status(self) -> GroupStatus:
        return to_group_status(self._connection.call("GetGroup", id=self.id).group)

    def runs(self, *states: State, sort: str = "") -> list[JobStatus]:
        """The latest run of each point, or those in the given states, in the order of the points.

        `sort` ranks them by a metric: lowest first, or with "-" before its name highest.
        """
        runs = list_jobs(self._connection, states, group=self.id)
        in_order = sorted(runs, key=lambda run: run.point)
        return sort_by_metric(in_order, sort) if sort else in_order

    def wait(self, timeout: Duration | None = None) -> GroupStatus:
        """Returns once every run has ended, in whatever way. A TimeoutError leaves them running."""
        deadline = None if timeout is None else time.monotonic() + parse_duration(timeout)
        request = message_class("WaitGroupRequest")(id=self.id)
        outage = Outage(self._connection)
        while deadline is None or time.monotonic() < deadline:
            left = None if deadline is None else deadline - time.monotonic()
            call = self._connection.start("unary_stream", "WaitGroup", request, left)
            try:
                return to_group_status(next(call).group)
            except grpc.RpcError as error:
                outage.outlast(error, self.id)
            finally:
                call.cancel()
        if not (status := self.status()).ended:
            raise TimeoutError(f"{self.id} has not ended: {status.summary}")
        return status

    def cancel(self, *, force: bool = False) -> GroupStatus:
        """As `Job.cancel`, for each run."""
        self._connection.call("CancelJob", id=self.id, force=force)
        return self.status()

    def resume(
        self,
        command: Command | None = None,
        /,
        *,
        same_code: bool = False,
        **options: Unpack[Options],
    ) -> Group:
        """As `Job.resume`, for each run that failed or was cancelled. They stay in this group."""
        runs = self._connection.call("ListJobs", page_size=1, group=self.id).jobs
        spec = runs[0].spec if runs else message_class("JobSpec")()
        resume(self._connection, self.id, spec, command, same_code, options)
        return self

    def fetch(
        self,
        folder: StrPath | None = None,
        *,
        attempt: int = 0,
        checkpoints: bool = False,
        only: str | Iterable[str] = (),
        overwrite: bool = False,
    ) -> list[Path]:
        """As `Job.fetch`, for each run, into the folder that has the run's ID for its name."""
        destination = Path(f"trainshed-{self.id}" if folder is None else folder)
        patterns = [only] if isinstance(only, str) else list(only)
        paths: list[Path] = []
        missing: list[str] = []
        edited: list[str] = []
        for run in self.runs():
            if len(run.attempts) < max(1, attempt):
                continue
            try:
                paths += Job(self._connection, run).fetch(
                    destination / run.id,
                    attempt=attempt,
                    checkpoints=checkpoints,
                    only=patterns,
                    overwrite=overwrite,
                )
            except FetchIncomplete as error:
                paths += error.paths
                missing += [f"job {run.id}: {line}" for line in error.missing]
                edited += [f"{run.id}/{path}" for path in error.edited]
            except NotFound as error:
                # A pattern need not match in every run.
                missing += [] if patterns else [f"job {run.id}: {error}"]
        if missing or edited:
            raise FetchIncomplete(paths, missing, edited)
        if not paths and (patterns or checkpoints):
            raise NotFound(f"no run of {self.id} has such files", "NOT_FOUND")
        return paths
