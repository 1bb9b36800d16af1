"""A set arrives with its items, but perhaps in another order, which a program may depend on."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any

from trainshed.runtime.reach import is_users_module
from trainshed.state.reduction import arriving

_DEPTH = 6
# Of the objects at one depth, only so many are looked into.
_WIDTH = 5000
_CONTAINERS = (list, tuple, dict, set, frozenset)


def sets_in(value: object) -> Iterator[Any]:
    """Those that the user's own containers and objects hold. A library minds its own."""
    level, seen = [value], set()
    for _ in range(_DEPTH):
        below: list[object] = []
        for each in level:
            cls = type(each)
            if id(each) in seen:
                continue
            seen.add(id(each))
            if cls in (set, frozenset) and len(each) > 1:  # type: ignore[arg-type]
                yield each
            if len(below) >= _WIDTH:
                continue
            if issubclass(cls, _CONTAINERS):
                base: Any = next(base for base in _CONTAINERS if issubclass(cls, base))
                items = dict.values(each) if base is dict else base.__iter__(each)  # type: ignore[arg-type]
                below += filter(_may_hold_sets, itertools.islice(items, _WIDTH))
            elif cls.__module__ != "builtins" and _holds_users_data(cls):
                below += filter(_may_hold_sets, gc.get_referents(each))
        level = below


def _may_hold_sets(value: object) -> bool:
    return type(value) not in (str, int, float, type, bool, type(None))


def _holds_users_data(cls: type) -> bool:
    return cls.__name__ in ("SimpleNamespace", "Namespace", "Outside") or (
        not issubclass(cls, type) and is_users_module(cls.__module__)
    )


def check_order(arrived: Any, order: list[object]) -> None:
    # Numbers arrive as new objects each time. For anything else `==` may well raise.
    pairs = zip(arrived, order, strict=False)
    if not all(a is b or (type(a) in (int, float) and repr(a) == repr(b)) for a, b in pairs):
        arriving.remarks.append("has a set whose items are now in another order")
