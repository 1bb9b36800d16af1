"""Sizes and durations, as people type and read them."""

import math
import re
from collections.abc import Sequence
from datetime import timedelta

from trainshed.errors import InvalidOption

KIB = 1 << 10
MIB = 1 << 20

Size = str | int
Duration = str | float | timedelta


def _by_spelling(units: dict[str, float]) -> dict[str, float]:
    return {word: scale for words, scale in units.items() for word in words.split()}


_SIZE_UNITS = _by_spelling(
    {"b byte bytes": 1} | {f"{p} {p}b {p}i {p}ib": KIB**n for n, p in enumerate("kmgtp", 1)}
)
_TIME_UNITS = _by_spelling(
    {
        "ms msec": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }
)
_QUANTITY = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*")
_LARGEST_SIZE = 1 << 60
_LONGEST_DURATION = 100 * 365 * 86400


def _quantities(text: str, units: dict[str, float]) -> list[float]:
    """Empty unless the whole text is numbers, each with one of the units."""
    text = text.strip().lower()
    found = []
    position = 0
    while position < len(text):
        match = _QUANTITY.match(text, position)
        if not match or match[2] not in units:
            return []
        found.append(float(match[1]) * units[match[2]])
        position = match.end()
    return found


def _unreadable(value: object, what: str, examples: str) -> InvalidOption:
    bare = re.fullmatch(r"\s*[0-9.]+\s*", str(value))
    problem = "has no unit" if bare else f"is not {what}"
    return InvalidOption(f"{value!r} {problem}; write it like {examples}")


def parse_size(size: Size) -> int:
    """In bytes. An int is bytes already, but one under 1 MiB is taken for a forgotten unit."""
    if isinstance(size, str) and len(parts := _quantities(size, _SIZE_UNITS)) == 1:
        count = parts[0]
    elif isinstance(size, int | float) and size >= MIB:
        count = size
    else:
        raise _unreadable(size, "a size", "512M, 4G or 1.5GiB")
    if count > _LARGEST_SIZE:
        raise InvalidOption(f"{size!r} is too large")
    return math.floor(count + 0.5)


def parse_duration(duration: Duration) -> float:
    """In seconds. A number is seconds already, but text needs a unit."""
    seconds = -1.0
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        # After hours or before seconds, as in 1H30M, it can only be minutes.
        if re.fullmatch(r"[^hsiHSI]*\d\s*M\s*", duration):
            raise InvalidOption(
                f"{duration!r} could mean minutes or months; write it like 3min or 90d"
            )
        if (parts := _quantities(duration, _TIME_UNITS)) or duration.strip() == "0":
            seconds = sum(parts)
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    if seconds < 0 or math.isnan(seconds):
        raise _unreadable(duration, "a duration", "90s, 15m or 1h30m")
    if seconds > _LONGEST_DURATION:
        raise InvalidOption(f"{duration!r} is too long")
    return float(seconds)


def format_size(size: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    while abs(size) >= 1023.5 and len(units) > 1:
        size /= KIB
        del units[0]
    return f"{round(size, 0 if abs(size) >= 100 else 2):g} {units[0]}"


def format_duration(seconds: float) -> str:
    """To the second, in at most two units."""
    whole = max(0, round(seconds))
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{names[0]}" + (f"{rest}{names[1]}" if rest else "")
    return f"{whole}s"


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def list_of(names: Sequence[str], most: int = 12) -> str:
    """As in "a, b and 3 more"."""
    shown = list(names[:most])
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))
