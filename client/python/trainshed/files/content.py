"""The entries of a folder that is to be sent, whether they are on disk or in memory."""

from __future__ import annotations

import hashlib
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainshed.errors import InvalidOption
from trainshed.units import MIB

if TYPE_CHECKING:
    from collections.abc import Buffer

MAX_ENTRIES = 200_000
_CHUNK_SIZE = MIB


@dataclass(frozen=True)
class Content:
    """A file's bytes. They are read a chunk at a time, and never copied whole."""

    source: Path | memoryview
    digest: str
    size: int
    executable: bool = False
    # 0: the time does not matter.
    modify_time_ns: int = 0

    @staticmethod
    def of(source: Buffer | os.PathLike[str]) -> Content:
        """Reads all of it, for its digest."""
        if isinstance(source, os.PathLike):
            readable: Path | memoryview = Path(source)
            executable = bool(os.stat(source).st_mode & 0o100)
        else:
            try:
                readable, executable = pickle.PickleBuffer(source).raw(), False
            except (BufferError, TypeError) as error:
                raise InvalidOption(f"a file must be a Path or contiguous bytes: {error}") from None
        hasher = hashlib.sha256()
        size = 0
        for chunk in _read(readable, 0):
            hasher.update(chunk)
            size += len(chunk)
        return Content(readable, hasher.hexdigest(), size, executable)

    def chunks(self, offset: int = 0) -> Iterator[bytes | memoryview]:
        """What the source holds now, up to the size that it had."""
        for chunk in _read(self.source, offset):
            if offset >= self.size:
                return
            yield chunk[: self.size - offset]
            offset += len(chunk)


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class EmptyFolder:
    pass


# By path, with forward slashes.
Entries = dict[str, Content | Link | EmptyFolder]


def _read(source: Path | memoryview, offset: int) -> Iterator[bytes | memoryview]:
    if isinstance(source, memoryview):
        for start in range(offset, len(source), _CHUNK_SIZE):
            yield source[start : start + _CHUNK_SIZE]
        return
    with source.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(_CHUNK_SIZE):
            yield chunk
