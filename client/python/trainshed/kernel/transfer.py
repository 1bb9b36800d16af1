"""Carries files over the link, in either direction. A file arrives whole or not at all."""

import filecmp
import itertools
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from trainshed.errors import TrainshedError
from trainshed.files.folder import Folder
from trainshed.files.stamps import Stamp, stamp_at, stamp_of
from trainshed.kernel.link import Frame, Lane, Link

_PIECE_BYTES = 1 << 20


def as_stamp(value: Any) -> Stamp | None:
    """From JSON."""
    return (int(value[0]), int(value[1])) if value else None


class Sender:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: deque[Iterator[list[bytes]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._files)

    def add(self, path: str, replaces: Stamp | None = None) -> None:
        """`replaces` is the version that the other side is thought to have."""
        self._files.append(self._frames_of(path, replaces))

    def pump(self, link: Link) -> None:
        while self._files and not link.full:
            if parts := next(self._files[0], None):
                link.send(Lane.FILE, parts)
            else:
                self._files.popleft()

    def _frames_of(self, path: str, replaces: Stamp | None) -> Iterator[list[bytes]]:
        """Each piece of the content goes alone, and a frame of two parts ends the file."""
        end: dict[str, object] = {"path": path, "replaces": replaces}
        try:
            with (self._root / path).open("rb") as file:
                info = os.fstat(file.fileno())
                while file.tell() < info.st_size and (piece := file.read(_PIECE_BYTES)):
                    yield [piece]
                if stamp_of(os.fstat(file.fileno())) == stamp_of(info):
                    end |= {"stamp": stamp_of(info), "executable": bool(info.st_mode & 0o100)}
        except OSError as error:
            end["problem"] = error.strerror
        yield [json.dumps(end).encode(), b""]


@dataclass
class Arrived:
    path: str
    # None if it did not come whole. Without a `problem` it was only being written meanwhile.
    stamp: Stamp | None
    problem: str
    replaces: Stamp | None
    executable: bool
    content: IO[bytes] | None


class Receiver:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._content: IO[bytes] | None = None
        self._problem = ""

    def receive(self, frame: Frame) -> Arrived | None:
        if len(frame.parts) == 1:
            try:
                self._content = self._content or tempfile.TemporaryFile(dir=self._root)  # noqa: SIM115
                self._content.write(frame.parts[0])
            except OSError as error:
                self._problem = str(error.strerror)
            return None
        end, problem = frame.note, frame.note.get("problem") or self._problem
        content, self._content, self._problem = self._content, None, ""
        stamp = None if problem else as_stamp(end.get("stamp"))
        replaces, executable = as_stamp(end["replaces"]), end.get("executable", False)
        return Arrived(end["path"], stamp, problem, replaces, executable, content)

    def place(self, file: Arrived, path: str, *, keep_other: bool = False) -> str | None:
        """With `keep_other`, a file that is there and differs gets a new name, which is returned.

        Raises OSError, and then nothing has changed.
        """
        assert file.stamp is not None
        size, time = file.stamp
        pieces: Iterator[tuple[int, bytes]] = iter(())
        if content := file.content:
            content.seek(0)
            offsets = range(0, size, _PIECE_BYTES)
            pieces = ((offset, content.read(_PIECE_BYTES)) for offset in offsets)
        other = self._root / self.free_name(path) if keep_other else None
        try:
            if other:
                (self._root / path).rename(other)
            try:
                Folder(self._root).make_file(
                    path, pieces, size, executable=file.executable, modify_time_ns=time
                )
            except BaseException:
                if other:
                    other.rename(self._root / path)
                raise
        except TrainshedError as error:
            raise OSError(str(error)) from None
        if other and filecmp.cmp(other, self._root / path, shallow=False):
            other.unlink()
        elif other:
            return other.relative_to(self._root).as_posix()
        return None

    def free_name(self, path: str) -> str:
        """For the kernel's version of a file that both sides have changed."""
        plain = PurePosixPath(path)
        marks = (f"kernel-{n}" if n > 1 else "kernel" for n in itertools.count(1))
        names = (str(plain.with_name(f"{plain.stem}.{mark}{plain.suffix}")) for mark in marks)
        return next(name for name in names if stamp_at(self._root / name) is None)
