"""Saves a job's state for its next attempt. Outside a job nothing is saved, and none is found."""

import contextlib
import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PREFIX = "trainshed-checkpoint-"
_lock = threading.Lock()


def folder() -> Path | None:
    """The folder that is kept across attempts, or None outside a job."""
    path = os.environ.get("TRAINSHED_CHECKPOINT_DIR")
    return Path(path) if path else None


def _stem(name: str) -> str:
    """Jobs that share a folder have one key only if they run the same thing."""
    key = os.environ.get("TRAINSHED_CHECKPOINT_KEY")
    return f"{_PREFIX}{name}.{key}" if key else f"{_PREFIX}{name}"


def _whole_checkpoints(parent: Path, stem: str) -> dict[int, Path]:
    stem += "-"
    numbers = {path.name.removeprefix(stem): path for path in parent.glob(f"{stem}*")}
    return {int(number): path for number, path in numbers.items() if number.isdecimal()}


def _claim_unkeyed(parent: Path, name: str) -> None:
    """One that was saved with no key, as in a private folder, goes to the first job that asks."""
    for number, path in _whole_checkpoints(parent, f"{_PREFIX}{name}").items():
        with contextlib.suppress(FileNotFoundError):
            path.rename(parent / f"{_stem(name)}-{number}")


def _check_name(name: str) -> None:
    if not name.replace("-", "_").isidentifier():
        raise ValueError(f"a checkpoint's name is letters, digits, '-' and '_', not {name!r}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(files: Mapping[str, memoryview], partial: Path) -> None:
    # The worker counts no ".tmp" file as progress, so a job that dies in every save is given up.
    for name, content in files.items():
        (partial / f"{name}.tmp").write_bytes(content)
        _sync(partial / f"{name}.tmp")
    for name in files:
        (partial / f"{name}.tmp").rename(partial / name)
    _sync(partial)


def save(state: Any, name: str = "state") -> None:
    """Replaces the checkpoint of this name atomically: a crash at any point leaves a whole one.

    In a job of several processes, let only one save under each name.
    """
    _check_name(name)
    if (parent := folder()) is None:
        return
    from trainshed.state import pack

    packed = pack(state, "the checkpoint")
    with _lock:
        older = _whole_checkpoints(parent, _stem(name))
        partial = parent / f"{_stem(name)}.tmp"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            _write(packed.files, partial)
            partial.rename(parent / f"{_stem(name)}-{max(older, default=0) + 1}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        _sync(parent)
        for path in older.values():
            shutil.rmtree(path, ignore_errors=True)


def load(name: str = "state") -> Any:
    """The state that was last saved under this name, or None at first."""
    _check_name(name)
    if (parent := folder()) is None:
        return None
    with _lock:
        if not _whole_checkpoints(parent, _stem(name)):
            _claim_unkeyed(parent, name)
        if not (found := _whole_checkpoints(parent, _stem(name))):
            return None
        from trainshed.state import unpack

        return unpack(found[max(found)], to_gpu=True)
