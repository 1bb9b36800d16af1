"""Finds the loops that a running frame is in, and waits for one's next turn at no cost to it."""

import contextlib
import ctypes
import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

_NO_WAY_ON = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_SPARE_TOOLS = (4, 3)


class Loop(NamedTuple):
    """Each turn starts with a jump back to `head`, from no further than `end`."""

    head: int
    end: int
    line: int


@functools.lru_cache(maxsize=1024)
def _loops_of(code: types.CodeType) -> list[Loop]:
    steps = list(dis.get_instructions(code))
    index = {step.offset: number for number, step in enumerate(steps)}
    # An exception's handler lies at the end and jumps back too, but it is not reached in this way.
    reached, waiting = set(), [0]
    ends: dict[int, int] = {}
    while waiting:
        if (number := waiting.pop()) in reached or number == len(steps):
            continue
        reached.add(number)
        step = steps[number]
        if not step.opname.startswith(_NO_WAY_ON):
            waiting.append(number + 1)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            waiting.append(index[step.argval])
            # The other kind waits for an `await`.
            if step.argval <= step.offset and not step.opname.endswith("NO_INTERRUPT"):
                ends[step.argval] = max(step.offset, ends.get(step.argval, 0))
    lines = {at: line for start, stop, line in code.co_lines() for at in ends if start <= at < stop}
    loops = [Loop(head, end, lines.get(head) or code.co_firstlineno) for head, end in ends.items()]
    return sorted(loops, key=lambda loop: loop.head - loop.end)


def loops_around(frame: types.FrameType) -> list[Loop]:
    """The outermost first."""
    return [loop for loop in _loops_of(frame.f_code) if loop.head <= frame.f_lasti <= loop.end]


class Turns:
    """Calls `on_turn(note)` in the main thread, between two turns of a loop that it waits for."""

    def __init__(self, on_turn: Callable[[str], None]) -> None:
        self._on_turn = on_turn
        # By the frame's ID and the loop's head. The frame itself would keep its variables alive.
        self._awaited: dict[tuple[int, int], str] = {}
        self._codes: list[types.CodeType] = []
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._tool: int | None = None
        self._trace_soon = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._start_tracing)

    def wait_for(self, frame: types.FrameType, loop: Loop, note: str) -> None:
        """`frame` is the main thread's, but any thread may call this."""
        if (id(frame), loop.head) in self._awaited:
            return
        self._awaited[id(frame), loop.head] = note
        if self._monitoring is None:
            ctypes.pythonapi.Py_AddPendingCall(self._trace_soon, None)
        elif self._take_tool():
            self._codes.append(frame.f_code)
            # Off and on again, for the jumps that were found to be of no interest before.
            for events in (0, self._monitoring.events.JUMP):
                self._monitoring.set_local_events(self._tool, frame.f_code, events)

    def cancel(self) -> None:
        """For the main thread."""
        self._awaited = {}
        while self._codes:
            self._monitoring.set_local_events(self._tool, self._codes.pop(), 0)
        if sys.gettrace() is _ignore_call:
            sys.settrace(None)

    def _take_tool(self) -> bool:
        for tool in _SPARE_TOOLS if self._tool is None else ():
            with contextlib.suppress(ValueError):
                self._monitoring.use_tool_id(tool, "trainshed")
                self._monitoring.register_callback(
                    tool, self._monitoring.events.JUMP, self._on_jump
                )
                self._tool = tool
                break
        return self._tool is not None

    def _on_jump(self, code: types.CodeType, source: int, target: int) -> object:
        if source < target or all(target != head for _, head in list(self._awaited)):
            return self._monitoring.DISABLE
        self._reach(sys._getframe(1), target)
        return None

    def _reach(self, frame: types.FrameType, offset: int) -> None:
        if note := self._awaited.get((id(frame), offset)):
            self.cancel()
            self._on_turn(note)

    def _start_tracing(self, _: object) -> int:
        """Before Python 3.12 only tracing will do, which slows the code until the turn comes."""
        if sys.gettrace() in (None, _ignore_call) and self._awaited:
            awaited = {key for key, _ in list(self._awaited)}
            frame: types.FrameType | None = sys._getframe()
            while frame:
                if id(frame) in awaited:
                    frame.f_trace = self._on_line
                frame = frame.f_back
            sys.settrace(_ignore_call)
        return 0

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._reach(frame, frame.f_lasti)
        return self._on_line


def _ignore_call(*_: object) -> None:
    """Tracing is on for as long as some function is set, even one that follows no call."""
