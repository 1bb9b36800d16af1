"""Variables that travel together, and their arrival."""

import contextlib
import hashlib
import importlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainshed.state import memory
from trainshed.state.errors import Absent
from trainshed.state.pickler import Pickler, fill_class, sent_classes
from trainshed.state.reduction import Namespace, arriving, from_loader

_MISSING = object()


@dataclass(eq=False)
class Parcel:
    names: list[str]
    # The pickle, where its spans are, other libraries' buffers, then `memory.lay_out`'s parts.
    # The large ones are the variables' own memory.
    parts: list[memoryview]

    @classmethod
    def of(cls, names: list[str], pickler: Pickler) -> "Parcel":
        places, blocks = memory.lay_out(pickler.spans)
        layout = pickle.dumps((len(pickler.buffers), [tuple(place) for place in places]))
        return cls(names, [pickler.stream.view(), memoryview(layout), *pickler.buffers, *blocks])


def digest_of(content: memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


class Arrival:
    """Loads parcels into a namespace, and can take them out again.

    `left_behind` has objects of this process, by the keys of the `Absent`s that come home. A
    class that comes home is updated, unless `keep_classes` is set. With `keep_variables` a name
    that is bound stays as it is.
    """

    def __init__(
        self,
        namespace: Namespace,
        left_behind: Mapping[str, object] | None = None,
        *,
        keep_classes: bool = False,
        keep_variables: bool = False,
    ) -> None:
        # By name, how each differs from what was sent.
        self.remarks: dict[str, list[str]] = {}
        self._keep_variables = keep_variables
        self._keep_classes = keep_classes
        self.namespace = namespace
        self.left_behind = left_behind or {}
        self._replaced: Namespace = {}
        self._classes: dict[type, Namespace] = {}

    def load(self, parcel: Parcel) -> None:
        # Each is bound at once, since a class's `__setstate__` may read the notebook's globals.
        arriving.remarks.clear()
        for name, value in _Loader(parcel, self).variables():
            remarks, arriving.remarks = list(dict.fromkeys(arriving.remarks)), []
            if self._keep_variables and name in self.namespace:
                continue
            if remarks:
                self.remarks[name] = remarks
            self._replaced.setdefault(name, self.namespace.get(name, _MISSING))
            self.namespace[name] = value

    def undo(self) -> None:
        for name, value in self._replaced.items():
            if value is _MISSING:
                self.namespace.pop(name, None)
            else:
                self.namespace[name] = value
        for cls, members in self._classes.items():
            for name in vars(cls).keys() - members.keys():
                delattr(cls, name)
            for name, member in members.items():
                if vars(cls).get(name, _MISSING) is not member:
                    setattr(cls, name, member)

    def fill_class(self, cls: type, state: tuple[Any, ...]) -> None:
        if cls in sent_classes:
            if self._keep_classes:
                return
            self._classes.setdefault(cls, dict(vars(cls)))
        fill_class(cls, state)


class _Reader(io.RawIOBase):
    """Unlike `BytesIO` it makes no copy."""

    def __init__(self, content: memoryview) -> None:
        self._rest = content

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


class _Loader(pickle.Unpickler):
    def __init__(self, parcel: Parcel, arrival: Arrival) -> None:
        stream, layout, *rest = parcel.parts
        buffer_count, places = pickle.loads(layout)
        super().__init__(io.BufferedReader(_Reader(stream)), buffers=rest[:buffer_count])
        self._count = len(parcel.names)
        self._arrival = arrival
        self._calls = _Calls(arrival, places, rest[buffer_count:])

    def variables(self) -> Iterator[tuple[str, object]]:
        for _ in range(self._count):
            name, value = self.load()
            # What was postponed is done by being loaded, and leaves None.
            steps = [step for batch in iter(self.load, []) for step in batch if step]
            for finish, target, state in steps:
                finish(target, state)
            yield name, value

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is from_loader:
            return self._calls.answer
        return self._arrival.fill_class if found is fill_class else found


class _Calls:
    """What a pickle may ask its loader for."""

    def __init__(self, arrival: Arrival, places: list[Any], blocks: Sequence[memoryview]) -> None:
        self._arrival = arrival
        self._places = places
        self._blocks = blocks

    def answer(self, method: str, *args: object) -> Any:
        return getattr(self, method)(*args)

    def span(self, index: int) -> tuple[memoryview, bool]:
        part, offset, size, alone = self._places[index]
        return self._blocks[part][offset : offset + size], alone

    def globals(self) -> Namespace:
        return self._arrival.namespace

    def module(self, name: str) -> object:
        return importlib.import_module(name)

    def absent(self, key: str, what: str) -> object:
        return self._arrival.left_behind.get(key, Absent(key, what))


@dataclass
class Loaded:
    failed: list[tuple[Parcel, Exception]] = field(default_factory=list)
    # By name, how a variable differs from what was sent.
    remarks: dict[str, list[str]] = field(default_factory=dict)


def load_each(
    parcels: Sequence[Parcel],
    namespace: Namespace,
    left_behind: Mapping[str, object] | None = None,
    on_loading: Callable[[list[str]], None] | None = None,
    *,
    keep_variables: bool = False,
) -> Loaded:
    """Loads what can be loaded, and returns the rest with their errors. An interrupt undoes all."""
    loaded = Loaded()
    with contextlib.ExitStack() as undo:
        while parcels:
            round_of_failures = []
            for parcel in parcels:
                if on_loading:
                    on_loading(parcel.names)
                arrival = Arrival(namespace, left_behind, keep_variables=keep_variables)
                undo.callback(arrival.undo)
                try:
                    arrival.load(parcel)
                    loaded.remarks |= arrival.remarks
                except Exception as error:
                    arrival.undo()
                    round_of_failures.append((parcel, error))
            # Code that runs on arrival may need a variable from a later parcel.
            progress = len(round_of_failures) < len(parcels)
            parcels = [p for p, e in round_of_failures if progress and isinstance(e, NameError)]
            loaded.failed += [(p, error) for p, error in round_of_failures if p not in parcels]
        undo.pop_all()
    return loaded
