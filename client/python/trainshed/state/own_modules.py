"""What has changed inside the user's own modules, found by comparing them with their import."""

import contextlib
import enum
import hashlib
import inspect
import os
import pathlib
import sys
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainshed.runtime.reach import is_users_module
from trainshed.state import function_parts, functions, imports, outside, sets, small_values
from trainshed.state.outside import Outside

Path = tuple[str, ...]

# A package with more modules than this is a library, though it is installed from its sources.
_MOST_MODULES = 300
# Of what an import has made, each snapshot holds the values up to this size.
_KEEP_BYTES = 16 << 10
_SCALARS = (str, bytes, int, float, complex, bool, type(None))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Import(NamedTuple):
    """What importing a module has made, for another process to compare with its own."""

    file: str
    # The digest of the file.
    source: bytes
    # The digest of each member's content and, if it is small, the parts of its parcel.
    members: dict[Path, tuple[bytes, list[bytes] | None]]


@dataclass
class _AsImported:
    record: Import
    # Each member's identity or, for a scalar, its value; and the digest of its content.
    members: dict[Path, tuple[object, bytes | None]]


_imported: dict[str, _AsImported] = {}
# How many modules were loaded when last looked at, the user's own, and the packages too large.
_own: tuple[int, list[str], set[str]] = (0, [], set())


def watch() -> None:
    """All the data of a module that was imported before this call counts as changed."""
    imports.watch_own_modules(_note_import)


def names() -> list[str]:
    """Of the user's own modules that have been imported."""
    return [name for name in _sort_modules()[0] if name in sys.modules]


def is_users(module: object) -> bool:
    """Whether the module of that name is the notebook, or one of the user's own."""
    return is_users_module(module) and str(module).partition(".")[0] not in _sort_modules()[1]


def _sort_modules() -> tuple[list[str], set[str]]:
    global _own  # noqa: PLW0603
    if _own[0] != len(sys.modules):
        found = [name for name in list(sys.modules) if _is_own(name)]
        sizes = Counter(name.partition(".")[0] for name in found)
        large = {package for package, size in sizes.items() if size > _MOST_MODULES}
        _own = (len(sys.modules), [n for n in found if n.partition(".")[0] not in large], large)
    return _own[1:]


def _is_own(name: str) -> bool:
    module = sys.modules.get(name)
    members = vars(module) if type(module) is types.ModuleType else {}
    is_source = members.get("__name__") == name and str(members.get("__file__")).endswith(".py")
    return is_source and name not in ("__main__", "sitecustomize") and is_users_module(name)


def as_imported() -> dict[str, Import]:
    """For the modules that have been imported since `watch`."""
    return {name: _imported[name].record for name in names() if name in _imported}


def _note_import(module: types.ModuleType) -> None:
    if not _is_own(module.__name__):
        return
    file, source = str(module.__file__), b""
    with contextlib.suppress(OSError):
        source = hashlib.sha256(pathlib.Path(file).read_bytes()).digest()
    noted = _imported[module.__name__] = _AsImported(Import(file, source, {}), {})
    outside.touched.pop(module.__name__, None)
    for path, value in _members(module):
        content = None if _is_code(value) else small_values.pickled(value)
        noted.members[path] = (_identity(value), content.digest if content else None)
        if not content or not content.whole:
            continue
        # A set, or code that names its file, pickles differently in another process or folder.
        if not any(sets.sets_in(value)) and os.fsencode(file) not in content.parts[0]:
            is_small = sum(map(len, content.parts)) <= _KEEP_BYTES
            noted.record.members[path] = (content.digest, content.parts if is_small else None)


def _members(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Those of a module, of the classes that it defines, and what their functions remember."""
    module = holder.__module__ if path else holder.__name__
    for name, member in list(vars(holder).items()):
        if _is_own_function(member):
            parts = function_parts.parts_of(member).items()
            yield from (((*path, name, key), each) for key, each in parts if not _is_code(each))
        if name == "_abc_impl" or (name.startswith("__") and not _is_from_notebook(member)):
            continue
        yield (*path, name), member
        is_class = issubclass(type(member), type) and not issubclass(member, enum.Enum)
        if is_class and (member.__module__, member.__qualname__) == (
            module,
            ".".join((*path, name)),
        ):
            yield from _members(member, (*path, name))


def _is_own_function(member: object) -> bool:
    """Not one that a library wrote for the module, such as a dataclass's `__init__`."""
    if type(member) is not types.FunctionType:
        return False
    is_there = member.__code__.co_filename == member.__globals__.get("__file__")
    return is_there and _is_own(member.__globals__.get("__name__", ""))


def _is_from_notebook(member: object) -> bool:
    if type(member) in (classmethod, staticmethod, property):
        member = getattr(member, "__func__", None) or member.fget  # type: ignore[attr-defined]
    return issubclass(type(member), _CODE) and getattr(member, "__module__", "") == "__main__"


def _is_code(member: object) -> bool:
    return issubclass(type(member), _CODE) or hasattr(type(member), "__get__")


def _identity(value: object) -> object:
    """It must not keep the value alive."""
    if type(value) is types.GeneratorType:
        return id(value), inspect.getgeneratorstate(value)
    return (type(value), value) if type(value) in _SCALARS else id(value)


def capture() -> dict[str, Outside]:
    return {
        outside.title_of(name, state.args[0]): state for name in names() for state in _state(name)
    }


def _state(name: str) -> Iterator[Outside]:
    before = _imported[name].members if name in _imported else None
    now, touched = dict(_members(sys.modules[name])), outside.touched[name]
    for path, value in now.items():
        if _is_code(value) and not _was_assigned(name, path, value, before):
            continue
        is_same = before is not None and before.get(path, (None,))[0] == _identity(value)
        if is_same and type(value) in _SCALARS and path not in touched:
            continue
        state = Outside(name, outside.assign, (path, value), goes_in_part=before is not None)
        if before is None:
            state.perhaps_imported = not _is_code(value)
        elif is_same and type(value) not in _SCALARS:
            state.put = outside.update
            state.digest_at_import = None if path in touched else before[path][1]
            state.perhaps_imported = before[path][1] is None
        else:
            touched.add(path)
        if function_parts.is_part(sys.modules[name], path):
            state.put = function_parts.put
        yield state
    # The others that are touched are loggers, which go by their names.
    for path in {*(before or ()), *(each for each in touched if type(each) is tuple)} - now.keys():
        if len(path) == 1 or path[:-1] in now:
            yield Outside(name, outside.delete, (path,))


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
