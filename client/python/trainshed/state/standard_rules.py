"""Objects of Python itself and of Jupyter that a plain pickle refuses, or gets wrong."""

import functools
import gc
import importlib
import io
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict
from typing import Any

from trainshed.state import functions
from trainshed.state.errors import Refusal
from trainshed.state.reduction import Reduction, Rule, Sender, blank, set_attributes, with_state

# By class, the names of its attributes that are dictionaries.
_dictionaries: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def _file(sender: Sender, file: Any) -> Reduction | None:
    # Not whatever `sys.stdout` is just now, which may be the user's own buffer or file.
    streams = {id(sys.__stdout__): "stdout", id(sys.__stderr__): "stderr"}
    is_kernels = any(base.__name__ == "OutStream" for base in type(file).__mro__)
    if name := file.name if is_kernels else streams.get(id(file)):
        sender.constant(file)
        return getattr, (sys, name)
    if type(file) not in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO):
        return None
    if not file.closed:
        raise Refusal("an open file")
    # Every `with open(...) as file` leaves one of these behind.
    return _closed_file, (getattr(file, "name", None), isinstance(file, io.TextIOWrapper))


def _closed_file(name: object, text: bool) -> object:
    raw = io.FileIO(os.devnull)
    raw.name = name
    with io.TextIOWrapper(raw, "utf-8") if text else raw as file:
        return file


def _weak_reference(sender: Sender, reference: Any) -> Reduction | None:
    if type(reference) is not weakref.ref or reference.__callback__ is not None:
        return None
    target = reference()
    # An empty set dies at once.
    return weakref.ref, (set() if target is None else target,)


def _cached_function(sender: Sender, function: Any) -> Reduction | None:
    if functions.is_importable(function):
        return None
    args = (function.__wrapped__, function.cache_parameters())
    return with_state(_cache, args, vars(function), set_attributes)


def _cache(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _cached_property(sender: Sender, value: Any) -> Reduction:
    # Until Python 3.12 it holds a lock.
    return type(value), (value.func,), {"attrname": value.attrname}


def _cell(sender: Sender, cell: types.CellType) -> Reduction:
    return functions.reduce_cell(cell)


def _view(sender: Sender, view: Any) -> Reduction:
    """A dictionary's keys, values or items, which go on following it."""
    (mapping,) = gc.get_referents(view)
    kind, _, method = type(view).__name__.partition("_")
    return getattr(OrderedDict if kind == "odict" else dict, method), (mapping,)


def _lock(sender: Sender, lock: Any) -> Reduction:
    # A reentrant lock says whether it is held in no other way.
    if not repr(lock).startswith("<unlocked"):
        raise Refusal("a lock that is held")
    return _make_lock, (type(lock).__name__ == "RLock",)


def _make_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def _condition(sender: Sender, condition: Any) -> Reduction:
    """Without the threads that wait for it."""
    return threading.Condition, (condition._lock,)


def _shell(sender: Sender, shell: object) -> Reduction:
    sender.constant(shell)
    return _get_shell, ()


def _get_shell() -> object:
    return importlib.import_module("IPython").get_ipython()


def with_shared_attributes(value: object) -> Reduction | None:
    """For an object whose attributes are a dictionary of its class's, as accelerate's state is."""
    cls = type(value)
    if cls not in _dictionaries:
        members = (item for base in cls.__mro__ for item in list(vars(base).items()))
        _dictionaries[cls] = [n for n, each in members if type(each) is dict and n[:2] != "__"]
    for name in _dictionaries[cls]:
        if (shared := getattr(cls, name, None)) is getattr(value, "__dict__", cls):
            return with_state(blank, (cls,), (name, shared), _share_attributes)
    return None


def _share_attributes(value: object, state: tuple[str, dict[str, Any]]) -> None:
    name, attributes = state
    # A class that travels by value may not have its members yet.
    shared = getattr(type(value), name, attributes)
    shared.update(attributes)
    object.__setattr__(value, "__dict__", shared)


def refuse(what: str) -> Rule:
    def rule(sender: Sender, value: object) -> None:
        raise Refusal(what)

    return rule


RULES: dict[str, Rule] = {
    "_io._IOBase": _file,
    "builtins.cell": _cell,
    "builtins.dict_keys": _view,
    "builtins.dict_values": _view,
    "builtins.dict_items": _view,
    "builtins.generator": refuse("a generator"),
    "builtins.memoryview": refuse("a memoryview"),
    "builtins.weakref": _weak_reference,
    "weakref.ReferenceType": _weak_reference,
    "functools._lru_cache_wrapper": _cached_function,
    "functools.cached_property": _cached_property,
    "threading.Thread": refuse("a thread"),
    "threading.Condition": _condition,
    "_thread.lock": _lock,
    "_thread.RLock": _lock,
    "IPython.InteractiveShell": _shell,
    "ipywidgets.Widget": refuse("a widget"),
}
