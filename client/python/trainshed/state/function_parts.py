"""What a function remembers between calls: its attributes, its closure and its default values."""

import contextlib
import types

from trainshed.state import outside

_NEVER_CHANGE = (str, bytes, int, float, complex, bool, type(None), tuple)


def parts_of(function: types.FunctionType) -> dict[str, object]:
    """By name, so that each finds its place again when the function has been edited."""
    parts = {n: each for n, each in defaults_of(function).items() if _is_state(each, function)}
    for name, cell in _closure(function).items():
        with contextlib.suppress(ValueError):  # It is not bound.
            parts[name] = cell.cell_contents
    return parts | vars(function)


def defaults_of(function: types.FunctionType) -> dict[str, object]:
    return _defaults(function) | (function.__kwdefaults__ or {})


def is_part(root: object, steps: tuple[str, ...]) -> bool:
    return type(outside.follow(root, steps[:-1])) is types.FunctionType


def put(root: object, steps: tuple[str, ...], value: object) -> None:
    """The last step is the part's name, and the others lead to the function."""
    function, name = outside.follow(root, steps[:-1]), steps[-1]
    if name in (cells := _closure(function)):
        cells[name].cell_contents = value
    elif name in (defaults := _defaults(function)):
        function.__defaults__ = tuple((defaults | {name: value}).values())
    elif name in (function.__kwdefaults__ or ()):
        function.__kwdefaults__[name] = value
    else:
        setattr(function, name, value)


def _is_state(default: object, function: types.FunctionType) -> bool:
    if type(default) is object:
        # A marker has to stay the one that the function compares with, which may be a library's.
        return any(each is default for each in list(function.__globals__.values()))
    return type(default) not in _NEVER_CHANGE


def _defaults(function: types.FunctionType) -> dict[str, object]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False))


def _closure(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
