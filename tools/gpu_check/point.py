"""What a point of the check is."""

from collections.abc import Callable

from gpu_check.rig import Rig

# Its docstring is the promise. It passes by returning what it measured, and need not clean up.
Point = Callable[[Rig], str]


def name_of(point: Point) -> str:
    return f"{point.__module__.rpartition('.')[2]}.{point.__name__}"


def promise_of(point: Point) -> str:
    return " ".join((point.__doc__ or "").split())
