"""Finds which variables share objects or memory, and so must travel together."""

import functools
import itertools
import operator
import re
import sys
import types
from collections.abc import Iterable, Mapping

from trainshed.state import memory
from trainshed.state.errors import CopyError, describe
from trainshed.state.parcel import Parcel
from trainshed.state.pickler import Pickler
from trainshed.state.reduction import Namespace
from trainshed.state.trip import Trip

_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|__\w+__")
_PROVIDED = {"exit", "quit", "get_ipython", "open"}
_MOST_KINDS_NAMED = 3
_LARGE_BYTES = 1 << 20
# In the place of an ID, which it can never be.
_SHARED_BY_THE_LARGE = 0


def variables_of(namespace: Namespace) -> Namespace:
    """The user's variables, without what Python and IPython put there."""

    def is_provided(name: object, value: object) -> bool:
        if not isinstance(name, str):
            return True
        if name in ("In", "Out"):
            return value is namespace.get("_ih" if name == "In" else "_oh")
        if name in _PROVIDED:
            scope = getattr(getattr(value, "__func__", value), "__globals__", {})
            return str(scope.get("__name__", type(value).__module__)).startswith("IPython.")
        return name.startswith("_") and bool(_HISTORY.fullmatch(name))

    return {name: value for name, value in list(namespace.items()) if not is_provided(name, value)}


class Scan:
    """One variable, pickled by itself."""

    def __init__(self, name: str, value: object, namespace: Namespace | None, trip: Trip) -> None:
        self.value = value
        self.pickler = Pickler(namespace, trip)
        # Why it cannot travel whole. Unless it is `broken`, it can with `Absent`s in it.
        self.fault: str | None = None
        self.broken = True
        self.error: type[Exception] | None = None
        try:
            self.pickler.add(name, value)
        except CopyError:
            raise
        except Exception as error:
            self.error = type(error)
            self.pickler.forget_objects()
            self.fault = explain(error)
            return
        self.broken = False
        kinds = dict.fromkeys(what for _, what in self.pickler.left_behind.values())
        if kinds:
            named = [*list(kinds)[:_MOST_KINDS_NAMED], *["more"] * (len(kinds) > _MOST_KINDS_NAMED)]
            verb = "is" if self.stays_behind else "holds"
            self.fault = f"it {verb} {', and '.join(named)}"

    @property
    def stays_behind(self) -> bool:
        """Whether nothing of it can travel."""
        return self.broken or any(
            each is self.value for each, _ in self.pickler.left_behind.values()
        )

    @functools.cached_property
    def objects(self) -> dict[int, object]:
        return self.pickler.mutable_objects()


def explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "too little memory is left to pickle it"
    return f"it cannot be pickled ({describe(error)})"


class Inventory:
    """What each variable holds, as of now. It keeps all of that alive, so drop it soon.

    Listing a variable's objects takes more memory than they do. With `frugal` that is not done for
    large variables, which are all taken to share something instead.
    """

    def __init__(
        self,
        variables: Mapping[str, object],
        namespace: Namespace,
        trip: Trip | None = None,
        *,
        frugal: bool = False,
    ) -> None:
        self._namespace = namespace
        self._trip = trip or Trip()
        # What the parcels made so far hold an `Absent` for, by its key.
        self.left_behind: dict[str, object] = {}
        # Definitions arrive first, as the code that runs when an instance arrives may name them.
        ordered = sorted(variables.items(), key=lambda item: _rank(item[1]))
        self.scans = {name: Scan(name, value, namespace, self._trip) for name, value in ordered}
        if frugal:
            self._compare_large_scans()
        for scan in self.scans.values():
            if id(namespace) in scan.objects:
                scan.broken, scan.fault = True, "it holds the notebook's globals()"

    def _compare_large_scans(self) -> None:
        large = [scan for scan in self.scans.values() if scan.pickler.stream.size > _LARGE_BYTES]
        others = [scan for scan in self.scans.values() if scan not in large] if large else []
        known = [self._namespace, *(each for scan in others for each in scan.objects.values())]
        for scan in large:
            # The pickler holds each object that it has met, so those lose a reference here.
            before = list(map(sys.getrefcount, known))
            scan.pickler.forget_objects()
            after = list(map(sys.getrefcount, known))
            met = itertools.compress(known, map(operator.ne, before, after))
            scan.objects = {id(each): each for each in met} | {_SHARED_BY_THE_LARGE: None}

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Splits `names` so that no two groups share anything that can change."""
        chosen = set(names)
        leader = {name: name for name in self.scans if name in chosen}

        def find(name: str) -> str:
            while leader[name] != name:
                leader[name] = leader[leader[name]]
                name = leader[name]
            return name

        def join(members: Iterable[str]) -> None:
            first, *others = {find(name) for name in members}
            for other in others:
                leader[other] = first

        holder: dict[int, str] = {}
        spans: list[memory.Span] = []
        span_holders: list[str] = []
        for name in leader:
            self._trip.tick()
            scan = self.scans[name]
            join({name} | {holder[key] for key in holder.keys() & scan.objects.keys()})
            holder.update(dict.fromkeys(scan.objects, name))
            spans += scan.pickler.spans
            span_holders += [name] * len(scan.pickler.spans)
        for run in memory.overlapping(spans):
            join(span_holders[index] for index in run)

        groups: dict[str, list[str]] = {}
        for name in leader:
            groups.setdefault(find(name), []).append(name)
        return list(groups.values())

    def parcel(self, group: list[str]) -> Parcel:
        pickler = self.scans[group[0]].pickler
        if len(group) > 1:
            pickler = Pickler(self._namespace, self._trip)
            for name in group:
                pickler.add(name, self.scans[name].value)
        self.left_behind |= {key: left for key, (left, _) in pickler.left_behind.items()}
        return Parcel.of(group, pickler)

    def modules(self, names: Iterable[str]) -> set[str]:
        return {module for name in names for module in self.scans[name].pickler.modules}


def _rank(value: object) -> int:
    if issubclass(type(value), types.ModuleType):
        return 0
    return 1 if issubclass(type(value), type | types.FunctionType) else 2
