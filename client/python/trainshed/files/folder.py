"""Writes into a folder, and never outside it."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from trainshed.errors import TrainshedError
from trainshed.files.temporary import replace_with_link, replacing_file


def is_relative_path(path: str) -> bool:
    """Whether a path with forward slashes names something inside its folder."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def link_stays_inside(path: str, target: str) -> bool:
    """Whether a link is safe, whatever other links it passes through."""
    if not target or target.startswith("/") or "\0" in target:
        return False
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return ups <= path.count("/") and ".." not in parts[ups:]


def _means_something_else_here(path: str) -> bool:
    """On Windows a backslash or a drive would lead elsewhere, and so would ".. "."""
    return os.name == "nt" and (
        "\\" in path
        or ":" in path
        or any(part.endswith(" ") and not part.strip(". ") for part in path.split("/"))
    )


def _is_plain_folder(path: Path) -> bool:
    info = path.lstat()
    is_junction = getattr(info, "st_reparse_tag", 0) == getattr(
        stat, "IO_REPARSE_TAG_MOUNT_POINT", None
    )
    return stat.S_ISDIR(info.st_mode) and not is_junction


def _set_time(path: Path, time_ns: int) -> None:
    # Only its owner may choose a file's time, and a network volume may name another.
    with contextlib.suppress(PermissionError):
        os.utime(path, ns=(time_ns, time_ns))


class Folder:
    """Each file or link appears whole or not at all, and replaces one of the same name."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root = root
        self._times: dict[Path, int] = {}

    def make_folder(self, path: str) -> Path:
        return self._descend(self._split(path))

    def make_link(self, path: str, target: str) -> Path:
        if not link_stays_inside(path, target) or _means_something_else_here(target):
            raise TrainshedError(f"{path!r} is a link to {target!r}, which could leave the folder")
        replace_with_link(self._place_of(path), target)
        return self._root / path

    def make_file(
        self,
        path: str,
        pieces: Iterable[tuple[int, bytes]],
        size: int,
        *,
        executable: bool = False,
        modify_time_ns: int = 0,
    ) -> Path:
        """`pieces` come with their offsets, and what they leave out is a hole."""
        place = self._place_of(path)
        with replacing_file(place, 0o777 if executable else 0o666) as file:
            for offset, data in pieces:
                file.seek(offset)
                file.write(data)
            file.truncate(size)
        if modify_time_ns:
            _set_time(place, modify_time_ns)
            for parent in list(Path(path).parents)[:-1]:
                self._times[parent] = max(self._times.get(parent, 0), modify_time_ns)
        return self._root / path

    def date_folders(self) -> None:
        """Gives each the time of the newest file made below it, as scripts may pick by that."""
        for folder, time in self._times.items():
            _set_time(self._root / folder, time)

    @staticmethod
    def _split(path: str) -> list[str]:
        if not is_relative_path(path) or _means_something_else_here(path):
            raise TrainshedError(f"the path {path!r} could leave its folder")
        return path.split("/")

    def _descend(self, parts: list[str]) -> Path:
        reached = self._root
        for part in parts:
            reached /= part
            with contextlib.suppress(FileExistsError):
                reached.mkdir()
            if not _is_plain_folder(reached):
                raise TrainshedError(f"cannot write below {reached}: it is a link or a file")
        return reached

    def _place_of(self, path: str) -> Path:
        *folders, name = self._split(path)
        return self._descend(folders) / name
