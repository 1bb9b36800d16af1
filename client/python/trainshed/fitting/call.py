"""One call of `trainshed.fit`, and what both engines do with its job."""

from __future__ import annotations

import codecs
import contextlib
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO, TextIO, cast

import keras

from trainshed.client import Client
from trainshed.errors import InvalidOption, ServerError, TrainshedError, Unsupported
from trainshed.job import Job
from trainshed.narrator import Console, Narrator
from trainshed.options import read_options
from trainshed.records import JobStatus
from trainshed.spec import runs_in_place

# How the trainer's arguments name the job's inputs.
INPUTS = "$TRAINSHED_INPUT_DIR/"
_REFUSAL = re.compile("trainshed-trainer: (unsupported|user_error): (?:model: )?(.+)")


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

    @property
    def callbacks(self) -> list[Any]:
        given = self.keywords.get("callbacks") or []
        return list(keras.tree.flatten(getattr(given, "callbacks", given)))

    @property
    def runs_in_place(self) -> bool:
        return runs_in_place(read_options(self.options), self.client.is_local)

    def seed_or_drawn(self) -> int:
        # From Python's generator, so that keras.utils.set_random_seed fixes it.
        return random.getrandbits(32) if self.seed is None else self.seed

    def common_flags(self) -> list[str]:
        """The trainer's flags for both kinds of job."""
        flags = {0: ["--quiet"], 2: ["--no-bar"]}.get(self.keywords.get("verbose", 1), [])
        return [*flags, f"--keras-backend={keras.backend.backend()}"]

    def job_sees(self, path: str) -> bool:
        """Whether the job can open `path` by that name, so that nothing need be sent."""
        mounts = read_options(self.options).get("mount", ())
        return self.runs_in_place or any(PurePosixPath(path).is_relative_to(n) for _, n in mounts)

    def job_options(self) -> dict[str, Any]:
        return {"name": f"fit {self.model.name[:40]}"} | self.options

    def result_of(self, job: Job[Any]) -> Any:
        """Prints the job's output until it ends."""
        with _narrating(job) as narrator, job.follow(["stdout", "stderr", "notice"]) as updates:
            for update in updates:
                narrator.show(update)
        narrator.finish(job.status())
        return job.result()

    def record(self, logs: dict[str, list[Any]], epochs: list[int], params: dict[str, Any]) -> Any:
        """The `History`, which the model keeps too, as after its own `fit`."""
        history = keras.callbacks.History()
        history.set_model(self.model)
        history.set_params(params)
        history.history, history.epoch = logs, epochs
        self.model.history = history
        return history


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


def _await_plan(job: Job[Any]) -> JobStatus:
    """Says what the job waits for, until its files have been checked or it has ended."""
    with _narrating(job) as narrator, job.follow() as updates:
        for update in updates:
            if not update.status.unplanned or update.status.ended:
                break
            narrator.show(update)
    return update.status


def submitted(submit: Callable[[], Job[Any]]) -> Job[Any]:
    """The job of the built-in trainer, once that has accepted the model and the data."""
    try:
        job = submit()
    except ServerError as error:
        kinds = {"UNIMPLEMENTED": Unsupported, "INVALID_ARGUMENT": InvalidOption}
        if error.code not in kinds:
            raise
        raise kinds[error.code](str(error).removeprefix("model: ")) from None
    # On Kubernetes a pod checks the files, so a refusal comes as the end of the job.
    status = _await_plan(job)
    for line in status.last_attempt.evidence if status.unplanned and status.last_attempt else ():
        if refusal := _REFUSAL.fullmatch(line):
            job.remove(force=True)
            kind = Unsupported if refusal[1] == "unsupported" else InvalidOption
            raise kind(refusal[2])
    return job
