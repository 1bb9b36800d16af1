"""Chooses what of a folder is uploaded."""

import contextlib
import dataclasses
import functools
import os
import posixpath
import stat
import subprocess
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainshed.errors import TrainshedError
from trainshed.files.content import MAX_ENTRIES, Content, EmptyFolder, Entries, Link
from trainshed.files.folder import link_stays_inside
from trainshed.files.home import find_home
from trainshed.files.ignore import IgnoreRules
from trainshed.units import format_size

_HOW_TO_SHRINK = "name what the job does not need in .trainshedignore, and use --mount for data"
_SKIPPED_PATHS_NAMED = 10


@dataclass
class UploadPlan:
    root: Path
    entries: Entries = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    # Each with the reason.
    unsendable: list[str] = field(default_factory=list)

    def describe_skipped(self) -> list[str]:
        lines = []
        if self.ignored:
            others = len(self.ignored) - _SKIPPED_PATHS_NAMED
            named = ", ".join(self.ignored[:_SKIPPED_PATHS_NAMED])
            lines.append(named + (f" and {others} more" if others > 0 else ""))
        lines += self.unsendable[:_SKIPPED_PATHS_NAMED]
        if (others := len(self.unsendable) - _SKIPPED_PATHS_NAMED) > 0:
            lines.append(f"{others} more that cannot be sent")
        return [f"skipped {line}" for line in lines]


class _Walk:
    """Finds the paths to send, of folders only the empty ones, without reading any file."""

    def __init__(self, root: Path, excluded: Collection[str], checkpoint_dir: str) -> None:
        self.plan = UploadPlan(root)
        self._checkpoints = posixpath.normpath(checkpoint_dir) + "/"
        self._ignored_folders: set[str] = set()
        self.chosen: dict[str, os.stat_result] = {}
        self._excluded = excluded
        # The state folder holds credentials and every job's environment.
        self._home = None
        with contextlib.suppress(OSError, RuntimeError):
            self._home = find_home().stat()

    def visit(self, folder: Path, prefix: str, names: list[str], rules: IgnoreRules) -> None:
        for name in sorted(names):
            path = prefix + name
            try:
                info = (folder / name).lstat()
                is_folder = stat.S_ISDIR(info.st_mode)
                is_ignored = prefix in self._ignored_folders or rules.ignores(
                    name, is_folder=is_folder
                )
                if is_ignored and is_folder:
                    self._ignored_folders.add(path + "/")
                if self._is_left_out(path, info) or (
                    is_ignored
                    and (
                        rules.ignores(name, is_folder=is_folder, own_only=True)
                        or not self._is_wanted(path)
                    )
                ):
                    self.plan.ignored.append(path + "/" * is_folder)
                    continue
                children = os.listdir(folder / name) if is_folder else []
            except OSError as error:
                self.plan.unsendable.append(f"{path}: {error.strerror}")
                continue
            before = len(self.chosen)
            if children:
                self.visit(folder / name, path + "/", children, rules.enter(folder / name))
            if len(self.chosen) == before:
                self.chosen[path] = info
            if len(self.chosen) > MAX_ENTRIES:
                raise TrainshedError(
                    f"the upload would pass the limit of {MAX_ENTRIES} files in {prefix or './'}; "
                    + _HOW_TO_SHRINK
                )

    def _is_wanted(self, path: str) -> bool:
        """Whether it is sent whatever Git's ignore rules say, or has such a file below it."""
        folder = path + "/"
        is_checkpoint = folder.startswith(self._checkpoints) or self._checkpoints.startswith(folder)
        return is_checkpoint or path in self._tracked

    @functools.cached_property
    def _tracked(self) -> set[str]:
        """What Git tracks, and the folders above that. Outside a checkout it prints nothing."""
        command = ["git", "-C", str(self.plan.root), "ls-files", "-z", "--recurse-submodules"]
        try:
            names = subprocess.run(command, capture_output=True, check=False).stdout
        except FileNotFoundError:
            return set()
        files = [PurePosixPath(os.fsdecode(name)) for name in names.split(b"\0") if name]
        return {str(path) for file in files for path in (file, *file.parents)}

    def _is_left_out(self, path: str, info: os.stat_result) -> bool:
        is_home = self._home is not None and os.path.samestat(self._home, info)
        return is_home or path.rpartition("/")[2] == ".git" or path in self._excluded


def _check_size(chosen: dict[str, os.stat_result], max_bytes: int) -> None:
    sizes: Counter[str] = Counter()
    for path, info in chosen.items():
        if stat.S_ISREG(info.st_mode):
            sizes[path.partition("/")[0]] += info.st_size
    if sizes.total() > max_bytes:
        largest = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.most_common(3))
        raise TrainshedError(
            f"the upload would be {format_size(sizes.total())}, over the server's limit of "
            f"{format_size(max_bytes)} (largest: {largest}); {_HOW_TO_SHRINK}"
        )


def _describe(root: Path, path: str, info: os.stat_result) -> Content | Link | EmptyFolder:
    mode = info.st_mode
    if stat.S_ISDIR(mode):
        return EmptyFolder()
    if stat.S_ISREG(mode):
        return dataclasses.replace(Content.of(root / path), modify_time_ns=info.st_mtime_ns)
    if not stat.S_ISLNK(mode):
        raise OSError("it is not a file, a folder or a link")
    given = os.readlink(root / path)
    target = os.path.relpath(given, (root / path).parent) if os.path.isabs(given) else given
    target = target.replace(os.sep, "/")
    if not link_stays_inside(path, target):
        raise OSError(f"it is a link to {given}, which could leave the folder")
    return Link(target)


def files_to_upload(root: Path, excluded: Collection[str]) -> dict[str, os.stat_result]:
    """The plain files that an upload would hold. None is read."""
    walk = _Walk(root, excluded, "")
    walk.visit(root, "", os.listdir(root), IgnoreRules.of(root))
    return {path: info for path, info in walk.chosen.items() if stat.S_ISREG(info.st_mode)}


def plan_upload(
    root: Path, excluded: Collection[str], max_bytes: int, checkpoint_dir: str = ""
) -> UploadPlan:
    """Refuses a folder that is too large before it reads any of it."""
    walk = _Walk(root, excluded, checkpoint_dir)
    walk.visit(root, "", os.listdir(root), IgnoreRules.of(root))
    _check_size(walk.chosen, max_bytes)
    for path, info in walk.chosen.items():
        try:
            walk.plan.entries[path] = _describe(root, path, info)
        except OSError as error:
            walk.plan.unsendable.append(f"{path}: {error.strerror or error}")
    return walk.plan
