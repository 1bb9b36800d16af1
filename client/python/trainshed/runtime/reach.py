"""Finds the user's own code and data that a call leads to."""

import functools
import itertools
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

# A sample is enough, and a list of a million records should not slow a submit down.
_ITEMS_PER_CONTAINER = 200
_MAX_OBJECTS = 20_000
_OURS = ("trainshed", "trainshed_bootstrap", "cloudpickle")
_SCALARS = (str, int, float, complex, bool, type(None))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


@functools.lru_cache(maxsize=1 << 14)
def is_library_path(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return is_installed or os.path.join(path, "").startswith(_STANDARD)


def is_users_module(name: object) -> bool:
    """True for a script, a notebook, and any module that is neither installed nor Python's own."""
    if not isinstance(name, str) or name.partition(".")[0] in _OURS:
        return False
    if name == "__main__" or name not in sys.modules:
        return True
    # Not getattr, which would make a lazy module import things.
    members = getattr(sys.modules[name], "__dict__", {})
    if isinstance(path := members.get("__file__"), str):
        return not is_library_path(path)
    is_namespace = "Namespace" in type(members.get("__path__")).__name__
    return is_namespace and not any(map(is_library_path, members["__path__"]))


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def read_by(function: types.FunctionType) -> Iterator[object]:
    words = sorted({word for code in nested_code(function.__code__) for word in code.co_names})
    scopes = [function.__globals__]
    for scope in scopes:
        for value in (scope[word] for word in words if word in scope):
            if not issubclass(type(value), types.ModuleType):
                yield value
            elif is_users_module(value.__name__) and all(vars(value) is not s for s in scopes):
                scopes.append(vars(value))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    yield from function.__defaults__ or ()


def _children(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is types.FunctionType:
        # A library's decorator may hide one of the user's functions.
        wrapped = [vars(value).get("__wrapped__")]
        return [*read_by(value), *wrapped] if is_users_module(value.__module__) else wrapped
    if kind in (types.MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, type):
        # Python adds such names as it goes: `__slotnames__` at the first pickling, for one.
        named = sorted(vars(value).items())
        members = [member for name, member in named if callable(member) or name[:2] != "__"]
        return [*value.__bases__, *members] if is_users_module(value.__module__) else ()
    if issubclass(kind, list | tuple | dict):
        items = value.values() if issubclass(kind, dict) else value
        return [kind, *itertools.islice(items, _ITEMS_PER_CONTAINER)]
    return (kind, getattr(value, "__dict__", None)) if is_users_module(kind.__module__) else ()


def reachable(*roots: object) -> Iterator[Any]:
    """Each object once, nearest first, in an order that is the same in every process."""
    waiting = deque(roots)
    # It holds the objects too, so that no ID is used again.
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if type(value) not in _SCALARS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting.extend(_children(value))
