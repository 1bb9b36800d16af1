"""Tells that a folder's files have changed, without reading them."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

# A file's size, and the time of its last change in nanoseconds.
Stamp = tuple[int, int]

_NOBODYS_WORK = frozenset({".git", "__pycache__", ".ipynb_checkpoints", ".trainshed"})


def is_work(path: str) -> bool:
    """Whether the file is not merely what Git, Python or Jupyter keep beside people's own."""
    return _NOBODYS_WORK.isdisjoint(path.lower().split("/"))


def stamp_of(info: os.stat_result) -> Stamp:
    return info.st_size, info.st_mtime_ns


def stamp_at(path: Path) -> Stamp | None:
    """None where there is nothing. What is no plain file has a stamp that no file has."""
    try:
        info = path.lstat()
    except OSError:
        return None
    return stamp_of(info) if stat.S_ISREG(info.st_mode) else (-1, 0)


def stamps_in(folder: str | Path, prefix: str = "") -> Iterator[tuple[str, Stamp]]:
    """Of its plain files, by path with forward slashes. It enters no link and no environment."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    if prefix and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
        return
    for entry in entries:
        if entry.name in _NOBODYS_WORK:
            continue
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                yield from stamps_in(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file(follow_symlinks=False):
                yield prefix + entry.name, stamp_of(entry.stat(follow_symlinks=False))
