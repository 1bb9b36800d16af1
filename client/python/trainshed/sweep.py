"""Turns the keywords of `Client.sweep` into a Sweep, which the server expands."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from trainshed.errors import InvalidOption
from trainshed.options import StrPath
from trainshed.rpc.protocol import Message, message_class
from trainshed.units import format_size

Grid = Mapping[str, Iterable[Any]] | Iterable[str] | str
Rows = StrPath | Iterable[Mapping[str, Any]]


def _word(value: Any) -> str:
    return os.fsencode(str(value)).decode(errors="backslashreplace")


def _add_grid(sweep: Message, grid: Grid) -> None:
    if not isinstance(grid, Mapping):
        sweep.typed_grid.extend(map(os.fsencode, [grid] if isinstance(grid, str) else grid))
        return
    for name, values in grid.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise InvalidOption(f"grid: the values of {name} must be a list, such as [{values!r}]")
        sweep.grid.add(name=name, values=map(_word, values))


def _add_rows(sweep: Message, rows: Rows, max_bytes: int) -> None:
    if isinstance(rows, str | os.PathLike):
        sweep.file_name = name = _word(rows)
        try:
            with open(os.path.expanduser(rows), "rb") as file:
                sweep.file = file.read(max_bytes + 1)
        except OSError as error:
            raise InvalidOption(f"cannot read {name}: {error.strerror}") from None
    else:
        sweep.file_name = name = "the rows"
        lines = []
        for row in rows:
            if not isinstance(row, Mapping):
                raise InvalidOption(f"from_: each row must be a dict, and {row!r} is not")
            lines.append(json.dumps({key: _word(value) for key, value in row.items()}))
        sweep.file = "\n".join(lines).encode()
    if len(sweep.file) > max_bytes:
        raise InvalidOption(f"{name} is larger than {format_size(max_bytes)}")


def make_sweep(
    grid: Grid | None, rows: Rows | None, max_parallel: int | None, max_bytes: int
) -> Message:
    if max_parallel is not None and max_parallel not in range(1, 2**31):
        raise InvalidOption(f"max_parallel: {max_parallel!r} is not a number from 1 up")
    sweep = message_class("Sweep")(max_parallel=max_parallel)
    if grid is not None:
        _add_grid(sweep, grid)
    if rows is not None:
        _add_rows(sweep, rows, max_bytes)
    return sweep
