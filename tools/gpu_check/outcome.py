"""How a point of the check ends, and how it words what it measured."""

MIB = 1 << 20
GIB = 1 << 30


class BrokenError(Exception):
    """The promise was not kept."""


class NotApplicableError(Exception):
    """This machine cannot show whether the promise holds."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BrokenError(otherwise)


def size(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"
