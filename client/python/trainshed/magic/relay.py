"""In the notebook: shows a cell's job as it runs."""

import contextlib
import contextvars
import functools
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trainshed.client import say
from trainshed.errors import TrainshedError
from trainshed.job import Job
from trainshed.magic.events import Event, Reader
from trainshed.records import JobStatus, LogChunk, Stream, Update
from trainshed.view import LiveView

# A cell that is done sooner, and reports no metrics, gets no live view.
_QUICK_SECONDS = 3.0
_LAST_PICTURE_SECONDS = 5.0


class Relay:
    def __init__(self, shell: Any, job: Job[None], token: str) -> None:
        # What the latest attempt raised, if it did.
        self.traceback = ""
        self._job = job
        self._token = token
        self._can_redraw = hasattr(shell, "kernel")
        self._display = importlib.import_module("IPython.display")
        self._readers: dict[str, Reader] = {}
        self._in_traceback = False
        self._attempts_ended = 0
        self._said_waiting = False
        self._cell_has_begun = False
        self._interrupts = 0
        self._view: LiveView | None = None
        self._view_lock = threading.Lock()

    @property
    def interrupted(self) -> bool:
        return self._interrupts > 0

    def follow(self) -> JobStatus:
        """Returns once the job has ended. An interrupt goes to the cell; a second one kills it."""
        # The context tells the kernel which cell the view belongs to.
        timer = threading.Timer(_QUICK_SECONDS, contextvars.copy_context().run, [self._show_view])
        try:
            timer.start()
            streams: list[Stream] = ["stdout", "stderr", "notice", "metrics"]
            with self._passing_on_interrupts(), self._job.follow(streams) as updates:
                for update in updates:
                    self._show(update)
            return update.status
        finally:
            timer.cancel()
            with self._view_lock:
                self._can_redraw = False
            if self._view:
                self._view.wait(_LAST_PICTURE_SECONDS)
                self._view.close()

    @contextlib.contextmanager
    def _passing_on_interrupts(self) -> Iterator[None]:
        """Raised here, one would cut the job's output short."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    def _on_interrupt(self, *_: object) -> None:
        self._interrupts += 1
        if self._interrupts > 2:
            raise KeyboardInterrupt(f"job {self._job.id} has not been heard to end")
        if self._interrupts == 2:
            _ask_server(functools.partial(self._job.cancel, force=True))
        else:
            _ask_server(self._job.interrupt if self._cell_has_begun else self._job.cancel)

    def _show_view(self) -> None:
        with self._view_lock:
            if self._can_redraw and self._view is None:
                try:
                    self._view = LiveView(self._job).show()
                except TrainshedError:  # The server is away, which the connection says itself.
                    return

    def _show(self, update: Update) -> None:
        status, position = update.status, update.next
        # At the very start of an attempt's log, the chunks can only be the end of an earlier one.
        self._note_retries(status, position.attempt - (position.offset == 0))
        for chunk in update.chunks:
            self._show_chunk(chunk)
        if status.wait_reason and not self._can_redraw and not self._said_waiting:
            self._said_waiting = True
            say(f"job {status.id}: {status.wait_reason}")

    def _note_retries(self, status: JobStatus, current: int) -> None:
        for attempt in status.attempts[self._attempts_ended : max(0, current - 1)]:
            self._attempts_ended += 1
            self._readers.clear()
            self._cell_has_begun = False
            if self.interrupted:
                _ask_server(self._job.cancel)
            self.traceback, self._in_traceback = "", False
            say(f"{attempt.cause}: {attempt.summary}\n{attempt.recovery}")

    def _show_chunk(self, chunk: LogChunk) -> None:
        if chunk.stream == "metrics":
            self._show_view()
        elif chunk.stream == "notice":
            say(chunk.data.decode(errors="replace"))
        else:
            reader = self._readers.setdefault(chunk.stream, Reader(self._token))
            for item in reader.feed(chunk.data):
                if not isinstance(item, str):
                    self._show_event(item)
                elif self._in_traceback and chunk.stream == "stderr":
                    self.traceback += item
                else:
                    getattr(sys, chunk.stream).write(item)

    def _show_event(self, event: Event) -> None:
        match event.pop("kind"):
            case "display":
                self._display.publish_display_data(**event)
            case "clear":
                self._display.clear_output(**event)
            case "began":
                self._cell_has_begun = True
            case "interrupted":
                self._interrupts = max(self._interrupts, 1)
                _ask_server(self._job.cancel)
            case kind:
                self._in_traceback = kind == "traceback"


def _ask_server(call: Callable[[], object]) -> None:
    """In a thread, as the server may be away."""

    def ask() -> None:
        with contextlib.suppress(TrainshedError):
            call()

    threading.Thread(target=ask, daemon=True).start()
