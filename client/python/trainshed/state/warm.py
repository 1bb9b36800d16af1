"""Does another process's imports ahead of need, for a spare interpreter.

The spare is started afresh and not forked, so it has seeds of its own. It imports libraries only:
the user's modules are edited all the time, and may act when they are imported.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainshed.runtime.reach import is_library_path
from trainshed.state import budget, functions

# A spare is worth its memory only where one of these would have to be imported.
FRAMEWORKS = frozenset({"torch", "tensorflow", "keras", "jax", "transformers"})


def libraries() -> list[str]:
    """The installed modules that have been imported. None, if no framework is among them."""
    if FRAMEWORKS.isdisjoint(sys.modules):
        return []
    return [name for name, file in _files() if is_library_path(file) and "__main__" not in name]


def _files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        # Not getattr, which would make a lazy module import things.
        spec: Any = getattr(module, "__dict__", {}).get("__spec__")
        if getattr(spec, "name", None) == name and spec.has_location:
            yield name, spec.origin


def _modify_time(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None


class Spare:
    """This process, for as long as it waits. Meanwhile the worker may end it to make room."""

    def __init__(self) -> None:
        self._name = Path("/proc/self/comm").read_text().strip()
        self._modify_times: dict[str, int | None] = {}
        budget.name_process("trainshed-spare")

    def import_ahead(self, names: Iterable[str]) -> None:
        with _silenced():
            for name in names:
                if name not in sys.modules:
                    functions.import_all([name])
        for _, file in _files():
            if file not in self._modify_times:
                self._modify_times[file] = _modify_time(file)

    def take_up_work(self) -> bool:
        """False if one of its modules has been edited or upgraded, so that it is of no use."""
        budget.name_process(self._name)
        return all(_modify_time(file) == time for file, time in self._modify_times.items())


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The notebook has seen what these imports say."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as nothing:
        for descriptor in kept:
            os.dup2(nothing.fileno(), descriptor)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)
