"""A piece of state that no variable names, such as `config.rate` or a logger's handlers.

It travels as a variable under a name that no code can write, so that it goes on sharing objects
with the real variables. On arrival it is taken out of the namespace, and put in its place.
"""

import contextlib
import functools
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

from trainshed.state import imports, small_values
from trainshed.state.errors import describe
from trainshed.state.reduction import Namespace


@dataclass(eq=False)
class Outside:
    """`put(module, *args)` puts it in its place, once that module has been imported."""

    module: str
    put: Callable[..., None]
    args: tuple[Any, ...]
    # Of its last argument as the module's import made it, if it is still that object.
    digest_at_import: bytes | None = None
    # If none of it can travel that is not worth a word, as the import probably made it.
    perhaps_imported: bool = False
    # It is known to hold work, so it goes even with stand-ins in it, which fail at every use.
    goes_in_part: bool = False

    @property
    def as_imported(self) -> bool:
        """Then it goes only with a variable that shares part of it. This pickles it."""
        now = self.digest_at_import and small_values.pickled(self.args[-1])
        return bool(now and now.digest == self.digest_at_import)


# By module, the places that have been changed or put in place. One that gets its imported value
# back is still a change to whoever holds the other.
touched: dict[str, set[Any]] = defaultdict(set)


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
                _put(state, importlib.import_module(state.module))
            else:
                imports.when_imported(state.module, name, functools.partial(_put_late, name, state))
        except Exception as error:
            losses[name] = describe(error)
    return losses


def _put(state: Outside, module: object) -> None:
    state.put(module, *state.args)
    touched[state.module].add(state.args[0])


def _put_late(name: str, state: Outside, module: object) -> None:
    try:
        _put(state, module)
    except Exception as error:
        print(f"trainshed: Not restored: {name} ({describe(error)})", file=sys.stderr)


# An attribute's name, a key in a tuple of its own, or `CALL`, which is one with no arguments.
Step = str | tuple[object, ...]
CALL = ()


def follow(root: Any, steps: Iterable[Step]) -> Any:
    for step in steps:
        if isinstance(step, str):
            root = getattr(root, step)
        else:
            root = root() if step == CALL else root[step[0]]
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
        f".{step}" if isinstance(step, str) else "()" if step == CALL else f"[{step[0]!r}]"
        for step in steps
    )
