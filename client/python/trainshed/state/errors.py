"""What goes wrong when values leave their process, and what stands for one that cannot."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import NoReturn


class CannotTravel(Exception):  # noqa: N818
    """Some values cannot be sent to another process. `reasons` says why, by name."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(dict(reasons))
        self.reasons = dict(reasons)

    def __str__(self) -> str:
        return "\n".join(f"`{name}` cannot travel: {why}" for name, why in self.reasons.items())


class Refusal(Exception):  # noqa: N818
    """Raised for an object that would arrive wrong. Its text is a noun phrase: "an open file"."""


class CopyError(OSError):
    """The disk or the GPU has failed. That is no fault of the value in hand, so all work stops."""


class NeedsParent(Exception):  # noqa: N818
    """A forked child has met an object that only its parent can read."""


class StayedBehindError(RuntimeError):
    """An `Absent` was used."""


class Absent:
    """Takes the place of an object that stayed behind. Every use of it raises."""

    __slots__ = ("absent_key", "absent_what")

    def __init__(self, key: str, what: str) -> None:
        self.absent_key = key
        self.absent_what = what

    def __repr__(self) -> str:
        return f"<stayed behind: {self.absent_what}>"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise StayedBehindError(f"this was {self.absent_what}, which stayed in another process")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Probes for protocols, such as IPython's `_repr_html_`.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __iter__ = __next__ = __len__ = __getitem__ = __enter__ = _refuse
    __exit__ = __setitem__ = _refuse


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """The user may have made them errors. `catch_warnings` would have each shown once more."""
    filters = warnings.filters
    warnings.filters = [("ignore", None, Warning, None, 0)]
    try:
        yield
    finally:
        warnings.filters = filters


def describe(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
