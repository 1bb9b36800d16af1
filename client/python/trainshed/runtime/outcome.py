"""How a function's value or exception gets from its job to the caller: among the results."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainshed.errors import RemoteTraceback, TrainshedError

if TYPE_CHECKING:
    from trainshed.records import Results

FOLDER = ".trainshed/outcome"


def folder_of(rank: int | None) -> str:
    """Any of a job's nodes may raise, and they share the output folder."""
    return f"{FOLDER}-{rank}" if rank else FOLDER


def _own_rank() -> int:
    return int(os.environ.get("TRAINSHED_NODE_RANK", "0"))


def _job_folder() -> Path:
    return Path(os.environ["TRAINSHED_OUTPUT_DIR"], folder_of(_own_rank()))


def _write(value: object, name: str) -> None:
    from trainshed import state

    packed = state.pack(value, "the function's result")
    state.write(packed, _job_folder() / name)


def clear() -> None:
    """Forgets how an earlier attempt ended."""
    shutil.rmtree(_job_folder(), ignore_errors=True)
    with contextlib.suppress(OSError):
        _job_folder().parent.rmdir()


def write_value(value: object) -> None:
    # With no results to fetch, retention is free to drop the job.
    if value is not None and _own_rank() == 0:
        _write(value, "value")


def write_error(error: BaseException, traceback: str) -> None:
    clear()
    _job_folder().mkdir(parents=True)
    record = {"attempt": int(os.environ["TRAINSHED_ATTEMPT"]), "traceback": traceback}
    (_job_folder() / "error.json").write_text(json.dumps(record))
    # The text is enough for an exception that cannot travel.
    with contextlib.suppress(Exception):
        _write(error, "exception")


def read_value(folder: Path, results: Results | None) -> Any:
    lost = [line for line in (results.left_behind if results else ()) if FOLDER in line]
    if lost:
        raise TrainshedError(f"the job succeeded, but its value could not be stored: {lost[0]}")
    if not (folder / "value").is_dir():
        return None
    from trainshed import state

    return state.unpack(folder / "value")


def read_error(folder: Path, attempt: int) -> BaseException | None:
    """What that attempt raised, caused by its traceback; or the traceback alone; or None."""
    try:
        record = json.loads((folder / "error.json").read_text())
    except (OSError, ValueError):
        return None
    if record["attempt"] != attempt:
        return None
    traceback = RemoteTraceback("in the job:\n" + record["traceback"].rstrip())
    from trainshed import state

    try:
        error = state.unpack(folder / "exception")
    except Exception:
        return traceback
    if not isinstance(error, BaseException):
        return traceback
    error.__cause__ = traceback
    return error
