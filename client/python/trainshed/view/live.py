"""Keeps a notebook's picture of a job up to date."""

from __future__ import annotations

import contextvars
import importlib
import threading
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any, Protocol

from trainshed.errors import TrainshedError
from trainshed.metrics import parse_metrics
from trainshed.records import JobStatus, Stream, Update
from trainshed.rpc.follower import Follower
from trainshed.view.card import render_html, render_text
from trainshed.view.progress import Progress

# A front end redraws the whole output for each update.
_REDRAW_INTERVAL = 0.5


class Followable(Protocol):
    """What a view needs of a `Job`."""

    def status(self) -> JobStatus: ...

    def follow(self, streams: Iterable[Stream] = ..., *, snapshot: bool = ...) -> Follower: ...


class LiveView:
    """Shows a job's state, progress, loss and memory, and redraws them until the job ends.

    The work is done in the background, so the notebook stays free for other cells.
    """

    def __init__(self, job: Followable) -> None:
        self._job = job
        self._status = job.status()
        self._progress = Progress()
        self._problem = ""
        self._lock = threading.Lock()
        self._updates = job.follow(["metrics"])
        self._finished = threading.Event()
        self._painter: threading.Thread | None = None

    def _ipython_display_(self) -> None:
        (LiveView(self._job) if self._painter else self).show()

    def show(self) -> LiveView:
        """Displays the view in the current cell. Where nothing can be redrawn, it shows it once."""
        ipython = importlib.import_module("IPython")
        display = importlib.import_module("IPython.display").display
        is_live = hasattr(ipython.get_ipython(), "kernel") and not self._status.ended
        if not is_live:
            for update in self._job.follow(["metrics"], snapshot=True):
                self._take(update)
            self._finished.set()
            display(self.bundle(), raw=True)
            return self
        shown = self.bundle()
        handle = display(shown, raw=True, display_id=True)
        # The context tells the kernel which cell the updates belong to.
        self._painter = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._paint, handle, shown),
            name="trainshed-view",
            daemon=True,
        )
        threading.Thread(target=self._follow, name="trainshed-view-feed", daemon=True).start()
        self._painter.start()
        return self

    def bundle(self) -> dict[str, str]:
        """The view as it is now, by MIME type."""
        with self._lock:
            now = datetime.now(timezone.utc)
            return {
                "text/html": render_html(self._status, self._progress, now, self._problem),
                "text/plain": render_text(self._status, self._progress, self._problem),
            }

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the job has ended and its last picture has been sent, or after `timeout`."""
        if self._painter:
            self._painter.join(timeout)

    def close(self) -> None:
        """Stops redrawing, and leaves the job alone."""
        self._updates.close()
        self.wait()

    def _take(self, update: Update) -> None:
        lines = b"".join(chunk.data for chunk in update.chunks).splitlines()
        with self._lock:
            self._status = update.status
            for line in lines:
                self._progress.add(parse_metrics(line))

    def _follow(self) -> None:
        try:
            for update in self._updates:
                self._take(update)
        except TrainshedError as error:
            self._problem = f"This view has stopped: {error}"
        finally:
            self._finished.set()

    def _paint(self, handle: Any, shown: dict[str, str]) -> None:
        finished = False
        while not finished:
            finished = self._finished.wait(_REDRAW_INTERVAL)
            if (bundle := self.bundle()) != shown:
                handle.update(shown := bundle, raw=True)
