"""Runs calls as jobs, behind the interface of `concurrent.futures`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from trainshed.client import Client, connect, say
from trainshed.errors import InvalidOption, JobFailed, NotFound, RemoteTraceback
from trainshed.function import Call
from trainshed.job import Job
from trainshed.options import Options, read_options

if TYPE_CHECKING:
    from typing import Unpack

P = ParamSpec("P")
T = TypeVar("T")

# So many jobs leave it to the server how many run.
_FEWEST_WORKERS = 32


class Future(concurrent.futures.Future[T]):
    """Its call can be cancelled for as long as it has not ended, even while it runs."""

    # None until it is the call's turn to be submitted.
    job: Job[T] | None = None

    def running(self) -> bool:
        return not self.done() and self.job is not None and self.job.status().state == "running"

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._cancel_job()
        return cancelled

    def _cancel_job(self) -> None:
        if self.job:
            with contextlib.suppress(NotFound):
                self.job.cancel()

    def carry_out(self, submit: Callable[[], Job[T]]) -> None:
        # To its base class it stays pending until the end, as a running future refuses a cancel.
        try:
            value = self._await_value(submit)
        except BaseException as error:
            if self.set_running_or_notify_cancel():
                self.set_exception(_raised_by_function(error) or error)
        else:
            if self.set_running_or_notify_cancel():
                self.set_result(value)

    def _await_value(self, submit: Callable[[], Job[T]]) -> T:
        if self.cancelled():
            raise concurrent.futures.CancelledError
        self.job = submit()
        if self.cancelled():
            self._cancel_job()
        return self.job.result()


def _raised_by_function(error: BaseException) -> BaseException | None:
    is_own = isinstance(error, JobFailed) and not isinstance(error.__cause__, RemoteTraceback)
    return error.__cause__ if is_own else None


class Executor(concurrent.futures.Executor):
    """Each call is a job with these `options`, so a crash breaks neither the pool nor other calls.

    A future raises what its function raised, or JobFailed if the job died in another way. At most
    `max_workers` calls are on the server at once, and the others wait in this process.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        client: Client | None = None,
        **options: Unpack[Options],
    ) -> None:
        if "idempotency_key" in read_options(options):
            raise InvalidOption("idempotency_key names one job, and an executor submits many")
        self._options = options
        # Every call would say the same of its upload.
        self.client = client or connect(notify=functools.cache(say))
        if max_workers is None:
            max_workers = max(_FEWEST_WORKERS, 2 * self.client.server().cpus)
        self._threads = concurrent.futures.ThreadPoolExecutor(max_workers, "trainshed-call")
        self._lock = threading.Lock()
        self._unfinished: dict[Future[Any], None] = {}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C reaches the processes of other pools, and would not reach these jobs.
        try:
            self.shutdown(wait=kind is not KeyboardInterrupt)
        finally:
            self.cancel_all()

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self.submit_with(function, args, kwargs)

    def submit_with(
        self,
        function: Callable[..., T],
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Future[T]:
        """As `submit`, with options for this call alone."""

        def submit() -> Job[T]:
            call = Call(function, args, kwargs, of_sweep=True)
            return self.client.submit_call(call, **self._options | options)

        future: Future[T] = Future()
        with self._lock:
            self._threads.submit(future.carry_out, submit)
            self._unfinished[future] = None
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: Any) -> None:
        with self._lock:
            del self._unfinished[future]

    def _latest_first(self) -> list[Future[Any]]:
        """In that order, no cancel makes room for a call that is about to be cancelled too."""
        with self._lock:
            return list(reversed(self._unfinished))

    def cancel_all(self) -> None:
        """Cancels every call that has not ended, even those that run."""
        for future in self._latest_first():
            future.cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False)
        for future in self._latest_first() if cancel_futures else ():
            if not future.running():
                future.cancel()
        self._threads.shutdown(wait=wait)
