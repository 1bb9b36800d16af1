"""Keeps the notebook's folder and the kernel's copy of it in step.

Each file has three versions: the one here, the one there, and the last that both sides had. The
side that differs from that one has changed it. A side that lacks the file has changed nothing, so
deletions never travel.
"""

import fnmatch
from collections.abc import Callable, Collection
from pathlib import Path

from trainshed.errors import TrainshedError
from trainshed.files.folder import is_relative_path
from trainshed.files.stamps import Stamp, is_work, stamp_at, stamp_of
from trainshed.files.upload_plan import files_to_upload
from trainshed.kernel.link import Frame, Link, Note
from trainshed.kernel.transfer import Receiver, Sender, as_stamp
from trainshed.units import MIB, format_size, list_of

# Past these, files come back only on request: each, and all that change together.
_LARGE_BYTES = 64 * MIB
_MOST_BYTES = 256 * MIB
_MOST_FILES = 2000


class Files:
    """For one link. `tell` is given a line for the user. `left_out` are paths that never go."""

    def __init__(
        self,
        link: Link,
        root: Path,
        left_out: Collection[str],
        max_bytes: int,
        brought: set[str],
        tell: Callable[[str], None],
    ) -> None:
        self._link = link
        self._root = root
        self._left_out = left_out
        self._max_bytes = max_bytes
        self._tell = tell
        self._sender, self._receiver = Sender(root), Receiver(root)
        self._there: dict[str, Stamp] = {}
        self._common: dict[str, Stamp] = {}
        # The files that are on their way, and those that are coming under another name.
        self._going: set[str] = set()
        self._coming: set[str] = set()
        self._renamed: set[str] = set()
        # Changed there, and not yet dealt with.
        self._changed: set[str] = set()
        self._told: set[object] = set()
        # What this proxy has written itself. The kernel's word must not make a private file go.
        self._brought = brought

    @property
    def sending(self) -> bool:
        return self._sender.busy

    @property
    def busy(self) -> bool:
        return bool(self._going or self._coming)

    def advance(self) -> None:
        self._sender.pump(self._link)

    def send_edits(self) -> None:
        """Call it before a cell, which may follow once this is no longer `sending`."""
        here = self._scan()
        # What the kernel wrote goes back when edited, though Git may be told to ignore it.
        for path in self._brought - here.keys():
            if stamp := stamp_at(self._root / path):
                here[path] = stamp
        edited = {p: s for p, s in here.items() if s != self._common.get(p) and s[0] >= 0}
        self._agree(
            {
                path: edited.pop(path)
                for path in list(edited)
                if edited[path] == self._there.get(path)
            }
        )
        room = self._max_bytes
        for path in sorted(edited.keys() - self._going, key=edited.__getitem__):
            if (room := room - edited[path][0]) >= 0:
                self._send(path)
            else:
                limit = format_size(self._max_bytes)
                self._tell_once(
                    path,
                    f"{path} has not been sent to the kernel: the server takes {limit} at once",
                )
        self.advance()

    def on_report(self, note: Note) -> None:
        """`note` says which files have changed there."""
        for path, stamp in note.get("common", {}).items():
            if (version := as_stamp(stamp)) and _may_travel(path):
                self._common[path] = version
        for path, stamp in note["changed"].items():
            self._there.pop(path, None)
            if (version := as_stamp(stamp)) and _may_travel(path):
                self._there[path] = version
                self._changed.add(path)
        wanted = self._sort_out(settled=note["settled"])
        sizes = {path: self._there[path][0] for path in wanted}
        large = {path for path, size in sizes.items() if size > _LARGE_BYTES}
        # An unpacked data set should not keep a small result from coming.
        by_folder: dict[str, list[str]] = {}
        for path in sorted(sizes.keys() - large):
            by_folder.setdefault(path.partition("/")[0], []).append(path)
        taken: list[str] = []
        room, held = _MOST_BYTES, sorted(large)
        for top, paths in sorted(by_folder.items(), key=lambda item: len(item[1])):
            size = sum(map(sizes.__getitem__, paths))
            if size <= room and len(taken) + len(paths) <= _MOST_FILES:
                taken += paths
                room -= size
            else:
                held.append(top if paths == [top] else f"{top}/")
        self._ask_for(taken)
        if held := [name for name in held if name not in self._told]:
            self._told.update(held)
            self._tell(
                f"Too large to bring unasked: {list_of(held)}. "
                "`%trainshed fetch [GLOB...]` brings files from the kernel's folder."
            )

    def fetch(self, patterns: list[str]) -> None:
        """Brings the files that have changed there, whatever their size."""

        def matches(path: str, pattern: str) -> bool:
            pattern = pattern.removeprefix("./").rstrip("/")
            return path == pattern or any(
                fnmatch.fnmatchcase(path, pattern + end) for end in ("", "/*")
            )

        # One that was deleted here comes again if it is asked for.
        named = {p for p in self._there if any(matches(p, each) for each in patterns)}
        missing = {path for path in named if stamp_at(self._root / path) is None}
        changed = self._sort_out(settled=True)
        wanted = sorted(missing | (changed & named if patterns else changed))
        for pattern in patterns:
            if not any(matches(path, pattern) for path in named):
                self._tell(f"The kernel's folder has no file like {pattern}.")
        size = format_size(sum(self._there[path][0] for path in wanted))
        self._tell(
            f"Bringing {list_of(wanted)} ({size})." if wanted else "There is nothing new to bring."
        )
        self._ask_for(wanted)

    def on_placed(self, note: Note) -> None:
        """`note` says what became of a file that was sent."""
        path = note["path"]
        self._going.discard(path)
        if stamp := as_stamp(note["stamp"]):
            self._there[path] = self._common[path] = stamp
        if note["problem"]:
            self._tell(f"{path} could not be sent to the kernel: {note['problem']}")
        if note["other"]:
            self._tell_of_both(path, note["other"])

    def receive(self, frame: Frame) -> None:
        file = self._receiver.receive(frame)
        if file is None or file.path not in self._coming:
            return
        path, problem = file.path, file.problem
        self._coming.remove(path)
        try:
            if file.stamp and path in self._renamed:
                other = self._receiver.free_name(path)
                self._receiver.place(file, other)
                self._changed.discard(path)
                self._tell_of_both(path, other)
            elif file.stamp and stamp_at(self._root / path) in (None, self._common.get(path)):
                self._receiver.place(file, path)
                self._agree({path: file.stamp})
                self._brought.add(path)
        except OSError as error:
            problem = error.strerror or str(error)
        self._renamed.discard(path)
        if problem:
            self._tell_once(
                (path, problem), f"{path} could not be brought from the kernel: {problem}"
            )

    def _sort_out(self, *, settled: bool) -> set[str]:
        """Returns the files to bring, having sent those that have changed on both sides."""
        self._changed = {
            p for p in self._changed if self._there.get(p) not in (None, self._common.get(p))
        }
        wanted, same, both = set(), {}, set()
        for path in self._changed - self._going - self._coming:
            here = stamp_at(self._root / path)
            if here == self._there[path]:
                same[path] = self._there[path]
            elif here in (None, self._common.get(path)):
                wanted.add(path)
            elif settled:
                both.add(path)
        self._agree(same)
        sendable = self._scan().keys() | self._brought if both else set()
        for path in both:
            if path in sendable:
                self._send(path)
            else:
                self._renamed.add(path)  # The file here is ignored, and may be private.
                wanted.add(path)
        return wanted

    def _scan(self) -> dict[str, Stamp]:
        try:
            found = files_to_upload(self._root, self._left_out)
        except (OSError, TrainshedError) as error:
            self._tell_once("scan", f"Edited files do not reach the kernel: {error}")
            return {}
        return {path: stamp_of(info) for path, info in found.items() if is_work(path)}

    def _send(self, path: str) -> None:
        self._going.add(path)
        self._sender.add(path, self._common.get(path))

    def _ask_for(self, paths: list[str]) -> None:
        if paths:
            self._coming.update(paths)
            self._link.send_note("files", send=paths)

    def _agree(self, versions: dict[str, Stamp]) -> None:
        if versions:
            self._common |= versions
            self._there |= versions
            self._link.send_note("files", common=versions)

    def _tell_of_both(self, path: str, other: str) -> None:
        self._tell(f"{path} was changed both here and by the kernel, whose version is now {other}.")

    def _tell_once(self, key: object, line: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self._tell(line)


def _may_travel(path: str) -> bool:
    """The kernel must not get to write outside the folder, or where Git looks for programs."""
    return is_relative_path(path) and is_work(path)
