"""Snapshots on disk.

    snapshot-N    a line of JSON, then a pickle of the small parts and the others' chunk names
    chunks/HASH   content, never changed once it has its name

A file gets its name only when it is whole, and a snapshot only after its chunks. So the snapshot
with the highest number is whole whenever a writer is killed. Nothing is synced: the snapshots are
for a process that dies, not a machine.
"""

import contextlib
import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainshed.state import mapping
from trainshed.state.errors import describe
from trainshed.state.parcel import Parcel, digest_of

_CHUNK_BYTES = 8 << 20
_INLINE_BYTES = 16 << 10
_PREFIX = "snapshot-"
_POLL_SECONDS = 0.005
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Saved:
    """A whole snapshot: its label, and what it could not hold."""

    label: Any
    # By name, why each is missing, and what each of those that are there in part lacks.
    skipped: dict[str, str]
    partial: dict[str, str] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    # Compiled code loads only in the version of Python that saved it.
    python: str = PYTHON
    # The last parcels are from an earlier snapshot, and could not be loaded. For each, why, and
    # whether another try is safe.
    unloaded: list[tuple[str, bool]] = field(default_factory=list)


@dataclass
class Contents:
    saved: Saved
    parcels: list[Parcel]
    # Whatever else is to be kept, in plain values.
    note: Any


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chunks = folder / "chunks"

    def newest(self) -> int:
        """The number of the newest snapshot, or 0."""
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return 0
        numbers = (name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX))
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def saved(self) -> Saved | None:
        while number := self.newest():
            # A writer may replace it meanwhile.
            with contextlib.suppress(FileNotFoundError), self._path(number).open("rb") as file:
                return Saved(**json.loads(file.readline()))
        return None

    @contextlib.contextmanager
    def locked(self, tick: Callable[[], None]) -> Iterator[None]:
        """Keeps other writers out. `tick` is called while waiting."""
        import fcntl  # Windows lacks it, and has no use for snapshots.

        self._chunks.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = os.open(self._chunks, os.O_RDONLY)
        try:
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    tick()
                    time.sleep(_POLL_SECONDS)
            yield
        finally:
            os.close(descriptor)

    def publish(self, number: int, contents: Contents, tick: Callable[[], None]) -> None:
        """Gives way to a later snapshot. On failure the last one stays. Needs the lock."""
        if self.newest() >= number:
            return
        present = set(os.listdir(self._chunks))
        used: set[str] = set()

        def store(part: memoryview) -> bytes | tuple[int, list[str]]:
            if len(part) < _INLINE_BYTES:
                return bytes(part)
            digests = []
            for chunk in _chunks_of(part, tick):
                digests.append(digest := digest_of(chunk))
                if digest not in present and digest not in used:
                    _write_whole(self._chunks / digest, chunk)
                used.add(digest)
            return len(part), digests

        try:
            index = [(each.names, list(map(store, each.parts))) for each in contents.parcels]
            header = json.dumps(vars(contents.saved)).encode()
            _write_whole(self._path(number), header + b"\n" + pickle.dumps((contents.note, index)))
        except OSError:
            for name in used - present:  # On a full disk, leave room for the user's own files.
                (self._chunks / name).unlink()
            raise
        for name in os.listdir(self.folder):
            if name.startswith(_PREFIX) and name != self._path(number).name:
                (self.folder / name).unlink()
        for name in present - used:
            (self._chunks / name).unlink(missing_ok=True)

    def lacking(self, parcels: list[Parcel], tick: Callable[[], None]) -> list[Parcel]:
        """Those that the newest snapshot does not hold just as they are."""
        held = {}
        with self.locked(tick):
            if number := self.newest():
                with self._path(number).open("rb") as file:
                    file.readline()
                    held = {tuple(names): parts for names, parts in pickle.load(file)[1]}

        def is_same(part: memoryview, stored: bytes | tuple[int, list[str]]) -> bool:
            if isinstance(stored, bytes):
                return bytes(part[:_INLINE_BYTES]) == stored
            pairs = zip(_chunks_of(part, tick), stored[1], strict=True)
            return len(part) == stored[0] and all(digest_of(chunk) == name for chunk, name in pairs)

        def is_held(parcel: Parcel) -> bool:
            stored = held.get(tuple(parcel.names), ())
            return len(stored) == len(parcel.parts) and all(map(is_same, parcel.parts, stored))

        return [parcel for parcel in parcels if not is_held(parcel)]

    def read(self) -> Contents | None:
        """Maps the newest snapshot. What is damaged joins the skipped variables. Needs the lock."""
        if not (number := self.newest()):
            return None
        with self._path(number).open("rb") as file:
            saved = Saved(**json.loads(file.readline()))
            note, index = pickle.load(file)
        parcels: list[Parcel] = []
        first_unloaded = len(index) - len(saved.unloaded)
        for place, (names, parts) in reversed(list(enumerate(index))):
            try:
                parcels.insert(0, Parcel(names, [self._map(part) for part in parts]))
            except OSError as error:
                if place >= first_unloaded:
                    del saved.unloaded[place - first_unloaded]
                why = f"its saved content cannot be read ({describe(error)})"
                saved.skipped.update(dict.fromkeys(names, why))
        return Contents(saved, parcels, note)

    def _map(self, part: bytes | tuple[int, list[str]]) -> memoryview:
        if isinstance(part, bytes):
            return mapping.private_copy(part)
        size, digests = part
        return mapping.map_files([self._chunks / digest for digest in digests], size)

    def _path(self, number: int) -> Path:
        return self.folder / f"{_PREFIX}{number}"


def _chunks_of(part: memoryview, tick: Callable[[], None]) -> Iterator[memoryview]:
    for offset in range(0, len(part), _CHUNK_BYTES):
        tick()
        yield part[offset : offset + _CHUNK_BYTES]


def _write_whole(path: Path, content: bytes | memoryview) -> None:
    partial = f"{path}.tmp"
    try:
        with open(partial, "wb") as file:
            file.write(content)
        os.rename(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
