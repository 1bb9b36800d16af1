"""The requests that a job and a sweep's group take alike."""

import math
from collections.abc import Iterable, Iterator

import grpc

from trainshed.errors import InvalidOption, NotFound
from trainshed.options import read_options
from trainshed.records import JobStatus, State
from trainshed.rpc.connection import Connection, code_of
from trainshed.rpc.protocol import enum_number, to_status
from trainshed.spec import duration_fields
from trainshed.units import Duration

_JOBS_IN_PAGE = 1000


def list_jobs(
    connection: Connection, states: Iterable[State], **filters: str
) -> Iterator[JobStatus]:
    numbers = [enum_number("JobState", state) for state in states]
    token = None
    while token != "":
        page = connection.call(
            "ListJobs", page_size=_JOBS_IN_PAGE, page_token=token, states=numbers, **filters
        )
        yield from map(to_status, page.jobs)
        token = page.next_page_token


def sort_by_metric(jobs: Iterable[JobStatus], key: str) -> list[JobStatus]:
    """Lowest first, or with "-" before the name highest. Those that lack the metric come last."""
    name, sign = key.removeprefix("-"), -1 if key.startswith("-") else 1

    def place(job: JobStatus) -> tuple[bool, float]:
        value = job.metric(name)
        return (True, 0) if value is None or math.isnan(value) else (False, sign * value)

    ranked = sorted(jobs, key=place)
    if ranked and all(job.metric(name) is None for job in ranked):
        raise NotFound(f"none of these jobs has a metric named {name!r}", "NOT_FOUND")
    return ranked


class Controllable:
    """A job, or all the runs of a group."""

    id: str
    _connection: Connection

    def suspend(self) -> None:
        """Freezes its processes and its clock, and parks its GPU memory if that can be done."""
        self._connection.call("UpdateJob", id=self.id, suspended=True)

    def continue_(self) -> None:
        """Lets it go on after `suspend`."""
        self._connection.call("UpdateJob", id=self.id, suspended=False)

    def update(self, *, priority: int | None = None, timeout: Duration | None = None) -> None:
        """Changes what is given, while it has not ended. A timeout of 0 is no limit."""
        changes = read_options({"priority": priority, "timeout": timeout})
        if not changes:
            raise InvalidOption("say what to change: the priority, or the timeout")
        if "timeout" in changes:
            changes["timeout"] = duration_fields(changes["timeout"])
        self._connection.call("UpdateJob", id=self.id, **changes)

    def remove(self, *, force: bool = False) -> None:
        """Deletes it once it has ended. Checkpoints, and results never fetched, need `force`."""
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
