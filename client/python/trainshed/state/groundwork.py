"""Before a fork, reads whatever the child could not: a GPU, TensorFlow, shared memory.

It must take far less time than pickling, so it only samples large containers. A child that meets
something which was overlooked says so, and that variable is then gone through in full.
"""

import gc
import itertools
import os
import sys
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from trainshed.state import mapping, memory
from trainshed.state.errors import CopyError
from trainshed.state.pickler import NOT_FOR_A_CHILD, Pickler
from trainshed.state.reduction import Namespace
from trainshed.state.trip import Trip

_CONTAINERS = frozenset(
    {list, tuple, dict, set, frozenset, Counter, OrderedDict, defaultdict, deque}
)
_TEXTS = frozenset({str, bytes, bytearray})
_LARGE = 256
_SAMPLE = 32
# A variable is left after so many objects in a row of no interest, or so much CPU time on them.
_PATIENCE = 20_000
_PATIENCE_SECONDS = 0.05


class _NothingHere(BaseException):
    """Not an `Exception`, so that it is not taken for a fault of the value in hand."""


class _Searcher(Pickler):
    only_looks = True

    def __init__(self, namespace: Namespace, trip: Trip) -> None:
        super().__init__(namespace, trip)
        self._samples = True
        self._dull = 0
        self._deadline = 0.0
        self._finds = 0
        self._large: dict[int, Any] = {}
        self._unsampled: list[Any] = []

    def search(self, name: str, value: object, *, in_full: bool) -> None:
        self._samples = not in_full
        self._renew_patience()
        try:
            self.add(name, value)
            while self._unsampled:
                large = self._unsampled.pop()
                items = large.items() if isinstance(large, dict) else large
                self._sample(iter(items))
                if not isinstance(large, set | frozenset):
                    self._sample(reversed(items), once=True)
        except CopyError:
            raise
        except (_NothingHere, Exception):  # The child finds the same fault, and reports it.
            self._unsampled.clear()

    def needs_parent(self) -> None:
        super().needs_parent()
        self._finds += 1
        self._renew_patience()

    def _renew_patience(self) -> None:
        self._dull, self._deadline = 0, time.thread_time() + _PATIENCE_SECONDS

    def reducer_override(self, value: Any) -> Any:
        if self._samples and time.thread_time() > self._deadline:
            raise _NothingHere
        finds = self._finds
        reduction = super().reducer_override(value)
        # What a find or a framework's object leads to is worth looking at, however long that took.
        of_framework = str(type(value).__module__).startswith(("keras.", "torch.", "transformers."))
        if of_framework or self._finds > finds:
            self._renew_patience()
        return reduction

    def span(self, address: int, size: int, alignment: int, owner: object) -> object:
        span = memory.Span(address, size, alignment, owner)
        if self.trip.is_shared(span):
            self.needs_parent()
        return span

    def persistent_id(self, value: Any) -> int | None:
        cls = type(value)
        if cls in _TEXTS:
            return 0 if len(value) > _LARGE else None
        if not self._samples:
            return None
        self._dull += 1
        if self._dull > _PATIENCE:
            raise _NothingHere
        if cls not in _CONTAINERS or len(value) <= _LARGE or value is self.batch_in_hand:
            return None
        if id(value) not in self._large:
            self._large[id(value)] = value
            self._unsampled.append(value)
        return 0

    def _sample(self, items: Iterator[object], *, once: bool = False) -> None:
        """Goes on for as long as it finds something."""
        while some := list(itertools.islice(items, _SAMPLE)):
            before = self._finds
            self.add("", some)
            if once or self._finds == before:
                return


def prepare_for_fork(
    variables: Mapping[str, object], namespace: Namespace, trip: Trip, in_full: Collection[str]
) -> None:
    """Leaves what it has read in `trip`."""
    # What the job shares with its worker and its agent is in the folder of its channel.
    trip.shared = mapping.shared_ranges(os.path.dirname(os.environ.get("TRAINSHED_CHANNEL", "")))
    if not trip.shared and not any(map(sys.modules.get, ("torch", *NOT_FOR_A_CHILD))):
        return
    searcher = _Searcher(namespace, trip)
    # With a framework loaded, one garbage collection would use up a variable's patience.
    collects = gc.isenabled()
    gc.disable()
    try:
        # First, as no object is looked into twice.
        for name in sorted(variables, key=lambda name: name not in in_full):
            searcher.search(name, variables[name], in_full=name in in_full)
    finally:
        if collects:
            gc.enable()
    _freeze(trip, filter(trip.is_shared, searcher.spans))


def _freeze(trip: Trip, shared: Iterable[memory.Span]) -> None:
    spans = list(shared)
    for run in memory.overlapping(spans, or_touching=True):
        # From a round address, so that the copy is aligned as the original is.
        start = spans[run[0]].address & -64
        end = max(spans[index].address + spans[index].size for index in run)
        copy = trip.copies.add(end - start, [memory.view_of(start, end - start, spans)])
        trip.frozen.append((range(start, end), copy))
