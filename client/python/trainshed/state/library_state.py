"""What the notebook's code does to libraries, beyond the settings that are known by name.

A library's globals are mostly caches and flags that would be wrong in another process, so they
cannot be compared with its import as the user's own modules are. The notebook's source says which
of them matter: those that it assigns, and those that a function which it calls to set something
assigns. A call of that kind whose effect cannot be seen is listed as lost.
"""

import ast
import contextlib
import dis
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from trainshed.runtime.reach import is_users_module
from trainshed.state import functions, outside
from trainshed.state.library_settings import COVERED_CALLS, SETTINGS
from trainshed.state.outside import Outside, Step
from trainshed.state.reduction import Namespace

Place = tuple[str, tuple[Step, ...]]

_SETTER = re.compile(r"(set|enable|disable|use|patch)[_A-Z]\w*|register\w*|configure|setlocale")
_CHANGES_IN_PLACE = {"update", "append", "add", "setdefault", "extend", "insert"}
# These travel in another way, or belong to the process.
_NOT_CARRIED = (
    "os.environ",
    "sys.path",
    "sys.modules",
    "matplotlib.rcParams",
    "matplotlib.pyplot.rcParams",
)
_KNOWN_LIBRARIES = {setting.module for setting in SETTINGS.values()}
# Options that a job has its own value of, so they travel only if the notebook has set them.
_READERS = {"torch.set_num_threads": "get_num_threads", "cv2.setNumThreads": "getNumThreads"}

_assigned: set[Place] = set()
_changed_in_place: set[Place] = set()
_called: set[str] = set()


def note_source(source: str, namespace: Namespace) -> None:
    """Call it once the code has run, when its names are bound. It may be called again."""
    if "." not in source and "(" not in source:
        return
    for node in _nodes(source):
        with contextlib.suppress(Exception):  # It may be in a branch that has never run.
            if isinstance(node, ast.Call):
                _note_call(node.func, namespace)
            elif isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                _note_assignment(node, namespace)


def _nodes(source: str) -> Iterator[ast.AST]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        yield node
        match node:
            case ast.Call(
                ast.Attribute(attr="run_cell_magic"),
                [ast.Constant("time" | "capture"), _, ast.Constant(str(body))],
            ):
                yield from _nodes(body)


def _place_of(node: ast.expr, namespace: Namespace) -> Place | None:
    steps: list[Step] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        steps.insert(
            0, node.attr if isinstance(node, ast.Attribute) else (ast.literal_eval(node.slice),)
        )
        node = node.value
    root = namespace.get(node.id) if isinstance(node, ast.Name) else None
    if issubclass(type(root), types.ModuleType):
        module = root.__name__  # type: ignore[union-attr]
    elif issubclass(
        type(root), type | types.FunctionType | types.BuiltinFunctionType
    ) and functions.is_importable(root):
        module, steps = root.__module__, [*root.__qualname__.split("."), *steps]  # type: ignore[union-attr]
    else:
        return None
    return None if is_users_module(module) else (module, tuple(steps))


def _note_assignment(target: ast.expr, namespace: Namespace) -> None:
    place = _place_of(target, namespace)
    if place and not outside.title_of(*place).startswith(_NOT_CARRIED):
        _assigned.add(place)


def _note_call(callee: ast.expr, namespace: Namespace) -> None:
    name = str(getattr(callee, "attr", None) or getattr(callee, "id", ""))
    if not _SETTER.fullmatch(name) or not (place := _place_of(callee, namespace)):
        return
    title, package = outside.title_of(*place), place[0].partition(".")[0]
    function = outside.follow(sys.modules[place[0]], place[1])
    is_known = package in _KNOWN_LIBRARIES or package in (
        "transformers",
        "accelerate",
        "lightning",
        "pytorch_lightning",
        "lightning_fabric",
        "seaborn",
        "IPython",
    )
    if is_known and COVERED_CALLS.fullmatch(name):
        return
    if is_known or not _note_writes_of(function):
        _called.add(title)


def _note_writes_of(function: Any) -> bool:
    """Returns whether the function writes any global of its own module."""
    if type(function) is not types.FunctionType:
        return False
    steps = list(dis.get_instructions(function))
    module = function.__globals__["__name__"]
    assigned = {(module, (step.argval,)) for step in steps if step.opname == "STORE_GLOBAL"}
    changed = set()
    if any(
        step.opname == "STORE_SUBSCR" or step.argval in _CHANGES_IN_PLACE
        for step in steps
        if not isinstance(step.argval, types.CodeType)
    ):
        read = functions.uses_of(function.__code__).globals
        changed = {
            (module, (name,))
            for name in read
            if type(function.__globals__.get(name)) in (dict, list, set)
        }
    _assigned.update(assigned)
    _changed_in_place.update(changed)
    return bool(assigned or changed)


def capture() -> tuple[dict[str, Outside], dict[str, str]]:
    """Also returns why each thing that is not among them is lost."""
    found, losses = {}, {}
    for places, put in ((_assigned, _assign), (_changed_in_place, _refill)):
        for module, steps in sorted(places, key=repr):
            with contextlib.suppress(Exception):
                value = _read(outside.follow(sys.modules[module], steps[:-1]), steps[-1])
                found[outside.title_of(module, steps)] = Outside(
                    module, put, (module, steps, value)
                )
    for title in sorted(_called):
        module = title.partition(".")[0]
        if title in _READERS:
            value = getattr(sys.modules[module], _READERS[title])()
            found[f"{title}()"] = Outside(module, _call, (title, value))
        else:
            losses[f"what {title}() did"] = "it is kept inside that library; call it again"
    return found, losses


def _read(holder: Any, step: Step) -> object:
    if issubclass(type(holder), type) and step in vars(holder):
        return vars(holder)[step]  # As it was assigned, and not bound.
    return outside.follow(holder, [step])


def _assign(root: object, module: str, steps: tuple[Step, ...], value: object) -> None:
    _assigned.add((module, steps))
    outside.assign(root, steps, value)


def _refill(root: object, module: str, steps: tuple[Step, ...], value: Any) -> None:
    _changed_in_place.add((module, steps))
    if (container := outside.follow(root, steps)) is not value:
        outside.refill(container, value)


def _call(module: object, title: str, value: object) -> None:
    _called.add(title)
    getattr(module, title.partition(".")[2])(value)
