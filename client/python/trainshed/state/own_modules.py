"""What has changed inside the user's own modules, found by comparing them with their import."""

import contextlib
import enum
import hashlib
import os
import sys
import time
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainshed.runtime.reach import is_users_module
from trainshed.state import functions, imports, outside
from trainshed.state.outside import Outside
from trainshed.state.parcel import Parcel
from trainshed.state.pickler import Pickler
from trainshed.state.trip import Trip

Path = tuple[str, ...]

# A package with more modules than this is a library, though it is installed from its sources.
_MOST_MODULES = 300
# A value that takes longer to pickle, or is larger, is taken to have changed.
_COMPARE_SECONDS = 0.02
_COMPARE_BYTES = 1 << 20
_SCALARS = (str, bytes, int, float, complex, bool, type(None))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


@dataclass
class _AsImported:
    modify_time: int | None
    # Each member's identity or, for a scalar, its value; and the digest of its content.
    members: dict[Path, tuple[object, bytes | None]]


class _TooLarge(BaseException):
    """Not an `Exception`, so that it is not taken for a fault of the value in hand."""


_imported: dict[str, _AsImported] = {}
_own: tuple[int, list[str]] = (0, [])


def watch() -> None:
    """All the data of a module that was imported before this call counts as changed."""
    imports.watch_own_modules(_note_import)


def names() -> list[str]:
    """Of the user's own modules that have been imported."""
    global _own  # noqa: PLW0603
    if _own[0] != len(sys.modules):
        found = [name for name in list(sys.modules) if _is_own(name)]
        sizes = Counter(name.partition(".")[0] for name in found)
        _own = (len(sys.modules), [n for n in found if sizes[n.partition(".")[0]] <= _MOST_MODULES])
    return [name for name in _own[1] if name in sys.modules]


def _is_own(name: str) -> bool:
    module = sys.modules.get(name)
    members = vars(module) if type(module) is types.ModuleType else {}
    is_source = members.get("__name__") == name and str(members.get("__file__")).endswith(".py")
    return is_source and name not in ("__main__", "sitecustomize") and is_users_module(name)


def modify_times() -> dict[str, int]:
    """Of each module's file, when it was imported."""
    known = ((name, _imported.get(name)) for name in names())
    return {name: each.modify_time for name, each in known if each and each.modify_time}


def _note_import(module: types.ModuleType) -> None:
    if _is_own(module.__name__):
        members = {path: (_identity(each), _digest(each)) for path, each in _members(module)}
        _imported[module.__name__] = _AsImported(_modify_time(module), members)


def _modify_time(module: types.ModuleType) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(module.__file__ or "").st_mtime_ns
    return None


def _members(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Those of a module, and of the classes that it defines."""
    module = holder.__module__ if path else holder.__name__
    for name, member in list(vars(holder).items()):
        if name == "_abc_impl" or (name.startswith("__") and not _is_from_notebook(member)):
            continue
        yield (*path, name), member
        is_class = issubclass(type(member), type) and not issubclass(member, enum.Enum)
        if is_class and (member.__module__, member.__qualname__) == (
            module,
            ".".join((*path, name)),
        ):
            yield from _members(member, (*path, name))


def _is_from_notebook(member: object) -> bool:
    if type(member) in (classmethod, staticmethod, property):
        member = getattr(member, "__func__", None) or member.fget  # type: ignore[attr-defined]
    return issubclass(type(member), _CODE) and getattr(member, "__module__", "") == "__main__"


def _is_code(member: object) -> bool:
    return issubclass(type(member), _CODE) or hasattr(type(member), "__get__")


def _identity(value: object) -> object:
    """It must not keep the value alive."""
    return (type(value), value) if type(value) in _SCALARS else id(value)


def _digest(value: object) -> bytes | None:
    if type(value) in _SCALARS or _is_code(value):
        return b""
    deadline = time.monotonic() + _COMPARE_SECONDS

    def tick() -> None:
        if time.monotonic() > deadline:
            raise _TooLarge

    # As a child would, so that nothing is read from a GPU.
    pickler = Pickler(None, Trip(tick, in_child=True))
    try:
        pickler.dump(value)
    except (_TooLarge, Exception):
        return None
    if sum(span.size for span in pickler.spans) > _COMPARE_BYTES:
        return None
    return hashlib.sha256(b"".join(Parcel.of([], pickler).parts)).digest()


def capture() -> dict[str, Outside]:
    found = {}
    for name in names():
        before = _imported[name].members if name in _imported else None
        now = dict(_members(sys.modules[name]))
        for path, value in now.items():
            state = Outside(name, outside.assign, (path, value), goes_in_part=before is not None)
            if _is_code(value) and not _was_assigned(name, path, value, before):
                continue
            if before is None:
                state.perhaps_imported = not _is_code(value)
            elif before.get(path, (None,))[0] == _identity(value):
                if type(value) in _SCALARS:
                    continue
                digest = before[path][1]
                state.put = outside.update
                state.perhaps_imported = digest is None
                state.as_imported = digest is not None and digest == _digest(value)
            found[outside.title_of(name, path)] = state
        for path in (before or {}).keys() - now.keys():
            if len(path) == 1 or path[:-1] in now:
                found[outside.title_of(name, path)] = Outside(name, outside.delete, (path,))
    return found


def _was_assigned(module: str, path: Path, code: object, before: dict[Path, Any] | None) -> bool:
    """As against having been defined there, perhaps anew by %autoreload, or imported as a part."""
    if _is_from_notebook(code):
        return True
    if before is None or before.get(path, (None,))[0] == id(code):
        return False
    if issubclass(type(code), types.ModuleType):
        return bool(code.__name__ != outside.title_of(module, path))  # type: ignore[attr-defined]
    named = getattr(code, "__name__", path[-1])
    return named != path[-1] or (
        getattr(code, "__module__", module) != module and functions.is_importable(code)
    )


def edited_since(times: dict[str, int]) -> list[str]:
    """The modules that were imported here from a file other than the one with that time."""
    now = modify_times()
    return [name for name, then in times.items() if now.get(name, then) != then]
