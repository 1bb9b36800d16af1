"""One call of `trainshed.fit`, and what both engines do with its job."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO, TextIO, cast

import keras

from trainshed.client import Client
from trainshed.errors import TrainshedError
from trainshed.job import Job
from trainshed.narrator import Console, Narrator
from trainshed.options import read_options
from trainshed.records import JobStatus
from trainshed.spec import runs_in_place


@dataclass(frozen=True)
class FitCall:
    client: Client
    model: Any
    x: Any
    y: Any
    # Those of `model.fit`.
    keywords: dict[str, Any]
    # The job's.
    options: dict[str, Any]
    seed: int | None

    def job_sees(self, path: str) -> bool:
        """Whether the job can open `path` by that name, so that nothing need be sent."""
        values = read_options(self.options)
        return runs_in_place(values, self.client.is_local) or any(
            PurePosixPath(path).is_relative_to(name) for _, name in values.get("mount", ())
        )

    def job_options(self) -> dict[str, Any]:
        return {"name": f"fit {self.model.name[:40]}"} | self.options

    def record(self, logs: dict[str, list[Any]], epochs: list[int], params: dict[str, Any]) -> Any:
        """The `History`, which the model keeps too, as after its own `fit`."""
        history = keras.callbacks.History()
        history.set_model(self.model)
        history.set_params(params)
        history.history, history.epoch = logs, epochs
        self.model.history = history
        return history


def path_of(data: Any) -> str | None:
    """None for data that is not a file's name."""
    return os.path.expanduser(os.fsdecode(data)) if isinstance(data, str | os.PathLike) else None


def split_key(path: str) -> tuple[str, str | None]:
    """Reads "FILE.npz:KEY", as the trainer does."""
    file, mark, key = path.rpartition(".npz:")
    return (file + ".npz", key) if mark and not os.path.lexists(path) else (path, None)


class _Text:
    """Takes bytes for a stream of text, which is all that a notebook has."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.flush = stream.flush
        self.isatty = stream.isatty

    def write(self, data: bytes) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(self._decoder.decode(data).encode(encoding, "replace").decode(encoding))
        return len(data)


@contextlib.contextmanager
def _narrating(job: Job[Any]) -> Iterator[Narrator]:
    """If what it is used for is cut short, it cancels the job."""
    try:
        yield Narrator(Console(*(cast(BinaryIO, _Text(s)) for s in (sys.stdout, sys.stderr))))
    except BaseException:
        with contextlib.suppress(TrainshedError):
            job.cancel()
        raise


def await_plan(job: Job[Any]) -> JobStatus:
    """Says what the job waits for, until its files have been checked or it has ended."""
    with _narrating(job) as narrator, job.follow() as updates:
        for update in updates:
            if not update.status.unplanned or update.status.ended:
                break
            narrator.show(update)
    return update.status


def show_to_the_end(job: Job[Any]) -> None:
    """Prints the job's output until it ends."""
    with _narrating(job) as narrator, job.follow(["stdout", "stderr", "notice"]) as updates:
        for update in updates:
            narrator.show(update)
    narrator.finish(job.status())
