"""Importing this gives joblib, and so scikit-learn, a back end named "trainshed".

with joblib.parallel_config(backend="trainshed", memory="4GiB"):
    search.fit(x, y)
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

import trainshed


def _run_batch(batch: Callable[[], Any], calls: object) -> Any:
    """`calls` are the batch's own, and show a submit which of the user's code they lead to."""
    return batch()


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Takes the keywords of `trainshed.Executor`."""

    supports_retrieve_callback = True
    default_n_jobs = -1
    # In seconds. Each batch starts a Python and does its imports.
    MIN_IDEAL_BATCH_DURATION = 5.0
    MAX_IDEAL_BATCH_DURATION = 30.0

    def __init__(
        self,
        nesting_level: int | None = None,
        client: trainshed.Client | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._client = client or trainshed.connect()
        self._options = options
        self._executors: list[trainshed.Executor] = []

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs is 0, which would run nothing")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # With one, joblib would make the calls in this process.
        return max(2, self._client.server().cpus + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        workers = self.effective_n_jobs(n_jobs)
        self._executors.append(trainshed.Executor(workers, client=self._client, **self._options))
        return workers

    def submit(self, func: Any, callback: Callable[[Any], None] | None = None) -> Future[Any]:
        name = self._options.get("name") or getattr(func.items[0][0], "__name__", "joblib")
        future = self._executors[-1].submit_with(_run_batch, (func, func.items), name=name)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executors[-1].cancel_all()

    def terminate(self) -> None:
        if self._executors:
            self._executors.pop().shutdown(wait=False)
        self.reset_batch_stats()


joblib.register_parallel_backend("trainshed", Backend)
