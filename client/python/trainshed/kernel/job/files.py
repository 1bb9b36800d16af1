"""The agent's half of keeping an uploaded folder in step with the notebook's. The proxy decides."""

import contextlib
import json
import time
from pathlib import Path

from trainshed.files.stamps import Stamp, stamp_at, stamps_in
from trainshed.files.temporary import replacing_file
from trainshed.kernel.link import Frame, Link, Note
from trainshed.kernel.transfer import Receiver, Sender, as_stamp

# While a cell runs, the folder is looked at this often, and for at most this share of the time.
_LOOK_SECONDS = 10.0
_LOOK_SHARE = 0.01
# Meanwhile, a file that has changed more lately may be half written.
_SETTLED_NANOSECONDS = 2 * 10**9


class Files:
    def __init__(self, root: Path, record: Path) -> None:
        """`record` keeps, across attempts, the version of each file that both sides last had."""
        self._root = root
        self._record = record
        self._sender, self._receiver = Sender(root), Receiver(root)
        self._told: dict[str, Stamp] = {}
        self._next_look = 0.0
        try:
            self._common = json.loads(record.read_bytes())
        except (OSError, ValueError):
            self._common = dict(stamps_in(root))
        self._unrecorded = True

    def greet(self, link: Link) -> None:
        """For a proxy that knows nothing yet."""
        self._sender, self._receiver = Sender(self._root), Receiver(self._root)
        self._told = dict(stamps_in(self._root))
        link.send_note("files", changed=self._told, common=self._common, settled=True)

    def report(self, link: Link, *, settled: bool = True) -> None:
        """Tells what has changed. It is `settled` between cells."""
        start = time.monotonic()
        now = dict(stamps_in(self._root))
        newest = time.time_ns() - _SETTLED_NANOSECONDS
        changed: dict[str, Stamp | None] = dict.fromkeys(self._told.keys() - now.keys())
        for path, stamp in now.items() - self._told.items():
            if settled or stamp[1] < newest:
                changed[path] = stamp
        self._told = {path: stamp for path, stamp in (self._told | changed).items() if stamp}
        if changed:
            link.send_note("files", changed=changed, settled=settled)
        end = time.monotonic()
        self._next_look = end + max(_LOOK_SECONDS, (end - start) / _LOOK_SHARE)

    def advance(self, link: Link, *, cell_runs: bool) -> None:
        self._sender.pump(link)
        if cell_runs and time.monotonic() > self._next_look:
            self.report(link, settled=False)
        if self._unrecorded and not self._sender.busy:
            self._unrecorded = False
            with contextlib.suppress(OSError):
                self._record.parent.mkdir(parents=True, exist_ok=True)
                with replacing_file(self._record, 0o600) as file:
                    file.write(json.dumps(self._common).encode())

    def on_note(self, note: Note) -> None:
        for path in note.get("send", ()):
            self._sender.add(path)
        if common := note.get("common"):
            self._common |= common
            self._unrecorded = True

    def receive(self, link: Link, frame: Frame) -> None:
        if (file := self._receiver.receive(frame)) is None:
            return
        stamp, problem, other = file.stamp, file.problem, None
        if stamp:
            changed_here = stamp_at(self._root / file.path) not in (None, as_stamp(file.replaces))
            try:
                other = self._receiver.place(file, file.path, keep_other=changed_here)
                self._told[file.path] = stamp
                self.on_note({"common": {file.path: stamp}})
            except OSError as error:
                stamp, problem = None, error.strerror or str(error)
        if other:
            self.report(link)
        link.send_note("placed", path=file.path, stamp=stamp, problem=problem, other=other)
