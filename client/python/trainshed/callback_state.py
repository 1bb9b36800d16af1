"""What Keras callbacks have noted in a fit: for its next attempt, and for the caller's copies."""

from __future__ import annotations

import contextlib
import csv
import os
import pickle
import types
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from trainshed.runtime.reach import is_users_module, reachable, read_by

_CONTAINERS = (list, dict, set)
# A copy of one of these would be cut off from the model that is being trained.
_LIVE = (keras.Layer, keras.Variable, keras.Optimizer, keras.Metric, keras.callbacks.Callback)


class _Checksum:
    """A file that keeps only the checksum of what is written."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(data).raw(), self.value)


class _DataPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, _LIVE):
            raise pickle.PicklingError
        return id(value) if isinstance(value, type | types.FunctionType) else None


def _checksum_of(value: object) -> int | None:
    """None for what is not data, such as a layer or an open file."""
    checksum = _Checksum()
    try:
        _DataPickler(checksum, protocol=5).dump(value)
    except Exception:
        return None
    return checksum.value


def containers_of(callbacks: Sequence[Any]) -> list[Any]:
    """The lists, dicts and sets that the callbacks' own functions have as globals or closures."""
    roots = [(type(each), *vars(each).values()) for each in callbacks]
    found = {
        id(value): value
        for function in reachable(*roots)
        if type(function) is types.FunctionType and is_users_module(function.__module__)
        for value in read_by(function)
        if isinstance(value, _CONTAINERS)
    }
    return list(found.values())


class Change(NamedTuple):
    # The callback's index and its attribute; or a container's index and None.
    owner: int
    attribute: str | None
    value: Any
    # The object is the one that was there before, so others may refer to it.
    in_place: bool


class CallbackState:
    """The data of some callbacks and containers, compared with what it was when this was made."""

    def __init__(self, callbacks: Sequence[Any], containers: Sequence[Any] = ()) -> None:
        self._callbacks, self._containers = callbacks, containers
        self._before = {place: (value, _checksum_of(value)) for place, value in self._values()}

    def _values(self) -> Iterator[tuple[tuple[int, str | None], Any]]:
        for index, callback in enumerate(self._callbacks):
            yield from (((index, name), value) for name, value in vars(callback).items())
        yield from (((index, None), value) for index, value in enumerate(self._containers))

    def changes(self) -> list[Change]:
        changes = []
        for place, value in self._values():
            old, checksum = self._before.get(place, (None, None))
            if _checksum_of(value) not in (None, checksum):
                changes.append(Change(*place, value, value is old))
        return changes


def apply(changes: Sequence[Change], callbacks: Sequence[Any], containers: Sequence[Any]) -> None:
    for owner, attribute, value, in_place in changes:
        old = containers[owner] if attribute is None else vars(callbacks[owner]).get(attribute)
        if in_place and isinstance(old, list):
            old[:] = value
        elif in_place and isinstance(old, dict | set):
            old.clear()
            old.update(value)
        elif attribute is not None:
            vars(callbacks[owner])[attribute] = value


def read_tables(callbacks: Sequence[Any]) -> dict[int, bytes]:
    """What each CSVLogger has written, by its index. A new attempt would start the file again."""
    return {
        index: Path(each.filename).read_bytes()
        for index, each in enumerate(callbacks)
        if isinstance(each, keras.callbacks.CSVLogger) and os.path.isfile(each.filename)
    }


def restore_tables(tables: dict[int, bytes], callbacks: Sequence[Any]) -> None:
    """For loggers that have opened their files, and have their attributes back."""
    for index, content in tables.items():
        logger = callbacks[index]
        with contextlib.suppress(OSError):
            Path(logger.filename).write_bytes(content)
            logger.csv_file.seek(0, os.SEEK_END)
            # A logger that makes its own writer starts with the header.
            columns = ["epoch", *logger.keys]
            logger.writer = csv.DictWriter(logger.csv_file, columns, delimiter=logger.sep)
