"""Does another process's imports ahead of need, for a spare interpreter.

The spare is started afresh and not forked, so it has seeds of its own. It imports libraries only:
the user's modules are edited all the time, and may act when they are imported.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainshed.runtime.reach import is_library_path
from trainshed.state import budget, functions

# A spare is worth its memory only where one of these would have to be imported.
FRAMEWORKS = frozenset({"torch", "tensorflow", "keras", "jax", "transformers"})
_FILE_CLOCK_LAG_NANOSECONDS = 20_000_000
# The job's own copy of this package, which has only just been unpacked.
_OUR_PACKAGES = (
    str(Path(__file__).parents[2] / "trainshed"),
    str(Path(__file__).parents[2] / "cloudpickle"),
)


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


def _is_older(file: str, time_ns: int) -> bool:
    try:
        return os.stat(file).st_ctime_ns < time_ns
    except OSError:
        return False


class Spare:
    """This process, for as long as it waits. Meanwhile the worker may end it to make room."""

    def __init__(self) -> None:
        self._name = Path("/proc/self/comm").read_text().strip()
        self._start = time.time_ns() - _FILE_CLOCK_LAG_NANOSECONDS
        budget.name_process("trainshed-spare")

    def import_ahead(self, names: Iterable[str]) -> None:
        with _silenced():
            for name in names:
                if name not in sys.modules:
                    functions.import_all([name])

    def take_up_work(self) -> bool:
        """False if one of its modules has been edited or upgraded, so that it is of no use."""
        budget.name_process(self._name)
        return all(
            _is_older(file, self._start)
            for _, file in _files()
            if not file.startswith(_OUR_PACKAGES)
        )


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
