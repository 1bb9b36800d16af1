"""Chooses when to save while a cell runs: where the training is consistent, and not too often."""

import functools
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from trainshed.runtime.reach import is_library_path
from trainshed.state import imports, loops
from trainshed.state.saver import Saver

# Of a cell's time, the share that goes to saving. The first save may run a little ahead of that.
_SHARE = 0.02
_CREDIT_SECONDS = 0.1
# Even saves that cost nothing come further apart as the cell goes on, for the disk's sake.
_LEAST_GAP = 1.0
_LONGEST_LEAST_GAP = 60.0
_GAP_SHARE = 0.05
# The outer loop's turn is the best place to go on from, so an optimizer's step waits this long.
_WAIT_FOR_TURN = 10.0
_POLL_SECONDS = 0.1
# A fork slows even a process that leaves it a CPU, by the pages that then have to be copied.
_LEAST_CHILD_WEIGHT = 0.25
_OPTIMIZERS = ("torch.optim", "accelerate")


class Moments:
    """Calls `save(moment, seconds)` in the main thread, with how long the cell has run by then.

    The moment is a phrase, such as "after an optimizer's step". The cell's code is not changed.
    """

    def __init__(self, saver: Saver, save: Callable[[str, float], None]) -> None:
        self._saver = saver
        self._save = save
        self._turns = loops.Turns(self._on_moment)
        self._running = threading.Event()
        # Held to wait for a turn, and to give that up.
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._start = self._cpu_at_start = self._last = self._spent = 0.0
        self._due_since: float | None = None
        self._step_will_do = False
        self._unpaid = False
        threading.Thread(target=self._watch, name="trainshed-moments", daemon=True).start()
        imports.when_imported("torch", self, self._follow_optimizers)
        imports.when_imported("keras", self, self._follow_epochs)

    def begin_cell(self) -> None:
        self._start = self._last = time.monotonic()
        self._cpu_at_start, self._spent, self._unpaid = time.process_time(), 0.0, False
        self._running.set()

    def end_cell(self) -> None:
        self._running.clear()
        self._rest()

    def _rest(self) -> None:
        with self._lock:
            self._last = time.monotonic()
            self._due_since, self._step_will_do = None, False
            self._turns.cancel()

    def _watch(self) -> None:
        while self._running.wait():
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if self._running.is_set() and self._is_due():
                    self._wait_for_moment()

    def _is_due(self) -> bool:
        if self._due_since is not None:
            return True
        now = time.monotonic()
        age = now - self._start
        gap = min(max(age * _GAP_SHARE, _LEAST_GAP), _LONGEST_LEAST_GAP)
        if now - self._last < gap or self._saver.processes:
            return False
        busy = (time.process_time() - self._cpu_at_start) / age / len(os.sched_getaffinity(0))
        weight = max(busy, _LEAST_CHILD_WEIGHT)
        in_child = weight * self._saver.seconds_in_child
        if self._unpaid:
            self._spent, self._unpaid = self._spent + in_child, False
        # By CPU time, so that one wait for a busy disk does not put the next save off twice over.
        expected = self._saver.seconds_here + in_child
        return self._spent + expected <= _SHARE * age + _CREDIT_SECONDS

    def _wait_for_moment(self) -> None:
        now = time.monotonic()
        self._due_since = self._due_since or now
        outer = self._outer_loop()
        if outer:
            self._turns.wait_for(*outer, f"between two turns of the loop in {_place(*outer)}")
        self._step_will_do = outer is None or now - self._due_since > _WAIT_FOR_TURN

    def _cells_frames(self, innermost: types.FrameType | None) -> list[types.FrameType]:
        """From the cell's own, inwards."""
        frames = list(_outwards(innermost))[::-1]
        start = (n for n, frame in enumerate(frames) if frame.f_globals is self._saver.namespace)
        return frames[next(start, len(frames)) :]

    def _outer_loop(self) -> tuple[types.FrameType, loops.Loop] | None:
        """Inside a library's loop, one of the user's may be in the middle of a forward pass."""
        for frame in self._cells_frames(
            sys._current_frames().get(threading.main_thread().ident or 0)
        ):
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith("IPython.") and (around := loops.loops_around(frame)):
                is_users = not is_library_path(frame.f_code.co_filename) and not module.startswith(
                    "trainshed."
                )
                return (frame, around[0]) if is_users else None
        return None

    def _is_the_cell(self) -> bool:
        return (
            threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        )

    def _follow_optimizers(self, torch: Any) -> None:
        def after_step(*_: object) -> None:
            if torch.compiler.is_compiling() or not self._step_will_do or not self._is_the_cell():
                return
            moment = "after an optimizer's step"
            # The rest of the turn belongs to the step: a scheduler, a count, another optimizer.
            # Any loop's turn will do, since the innermost may be left for good.
            around = [
                (frame, loop)
                for frame in self._cells_frames(sys._getframe(1))
                if not str(frame.f_globals.get("__name__")).startswith((*_OPTIMIZERS, "IPython."))
                for loop in loops.loops_around(frame)
            ]
            with self._lock:
                for frame, loop in around:
                    self._turns.wait_for(frame, loop, moment)
            if not around:
                self._on_moment(moment)

        register = getattr(
            sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None
        )
        if register and hasattr(getattr(torch, "compiler", None), "is_compiling"):
            register(after_step)

    def _follow_epochs(self, keras: Any) -> None:
        callbacks = keras.callbacks.CallbackList
        end_epoch = callbacks.on_epoch_end

        @functools.wraps(end_epoch)
        def end_epoch_and_save(each: object, epoch: int, *args: object, **options: object) -> None:
            end_epoch(each, epoch, *args, **options)
            if self._due_since is not None and self._is_the_cell():
                self._on_moment(f"at the end of Keras's epoch {epoch + 1}")

        callbacks.on_epoch_end = end_epoch_and_save

    def _on_moment(self, moment: str) -> None:
        if not self._is_the_cell():
            return
        # The watcher finds nothing due meanwhile.
        self._running.clear()
        self._rest()
        before = time.monotonic()
        try:
            self._save(moment, before - self._start)
        finally:  # The cell may catch an interrupt, and go on.
            self._last, self._unpaid = time.monotonic(), True
            self._spent += self._last - before
            self._running.set()


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _place(frame: types.FrameType, loop: loops.Loop) -> str:
    name = frame.f_code.co_name
    return f"line {loop.line}" if name.startswith("<") else f"{name}()"
