"""Reads the user's code for what it does to libraries: where it writes, and which setters it calls.

A library's globals are mostly caches and flags that would be wrong in another process, so they
cannot be compared with its import as the user's own modules are. The source of the cells, and of
the user's functions that they lead to, says which of them matter.
"""

import ast
import contextlib
import dis
import inspect
import linecache
import os
import re
import shlex
import sys
import tokenize
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainshed.state import functions, outside
from trainshed.state.library_settings import COVERED_CALLS, SETTINGS
from trainshed.state.outside import CALL, Step
from trainshed.state.own_modules import is_users
from trainshed.state.pickler import name_in_library
from trainshed.state.reduction import Namespace

# A module's name, and the way from there.
Place = tuple[str, tuple[Step, ...]]

_SETTER = re.compile(
    r"(set|(experimental_)?enable|disable|use|patch)[_A-Z]\w*|register\w*|configure|setlocale"
)
# These names mean a setter only where the result is thrown away.
_SETTER_AS_STATEMENT = re.compile(
    r"enable|disable|use|install|apply|pandas|pickle|signal|tzset|setrlimit|sched_setaffinity"
    r"|add_(type|safe_globals|\w*(constructor|representer|resolver))"
)
_CHANGES_IN_PLACE = {"update", "append", "add", "setdefault", "extend", "insert"}
_CHANGES_IN_PLACE |= {"pop", "remove", "discard", "clear"}
# Calling these changes nothing, and gives the same object each time.
_GETTERS = ("get_ipython", "get_custom_objects")
_SHELL: Place = ("IPython", ("get_ipython", CALL))
# Their setters are either among the settings that are known by name, or reach native code.
_KNOWN_LIBRARIES = {setting.module for setting in SETTINGS.values()} | {
    *("transformers", "accelerate", "seaborn", "IPython"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
}
_CONTAINERS = (dict, list, set)


class _Scope(NamedTuple):
    globals: Namespace
    # What the code's own imports bind, which inside a function is in no namespace.
    imported: dict[str, Place]


class Effects:
    def __init__(self) -> None:
        self.assigned: set[Place] = set()
        self.changed_in_place: set[Place] = set()
        # The setters whose writes cannot be found. Each has the keywords of its latest call, if
        # they are constants and it has no other arguments.
        self.called: dict[Place, dict[str, object] | None] = {}
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unread: list[Any] = []
        # By source: its namespace, and the imports in it that have not run yet.
        self._ahead: dict[str, tuple[Namespace, list[Place]]] = {}
        # A method of the user's is read once some code has mentioned its name.
        self._attributes: set[str] = set()
        self._methods: dict[str, list[object]] = defaultdict(list)

    def read(self, source: str, namespace: Namespace) -> None:
        """Call it once the code has run, when its names are bound. It may be called again."""
        self._read(source, namespace)
        for earlier, (its_namespace, imports) in list(self._ahead.items()):
            if any(map(_is_imported, imports)):
                del self._ahead[earlier]
                self._read(earlier, its_namespace)
        while self._unread:
            function = self._unread.pop()
            self._read(_source_of(function.__code__), function.__globals__)

    def _read(self, source: str, namespace: Namespace) -> None:
        nodes = list(_nodes(source))
        imports = dict(_imports(nodes))
        if to_come := [place for place in imports.values() if not _is_imported(place)]:
            self._ahead[source] = (namespace, to_come)
        scope = _Scope(namespace, {n: each for n, each in imports.items() if each not in to_come})
        # A variable that is a library's own container would arrive as a copy.
        for place in scope.imported.values():
            self._note_change(place, scope)
        # What a `with` block sets, it puts back.
        scoped = {node.context_expr for node in nodes if isinstance(node, ast.withitem)}
        for node in (each for each in nodes if not (isinstance(each, ast.Call) and each in scoped)):
            # It may be in a branch that has never run.
            with contextlib.suppress(Exception):
                self._note(node, scope)

    def _note(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case ast.Attribute(holder, name, ast.Store()):
                self._note_assignment(_place_of(holder, scope), name, scope)
            case ast.Call(ast.Name("setattr"), [holder, ast.Constant(str(name)), _]):
                self._note_assignment(_place_of(holder, scope), name, scope)
            case ast.Subscript(holder, ast.Constant(key), ast.Store()):
                self._note_assignment(_place_of(holder, scope), (key,), scope)
            case ast.Subscript(holder, _, ast.Store() | ast.Del()):
                self._note_change(_place_of(holder, scope), scope)
            case ast.Call(ast.Attribute(holder, name)) if name in _CHANGES_IN_PLACE:
                self._note_change(_place_of(holder, scope), scope)
            case ast.Expr(
                ast.Call(ast.Attribute(ast.Call() as made, "start" | "__enter__" as how))
            ):
                if how == "__enter__" or re.search(r"\bpatch\b", ast.unparse(made.func)):
                    self._note_call(made, scope)
            case ast.Expr(ast.Call() as call) if _SETTER_AS_STATEMENT.fullmatch(_name(call.func)):
                self._note_call(call, scope)
            case ast.Call(callee) if _SETTER.fullmatch(_name(callee)):
                self._note_call(node, scope)
            case ast.FunctionDef() | ast.ClassDef():
                for each in node.decorator_list:
                    if _SETTER.fullmatch(_name(each)):
                        self._note_call(ast.Call(each, [each], []), scope)
            case ast.Name() | ast.Attribute():
                if isinstance(node, ast.Attribute):
                    self._mention(node.attr)
                self._follow(_own_value(node, scope))

    def _note_assignment(self, holder: Place | None, step: Step, scope: _Scope) -> None:
        if not holder or is_users(holder[0]) or (*holder, step) == ("sys", (), "path"):
            return
        if not _travels_otherwise(value_at(holder), scope):
            self.assigned.add((holder[0], (*holder[1], step)))

    def _note_change(self, place: Place | None, scope: _Scope) -> None:
        if place and not is_users(place[0]):
            value = value_at(place)
            is_apart = value is sys.modules or _travels_otherwise(value, scope)
            if type(value) in _CONTAINERS and not is_apart:
                self.changed_in_place.add(place)

    def _note_call(self, call: ast.Call, scope: _Scope) -> None:
        if not (place := _place_of(call.func, scope)):
            return
        function, package = value_at(place), place[0].partition(".")[0]
        if is_users(place[0]):
            # Unless a library made the function, what it changes is in the user's module.
            package = function.__globals__["__name__"].partition(".")[0]
            if type(function) is not types.FunctionType or is_users(package):
                return
        is_known = package in _KNOWN_LIBRARIES
        is_style = outside.title_of(*place).endswith(".style.use")
        if is_known and (is_style or COVERED_CALLS.fullmatch(_name(call.func))):
            return
        if is_known or not self._note_writes_of(function):
            self.called[place] = None
            if not call.args and all(each.arg for each in call.keywords):
                self.called[place] = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}

    def _note_writes_of(self, function: Any) -> bool:
        """Returns whether the function writes any global of its own module."""
        if type(function) is not types.FunctionType:
            return False
        steps = list(dis.get_instructions(function))
        known = function.__globals__
        assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        changed = set()
        if not _CHANGES_IN_PLACE.isdisjoint(function.__code__.co_names) or any(
            step.opname == "STORE_SUBSCR" for step in steps
        ):
            read = functions.uses_of(function.__code__).globals
            changed = {name for name in read if type(known.get(name)) in _CONTAINERS}
        self.assigned |= {(known["__name__"], (name,)) for name in assigned}
        self.changed_in_place |= {(known["__name__"], (name,)) for name in changed}
        return bool(assigned or changed)

    def _mention(self, attribute: str) -> None:
        self._attributes.add(attribute)
        for method in self._methods.pop(attribute, ()):
            self._follow(method)

    def _follow(self, value: Any) -> None:
        """Has the code behind the value read, if it is the user's."""
        kind = type(value)
        if kind in (classmethod, staticmethod):
            return self._follow(value.__func__)
        code = value if kind is types.FunctionType or issubclass(kind, type) else kind
        if not is_users(code.__module__) or code in self._followed:
            return None
        self._followed.add(code)
        if kind is types.FunctionType:
            self._follow(vars(code).get("__wrapped__"))
            if is_users(code.__globals__.get("__name__")):
                self._unread.append(code)
            return None
        for base in code.__bases__:
            self._follow(base)
        for name, member in list(vars(code).items()):
            if type(member) not in (types.FunctionType, classmethod, staticmethod):
                continue
            if name in self._attributes or name.startswith("__"):
                self._follow(member)
            else:
                self._methods[name].append(member)
        return None


def value_at(place: Place) -> Any:
    return outside.follow(sys.modules[place[0]], place[1])


def _travels_otherwise(value: object, scope: _Scope) -> bool:
    """Or belongs to the process, as the means of importing do."""
    apart = (os.environ, sys.path, sys.meta_path, sys.path_hooks, scope.globals)
    return any(value is each for each in apart) or type(value).__name__ == "RcParams"


def _name(callee: ast.expr) -> str:
    return str(getattr(callee, "attr", None) or getattr(callee, "id", ""))


def _nodes(source: str) -> Iterator[ast.AST]:
    """With those of the code that its magics run."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        yield node
        match node:
            case ast.Call(
                ast.Attribute(attr="run_cell_magic" | "run_line_magic"),
                [ast.Constant("time" | "capture"), *_, ast.Constant(str(body))],
            ):
                yield from _nodes(body)
            case ast.Call(
                ast.Attribute(attr="run_line_magic"), [ast.Constant("run"), ast.Constant(str(line))]
            ):
                with contextlib.suppress(OSError, ValueError, SyntaxError, StopIteration):
                    word = next(each for each in shlex.split(line) if not each.startswith("-"))
                    with tokenize.open(f"{word.removesuffix('.py')}.py") as script:
                        yield from ast.walk(ast.parse(script.read()))


def _source_of(code: types.CodeType) -> str:
    # Not `inspect.getsource`, which first looks at every module that is loaded.
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        block = "".join(inspect.getblock(lines))
        return f"if True:\n{block}" if block[:1].isspace() else block
    return ""


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, Place]]:
    for node in nodes:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    yield alias.asname or top, (alias.name if alias.asname else top, ())
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    yield alias.asname or alias.name, (module, (alias.name,))


def _is_imported(place: Place) -> bool:
    # Not getattr, which would make a lazy module import things.
    members = getattr(sys.modules.get(place[0]), "__dict__", None)
    return members is not None and all(name in members for name in place[1])


def _root(name: str, scope: _Scope) -> Any:
    if name in scope.globals or name not in scope.imported:
        return scope.globals.get(name)
    return value_at(scope.imported[name])


def _own_value(node: ast.expr, scope: _Scope) -> Any:
    """What a name stands for, or an attribute of one of the user's modules. It runs no code."""
    if isinstance(node, ast.Name):
        return _root(node.id, scope)
    if isinstance(node, ast.Attribute):
        holder = _own_value(node.value, scope)
        if type(holder) is types.ModuleType and is_users(holder.__name__):
            return vars(holder).get(node.attr)
    return None


def _place_of(node: ast.expr, scope: _Scope) -> Place | None:
    step: Step
    match node:
        case ast.Call(ast.Name("get_ipython"), [], []):
            return _SHELL
        case ast.Name(name):
            return _home_of(_root(name, scope)) or (
                None if name in scope.globals else scope.imported.get(name)
            )
        case ast.Attribute(holder, name):
            step = name
        case ast.Subscript(holder, ast.Constant(key)):
            step = (key,)
        case ast.Call(holder, [], []) if _name(holder) in _GETTERS:
            step = CALL
        case _:
            return None
    place = _place_of(holder, scope)
    return place and (place[0], (*place[1], step))


def _home_of(value: Any) -> Place | None:
    """Where another process finds the same thing."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return value.__name__, ()
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        is_there = functions.is_importable(value)
        return (value.__module__, tuple(value.__qualname__.split("."))) if is_there else None
    if "IPython" in sys.modules and value is not None and value is value_at(_SHELL):
        return _SHELL
    name = name_in_library(value)
    return (kind.__module__, (name,)) if name else None
