"""What the pickler, the loader and the rules for each library have in common."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

# What `__reduce__` returns.
Reduction = tuple[Any, ...]
Namespace = dict[str, Any]


class Sender(Protocol):
    """The pickler, as a rule sees it."""

    def span(self, address: int, size: int, alignment: int, owner: object) -> object:
        """Sends memory out of band. The result arrives as a memoryview and `Place.alone`."""

    def copy_off(
        self, owner: object, size: int, read: Callable[[], Iterable[memoryview]]
    ) -> object:
        """Sends a GPU's memory, once for each `owner`, in pieces. It arrives as a span does."""

    def needs_parent(self) -> None:
        """Call it before using a library that a forked child cannot use."""

    def later(self, finish: Callable[[Any, Any], None], target: object, state: object) -> None:
        """Has `finish(target, state)` called once the variable in hand has arrived."""

    def postpone(self, target: object) -> None:
        """Sends `target`'s attributes after the variable in hand, which keeps the stack shallow."""

    def constant(self, value: object) -> None:
        """Says that holding this object does not tie two variables together."""

    def traced(self, forget: Callable[[], None]) -> None:
        """Notes how to drop a graph, which goes on using the variables that it was traced with."""


Rule = Callable[[Sender, Any], Reduction | None]


class _Arriving(threading.local):
    """What the loader and the code that it runs tell each other."""

    def __init__(self) -> None:
        # Whether what was on a GPU may go back there.
        self.uses_gpu = True
        # Whether this is a notebook's state, and not a function's arguments or a checkpoint.
        self.for_notebook = True
        # How the variable in hand differs from what was sent. Each goes after the variable's name.
        self.remarks: list[str] = []

    @contextlib.contextmanager
    def placed(self, *, uses_gpu: bool, for_notebook: bool) -> Iterator[None]:
        before = (self.uses_gpu, self.for_notebook)
        self.uses_gpu, self.for_notebook = uses_gpu, for_notebook
        try:
            yield
        finally:
            self.uses_gpu, self.for_notebook = before


arriving = _Arriving()


class Call:
    """Arrives as `function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduction = (function, args)

    def __reduce__(self) -> Reduction:
        return self._reduction


def from_loader(method: str, *args: object) -> NoReturn:
    """In a pickle, a call of the loader's own method, which the loader puts in this one's place."""
    raise RuntimeError("this pickle needs Trainshed's loader")


def never_changes(sender: Sender, value: object) -> None:
    """The rule for a type that pickles well, and whose instances are immutable."""
    sender.constant(value)


def blank(cls: type) -> object:
    """An instance on which none of its class's code has run."""
    return object.__new__(cls)


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def with_state(
    make: Callable[..., object], args: tuple[Any, ...], state: object, fill: Callable[..., None]
) -> Reduction:
    """Arrives by `fill(make(*args), state)`. Unlike `args`, `state` may lead back to the object."""
    return make, args, state, None, None, fill
