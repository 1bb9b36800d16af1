"""A piece of state that no variable names, such as `config.rate` or a logger's handlers.

It travels as a variable under a name that no code can write, so that it goes on sharing objects
with the real variables. On arrival it is taken out of the namespace, and put in its place.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

from trainshed.state import imports
from trainshed.state.errors import describe
from trainshed.state.reduction import Namespace


@dataclass(eq=False)
class Outside:
    """`put(module, *args)` puts it in its place, once that module has been imported."""

    module: str
    put: Callable[..., None]
    args: tuple[Any, ...]
    # An import would make the same again, so it goes only with a variable that shares part of it.
    as_imported: bool = False
    # If none of it can travel that is not worth a word, as the import probably made it.
    perhaps_imported: bool = False
    # It is known to hold work, so it goes even with stand-ins in it, which fail at every use.
    goes_in_part: bool = False


def is_outside(value: object) -> TypeGuard[Outside]:
    return type(value) is Outside


def put_in_place(
    namespace: Namespace, names: Iterable[str], *, imports_now: bool
) -> dict[str, str]:
    """For those of the names that are `Outside`s. Returns why each that failed did."""
    losses = {}
    for name in names:
        if not is_outside(namespace.get(name)):
            continue
        state: Outside = namespace.pop(name)
        # With a holder besides `args` and this call, it has to stay the object that arrived.
        if state.put is update and sys.getrefcount(state.args[-1]) > 2:
            state.put = assign
        try:
            if imports_now or state.module in sys.modules:
                state.put(importlib.import_module(state.module), *state.args)
            else:
                imports.when_imported(state.module, name, functools.partial(_put_late, name, state))
        except Exception as error:
            losses[name] = describe(error)
    return losses


def _put_late(name: str, state: Outside, module: object) -> None:
    try:
        state.put(module, *state.args)
    except Exception as error:
        print(f"trainshed: Not restored: {name} ({describe(error)})", file=sys.stderr)


# An attribute's name, or a key in a tuple of its own.
Step = str | tuple[object]


def follow(root: Any, steps: Iterable[Step]) -> Any:
    for step in steps:
        root = getattr(root, step) if isinstance(step, str) else root[step[0]]
    return root


def assign(root: object, steps: tuple[Step, ...], value: object) -> None:
    holder, last = follow(root, steps[:-1]), steps[-1]
    if isinstance(last, str):
        setattr(holder, last, value)
    else:
        holder[last[0]] = value


def refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def update(root: object, steps: tuple[str, ...], new: object) -> None:
    """Changes the object that the import made, which a default argument or a closure may hold."""
    old = getattr(follow(root, steps[:-1]), steps[-1], None)
    is_plain = type(new).__new__ is object.__new__ and not hasattr(new, "__slots__")
    if type(old) is type(new) and type(new) in (dict, list, set):
        refill(old, new)
    elif type(old) is type(new) and is_plain and hasattr(new, "__dict__"):
        refill(vars(old), vars(new))
    else:
        assign(root, steps, new)


def delete(root: object, steps: tuple[str, ...]) -> None:
    with contextlib.suppress(AttributeError):
        delattr(follow(root, steps[:-1]), steps[-1])


def title_of(module: str, steps: Iterable[Step]) -> str:
    return module + "".join(
        f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in steps
    )
