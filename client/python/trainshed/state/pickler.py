"""Pickles variables, and notes what they hold: objects, memory, code, and what cannot travel."""

import enum
import functools
import os
import pickle
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from trainshed.state import (
    dataset_rules,
    functions,
    jax_rules,
    keras_rules,
    logging_rules,
    numpy_rules,
    sets,
    standard_rules,
    tensorflow_rules,
    torch_rules,
)
from trainshed.state.errors import Absent, CopyError, NeedsParent, Refusal, describe
from trainshed.state.memory import SMALL_BYTES, Span, address_of
from trainshed.state.reduction import Call, Namespace, Reduction, Rule, from_loader, set_attributes
from trainshed.state.spill import Stream
from trainshed.state.trip import Reduced, Trip

# By top-level package and class name, so that no library has to be imported to look for its types.
_RULES = (
    standard_rules.RULES
    | numpy_rules.RULES
    | torch_rules.RULES
    | tensorflow_rules.RULES
    | keras_rules.RULES
    | dataset_rules.RULES
    | jax_rules.RULES
    | logging_rules.RULES
)
# Their threads do not survive a fork, so a child that calls into one waits for ever.
NOT_FOR_A_CHILD = frozenset({"tensorflow", "jax", "jaxlib", "polars", "cupy"})
_rule_by_type: weakref.WeakKeyDictionary[type, Rule | None] = weakref.WeakKeyDictionary()
# By module: how many globals it had, and their names by ID.
_library_globals: dict[str, tuple[int, dict[int, str]]] = {}
# The classes that have left this process by value.
sent_classes: weakref.WeakSet[type] = weakref.WeakSet()
_IMMUTABLE = frozenset(
    {str, bytes, tuple, frozenset, complex, range, types.CodeType, types.BuiltinFunctionType}
    | {type(None), type(...), type(NotImplemented), types.GenericAlias, types.UnionType}
)
_PROTOCOL = 5
# A forked child has its parent's objects, and so its key.
_PROCESS_KEY = os.urandom(8).hex()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes variables to one stream, so that what they share is shared again on arrival.

    An object that cannot travel is noted in `left_behind`, and arrives as an `Absent`. Functions
    whose globals are `namespace` get the loader's namespace.
    """

    # Whether its stream is of no use, and it is there to leave its reductions with the trip.
    only_looks = False

    def __init__(self, namespace: Namespace | None, trip: Trip) -> None:
        self.trip = trip
        self.stream = Stream(trip.copies.folder, trip.tick)
        self.buffers: list[memoryview] = []
        keep = functools.partial(_keep_in_band, self.buffers)
        super().__init__(self.stream, _PROTOCOL, buffer_callback=keep)
        self.spans: list[Span] = []
        # By the key of its `Absent`: the object, and what it is.
        self.left_behind: dict[str, tuple[object, str]] = {}
        # Of the functions whose globals are the namespace.
        self.codes: list[types.CodeType] = []
        # The modules that are values, and those that any value's code is from.
        self.modules: set[str] = set()
        self.origins: set[str] = set()
        self.trace_droppers: list[Callable[[], None]] = []
        self.batch_in_hand: list[object] = []
        self._namespace = namespace
        self._constants: set[int] = set()
        self._later: list[object] = []
        self._scopes: dict[int, Namespace] = {}
        self._in_hand = Reduced(None)

    def add(self, name: str, value: object) -> None:
        self.dump((name, value))
        if not self.only_looks:
            self._later += [(sets.check_order, each, list(each)) for each in sets.sets_in(value)]
        while True:
            self.batch_in_hand, self._later = self._later, []
            self.dump(self.batch_in_hand)
            if not self.batch_in_hand:
                return

    def mutable_objects(self) -> dict[int, object]:
        """By ID, the pickled objects that one name could change and another see."""
        return {
            key: value
            for key, (_, value) in self.memo.copy().items()
            if type(value) not in _IMMUTABLE and key not in self._constants
        }

    def forget_objects(self) -> None:
        """Gives back the memory that telling objects apart takes. Add nothing afterwards."""
        self.memo: Any = {}

    def span(self, address: int, size: int, alignment: int, owner: object) -> object:
        return Span(address, size, alignment, owner)

    def copy_off(
        self, owner: object, size: int, read: Callable[[], Iterable[memoryview]]
    ) -> object:
        self.needs_parent()
        copy = self.trip.copies.of(owner, size, read)
        return Span(address_of(copy), size, 64, copy)

    def needs_parent(self) -> None:
        if self.trip.in_child:
            raise NeedsParent
        self._in_hand.needs_parent = True

    def later(self, finish: Callable[[Any, Any], None], target: object, state: object) -> None:
        self._in_hand.calls.append(("later", (finish, target, state)))
        self._later.append((finish, target, state))

    def postpone(self, target: object) -> None:
        self._in_hand.calls.append(("postpone", (target,)))
        self._later.append(Call(set_attributes, target, vars(target)))

    def constant(self, value: object) -> None:
        self._in_hand.calls.append(("constant", (value,)))
        self._constants.add(id(value))

    def traced(self, forget: Callable[[], None]) -> None:
        self._in_hand.calls.append(("traced", (forget,)))
        self.trace_droppers.append(forget)

    def left(self, value: object, what: str) -> None:
        self._in_hand.calls.append(("left", (value, what)))
        self.left_behind[_key_of(value)] = (value, what)

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Call:
            return value.__reduce__()
        if cls is Span:
            self.spans.append(self.trip.as_it_was(value))
            return from_loader, ("span", len(self.spans) - 1)
        self.trip.tick()
        self._in_hand = Reduced(value)
        if cls is types.FunctionType:
            return self._function(value)
        if issubclass(cls, type):
            return self._class(value)
        if issubclass(cls, types.ModuleType) and functions.importable_module(value.__name__):
            self.constant(value)
            self.modules.add(value.__name__)
            self.origins.add(value.__name__)
            return from_loader, ("module", value.__name__)
        self.origins.add(str(cls.__module__))
        if known := self.trip.reduced.get(id(value)):
            if known.needs_parent and not self.trip.in_child:
                self.needs_parent()
            for method, args in known.calls:
                getattr(self, method)(*args)
            return known.reduction
        return self._reduce_afresh(value)

    def _reduce_afresh(self, value: Any) -> Any:
        cls, reduced = type(value), self._in_hand
        try:
            is_container = issubclass(cls, list | dict)
            if str(cls.__module__).partition(".")[0] in NOT_FOR_A_CHILD and not is_container:
                self.needs_parent()
            reduced.reduction = self._instance(value)
        except Refusal as refusal:
            reduced.reduction = self._leave_behind(value, str(refusal))
        except (RecursionError, MemoryError, CopyError, NeedsParent):
            raise
        except Exception as error:
            what = f"a {cls.__module__}.{cls.__qualname__} ({describe(error)})"
            reduced.reduction = self._leave_behind(value, what)
        # The items of a container come as iterators, which serve only once.
        has_items = isinstance(reduced.reduction, tuple) and any(reduced.reduction[3:5])
        if (reduced.needs_parent or self.only_looks) and not has_items:
            self.trip.reduced[id(value)] = reduced
        return reduced.reduction

    def _leave_behind(self, value: object, what: str) -> Reduction:
        self.left(value, what)
        return from_loader, ("absent", _key_of(value), what)

    def _function(self, function: types.FunctionType) -> Any:
        self.origins.add(str(function.__globals__.get("__name__")))
        if functions.is_importable(function):
            self.constant(function)
            return NotImplemented
        scope: object
        if function.__globals__ is self._namespace:
            self.codes.append(function.__code__)
            scope = Call(from_loader, "globals")
        elif (scope := functions.module_scope(function)) is None:
            name = function.__globals__.get("__name__")
            scope = self._scopes.setdefault(id(function.__globals__), {"__name__": name})
        self._keep_registered(function)
        return functions.reduce_function(function, scope, copy_globals=isinstance(scope, dict))

    def _class(self, cls: type) -> Any:
        self.origins.add(str(cls.__module__))
        if registration := jax_rules.registration_of(cls):
            self.later(jax_rules.register, cls, registration)
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            self.constant(cls)
            return reduction
        sent_classes.add(cls)
        self._keep_registered(cls)
        make, args, state, _, _, fill = reduction
        return make, args, (fill, state, cls.__bases__, cls.__qualname__), None, None, fill_class

    def _keep_registered(self, definition: object) -> None:
        if name := keras_rules.registered_name(definition):
            self.later(keras_rules.register, definition, name)

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, types.ModuleType):
            if value.__name__ == "__main__":
                raise Refusal("the notebook's own module")
            return self.dispatch_table[types.ModuleType](value)
        if cls is Absent:
            raise Refusal(value.absent_what)
        if shared := standard_rules.with_shared_attributes(value):
            return shared
        if (rule := _rule_for(cls)) and (ruled := rule(self, value)):
            return ruled
        if issubclass(cls, enum.Enum):
            self.constant(value)
        elif name := name_in_library(value):
            self.constant(value)
            return getattr, (sys.modules[cls.__module__], name)
        reducer = self.dispatch_table.get(cls)
        reduction = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
        if isinstance(reduction, str):
            if getattr(value, "__module__", None) == "__main__":
                raise Refusal(f"a {cls.__qualname__}, which is pickled only by its name")
            self.constant(value)
        elif hasattr(cls, "__getattr__") and not hasattr(cls, "__setstate__"):
            # Asking an empty proxy for `__setstate__` would send its `__getattr__` round for ever.
            make, args, state, items, pairs, fill = (*reduction, None, None, None, None)[:6]
            if type(state) is dict and fill is None:
                return make, args, state, items, pairs, set_attributes
        return reduction


def _key_of(value: object) -> str:
    """Tells the process that an object stayed in which object it was."""
    return value.absent_key if type(value) is Absent else f"{_PROCESS_KEY}:{id(value)}"


def name_in_library(value: object) -> str | None:
    """Finds the likes of `os.environ` and the generator behind `random.shuffle`.

    A copy of one would no longer be the library's own.
    """
    module = type(value).__module__
    if not _is_library(module):
        return None
    members = vars(sys.modules[module])
    count, names = _library_globals.get(module, (0, {}))
    if count != len(members):
        names = {id(member): name for name, member in list(members.items())}
        _library_globals[module] = (len(members), names)
    name = names.get(id(value))
    return name if name and members.get(name) is value else None


def fill_class(cls: type, state: tuple[Any, ...]) -> None:
    """A class that comes home is the same class, so this may be an update."""
    fill, members, bases, cls.__qualname__ = state
    if cls.__bases__ != bases:  # Keras changes the bases of a model's class.
        cls.__bases__ = bases
    if not issubclass(cls, enum.Enum):
        for name, member in list(vars(cls).items()):
            is_slot = isinstance(member, types.MemberDescriptorType)
            if name not in members[0] and not name.startswith("_") and not is_slot:
                delattr(cls, name)
    fill(cls, members)


def _keep_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    raw = buffer.raw()
    if len(raw) >= SMALL_BYTES:
        buffers.append(raw)
    return len(raw) < SMALL_BYTES


def _rule_for(cls: type) -> Rule | None:
    if cls not in _rule_by_type:
        names = (
            f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__
        )
        _rule_by_type[cls] = next((_RULES[name] for name in names if name in _RULES), None)
    return _rule_by_type[cls]


@functools.cache
def _is_library(module: str) -> bool:
    if module in ("__main__", "builtins") or module not in sys.modules:
        return False
    path = getattr(sys.modules[module], "__file__", None)
    if not isinstance(path, str):
        return False
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
