"""Functions that cannot be imported, and so travel by value."""

import dis
import functools
import importlib
import linecache
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle

from trainshed.runtime.reach import nested_code
from trainshed.state.reduction import Call, Namespace, Reduction, with_state

_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_DELETES = {"DELETE_GLOBAL", "DELETE_NAME"}


class Uses(NamedTuple):
    """What some code mentions."""

    globals: frozenset[str]
    deleted: frozenset[str]
    # Every name, attributes too.
    words: frozenset[str]
    strings: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    codes = list(nested_code(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner)]
    return Uses(
        frozenset(step.argval for step in steps if step.opname in _LOADS),
        frozenset(step.argval for step in steps if step.opname in _DELETES),
        frozenset(word for inner in codes for name in inner.co_names for word in name.split(".")),
        frozenset(text for inner in codes for text in inner.co_consts if isinstance(text, str)),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
    )


def importable_module(name: object) -> types.ModuleType | None:
    """The module of that name, if another process is expected to import it."""
    if not isinstance(name, str) or name == "__main__":
        return None
    for by_value in cloudpickle.list_registry_pickle_by_value():
        if f"{name}.".startswith(f"{by_value}."):
            return None
    return sys.modules.get(name)


def is_importable(function: Any) -> bool:
    found: object = importable_module(getattr(function, "__module__", None))
    for word in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, word, None)
    return found is function


def submodules(packages: Iterable[str], words: frozenset[str] | None = None) -> list[str]:
    """The loaded modules below `packages` that `words` can spell, or else all the public ones."""
    found = []
    prefixes = tuple(f"{package}." for package in packages)
    for name in list(sys.modules) if prefixes else ():
        if name.startswith(prefixes):
            if words is None:
                wanted = "._" not in name
            else:
                rests = (name[len(prefix) :] for prefix in prefixes if name.startswith(prefix))
                wanted = words.issuperset(min(rests, key=len).split("."))
            if wanted:
                found.append(name)
    return sorted(found)


def import_all(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except Exception:  # Some are only aliases. A use of one that is missing fails by itself.
            continue


def reduce_function(function: types.FunctionType, scope: object, copy_globals: bool) -> Reduction:
    """`scope` arrives as the function's globals. `copy_globals` puts what it reads there."""
    code = function.__code__
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    try:
        attributes["__annotations__"] = dict(function.__annotations__)
    except NameError:  # From Python 3.14 they are evaluated only now.
        attributes["__annotations__"] = {}
    read: Namespace = {}
    modules: list[str] = []
    if copy_globals:
        uses, known = uses_of(code), function.__globals__
        read = {name: known[name] for name in sorted(uses.globals) if name in known}
        packages = [value.__name__ for value in read.values() if type(value) is types.ModuleType]
        modules = submodules(packages, uses.words)
    state = (attributes, vars(function), read, modules, _unsaved_source(code.co_filename))
    return with_state(_make_function, (code, scope, function.__closure__), state, _fill_function)


def module_scope(function: types.FunctionType) -> Call | None:
    """For a closure that a library made, what arrives as that library's own globals."""
    module = importable_module(function.__globals__.get("__name__"))
    if module is None or vars(module) is not function.__globals__:
        return None
    return Call(_globals_of, module.__name__)


def reduce_cell(cell: types.CellType) -> Reduction:
    """A cell keeps its identity, so closures that share a variable go on sharing it."""
    try:
        return with_state(_make_cell, (), (cell.cell_contents,), _fill_cell)
    except ValueError:
        return _make_cell, ()


def remember_source(filename: str, source: str) -> None:
    """Lets tracebacks and `inspect` show code that is in no file."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


def _unsaved_source(filename: str) -> str | None:
    entry: tuple[Any, ...] = linecache.cache.get(filename, ())
    return "".join(entry[2]) if len(entry) == 4 and entry[1] is None else None


def _globals_of(module: str) -> Namespace:
    return vars(importlib.import_module(module))


def _make_function(code: types.CodeType, scope: Namespace, cells: Any) -> types.FunctionType:
    scope.setdefault("__builtins__", __builtins__)
    return types.FunctionType(code, scope, closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, extra, read, modules, source = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__dict__ = extra
    function.__globals__.update(read)
    import_all(modules)
    if source is not None and function.__code__.co_filename not in linecache.cache:
        remember_source(function.__code__.co_filename, source)


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]
