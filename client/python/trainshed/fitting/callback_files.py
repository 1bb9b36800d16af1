"""Brings the files that callbacks write to the caller, from a job that runs somewhere else."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from trainshed.errors import FetchIncomplete

if TYPE_CHECKING:
    from trainshed.job import Job

_PATH_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}


class Detour(NamedTuple):
    """A callback's path that is outside the caller's folder, and so has no place in the job's."""

    callback: int
    attribute: str
    # The path is `folder` and then `rest`, which may have fields such as "{epoch}".
    folder: str
    rest: str
    # What a logger is to append to.
    content: bytes

    @property
    def stop(self) -> Path:
        """What stands for `folder` in the job's."""
        return Path(f"trainshed-callback-{self.callback}")


def _paths(callbacks: Sequence[Any]) -> list[tuple[int, str, str]]:
    return [
        (index, attribute, os.fspath(getattr(callback, attribute)))
        for index, callback in enumerate(callbacks)
        for kind, attribute in _PATH_ATTRIBUTES.items()
        if isinstance(callback, kind) and "://" not in os.fspath(getattr(callback, attribute))
    ]


def plan_detours(callbacks: Sequence[Any]) -> list[Detour]:
    detours = []
    for index, attribute, text in _paths(callbacks):
        if not os.path.isabs(text) and not os.path.normpath(text).startswith(".."):
            continue
        path = Path(os.path.abspath(text))
        folder = Path(*itertools.takewhile(lambda part: "{" not in part, path.parent.parts))
        appends = getattr(callbacks[index], "append", False) and path.is_file()
        rest = path.relative_to(folder).as_posix()
        detours.append(
            Detour(index, attribute, str(folder), rest, path.read_bytes() if appends else b"")
        )
    return detours


def take_detours(detours: Sequence[Detour], callbacks: Sequence[Any]) -> None:
    """In the job."""
    for detour in detours:
        path = detour.stop / detour.rest
        setattr(callbacks[detour.callback], detour.attribute, str(path))
        detour.stop.mkdir(exist_ok=True)
        if detour.content:
            path.write_bytes(detour.content)
    # A logger does not make its folder, and an upload may have left that out.
    for _, attribute, text in _paths(callbacks):
        if attribute == "filename":
            Path(text).parent.mkdir(parents=True, exist_ok=True)


def fetch(job: Job[Any], detours: Sequence[Detour]) -> None:
    """Copies all that the job wrote into the current folder, or to where it was meant to be."""
    try:
        job.fetch(Path.cwd())
    except FetchIncomplete as error:
        print(f"trainshed: not all that job {job.id} wrote is here: {error}", file=sys.stderr)
    for detour in detours:
        for file in [path for path in detour.stop.rglob("*") if path.is_file()]:
            place = Path(detour.folder, file.relative_to(detour.stop))
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, place)
        shutil.rmtree(detour.stop, ignore_errors=True)
