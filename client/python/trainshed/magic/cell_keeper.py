"""In a job, keeps what the cell has done so far, in case it never reaches its end."""

import contextlib
import functools
import os
import shutil
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from trainshed.magic.changes import Changes
from trainshed.magic.pulse import pulse
from trainshed.state import library_state, progress
from trainshed.state.moments import Moments
from trainshed.state.reduction import Namespace
from trainshed.state.saver import Saver


class CellKeeper:
    def __init__(self, namespace: Namespace, source: str) -> None:
        # The checkpoint folder may be the user's own, which other jobs share.
        checkpoints = Path(os.environ["TRAINSHED_CHECKPOINT_DIR"])
        self._of_job = checkpoints / progress.FOLDER / os.environ["TRAINSHED_JOB_ID"]
        # A retry starts over, and must not replace what an attempt that got further has left.
        self._folder = self._of_job / os.environ["TRAINSHED_ATTEMPT"]
        self._namespace = namespace
        self._source = source
        self._saver = Saver(namespace, self._folder, lambda *_: None)
        self.environs = self._saver.environs

    @contextlib.contextmanager
    def keeping(self, changes: Changes) -> Iterator[None]:
        """Run the cell inside this. From its end on, an interrupt comes too late."""
        moments = Moments(self._saver, functools.partial(self._save, changes))
        start = time.monotonic()
        moments.begin_cell()
        try:
            try:
                yield
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                moments.end_cell()
                self._saver.end_cell()
                library_state.note_source(self._source, self._namespace)
        except BaseException as error:
            with pulse():
                what = f"when it raised {type(error).__name__}"
                for _ in range(3):
                    self._save(changes, what, time.monotonic() - start)
                    self._saver.wait()
                    if not self._saver.should_retry:
                        break
            raise

    def discard(self) -> None:
        shutil.rmtree(self._of_job, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._of_job.parent.rmdir()

    def _save(self, changes: Changes, moment: str, seconds: float) -> None:
        library_state.note_source(self._source, self._namespace)
        progress.save(self._saver, self._folder, moment, seconds, changes.among)
