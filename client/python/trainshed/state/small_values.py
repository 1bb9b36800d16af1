"""Pickles a value by itself, to tell later whether its content has changed."""

import hashlib
import time
from typing import NamedTuple

from trainshed.state import mapping
from trainshed.state.parcel import Arrival, Parcel
from trainshed.state.pickler import Pickler
from trainshed.state.reduction import Namespace
from trainshed.state.trip import Trip

_MOST_SECONDS = 0.02
_MOST_BYTES = 1 << 20
_NAME = "value"


class Pickled(NamedTuple):
    digest: bytes
    parts: list[bytes]
    # Whether all of it could travel.
    whole: bool


class _TooLarge(BaseException):
    """Not an `Exception`, so that it is not taken for a fault of the value in hand."""


def pickled(value: object) -> Pickled | None:
    """None if it is too large to compare."""
    deadline = time.monotonic() + _MOST_SECONDS

    def tick() -> None:
        if time.monotonic() > deadline:
            raise _TooLarge

    # As a child would, so that nothing is read from a GPU.
    pickler = Pickler(None, Trip(tick, in_child=True))
    try:
        pickler.add(_NAME, value)
    except (_TooLarge, Exception):
        return None
    if sum(span.size for span in pickler.spans) > _MOST_BYTES:
        return None
    parts = list(map(bytes, Parcel.of([_NAME], pickler).parts))
    return Pickled(hashlib.sha256(b"".join(parts)).digest(), parts, not pickler.left_behind)


def load(parts: list[bytes]) -> object:
    loaded: Namespace = {}
    Arrival(loaded).load(Parcel([_NAME], list(map(mapping.private_copy, parts))))
    return loaded[_NAME]
