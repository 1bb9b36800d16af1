"""Copies that would double a process's memory, kept in nameless files and mapped from there."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from trainshed.state.errors import CopyError, describe

PIECE_BYTES = 8 << 20
_LEAST_FILE_BYTES = 64 << 20
_MOST_FILE_BYTES = 1 << 30
# Copies that touched would be taken for one block of memory.
_GAP = 64


@contextlib.contextmanager
def _copying() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise CopyError(f"a copy could not be made ({describe(error)})") from error


def _new_file(folder: Path | None) -> IO[bytes]:
    # In a job /tmp may well be memory, which would count in its budget.
    return tempfile.TemporaryFile(dir=folder or os.environ.get("TRAINSHED_OUTPUT_DIR"))


class Stream:
    """What a pickler writes. `tick` is called for each piece."""

    def __init__(self, folder: Path | None, tick: Callable[[], None]) -> None:
        self.size = 0
        self._folder = folder
        self._tick = tick
        self._pieces: list[bytes] = []
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), PIECE_BYTES):
            self._tick()
            self._pieces.append(bytes(view[start : start + PIECE_BYTES]))
            self.size += len(self._pieces[-1])
            if self.size >= PIECE_BYTES:
                with _copying():
                    if self._file is None:
                        self._file = _new_file(self._folder)
                        weakref.finalize(self, self._file.close)
                    self._file.writelines(self._pieces)
                    self._file.flush()
                self._pieces.clear()

    def view(self) -> memoryview:
        if self._file is None:
            return memoryview(b"".join(self._pieces))
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


class Copies:
    """Copies of memory, one for each owner. They keep no owner alive, and never change."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._known: dict[int, tuple[weakref.ref[object], memoryview]] = {}
        self._file: IO[bytes] | None = None
        self._mapped = memoryview(b"")
        self._end = 0

    def __bool__(self) -> bool:
        return bool(self._known)

    def of(self, owner: object, size: int, read: Callable[[], Iterable[memoryview]]) -> memoryview:
        reference, copy = self._known.get(id(owner), (None, None))
        if reference is None or copy is None or reference() is not owner:
            with _copying():
                copy = self.add(size, read())
            self._known[id(owner)] = (weakref.ref(owner), copy)
        return copy

    def add(self, size: int, pieces: Iterable[memoryview]) -> memoryview:
        """The copy starts at a multiple of 64."""
        with _copying():
            if self._file is None or self._end + size > len(self._mapped):
                self._file = self._start_file(size)
            start = self._end
            self._end += size + _GAP + -size % _GAP
            # Not through the mapping, where a full disk would be a fatal signal.
            self._file.seek(start)
            self._file.writelines(pieces)
            self._file.flush()
        return self._mapped[start : start + size]

    def _start_file(self, least: int) -> IO[bytes]:
        size = max(least, min(max(2 * len(self._mapped), _LEAST_FILE_BYTES), _MOST_FILE_BYTES))
        if self._file:
            self._file.close()
        file = _new_file(self.folder)
        weakref.finalize(self, file.close)
        file.truncate(size)
        self._mapped = memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
        self._end = 0
        return file
