"""A kernel's flags: checked when it is installed, and read again each time that it starts."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainshed import options
from trainshed.errors import InvalidOption
from trainshed.units import parse_duration

# Job flags that mean nothing for a kernel, and why.
_UNUSED = {
    "retries": "a kernel always recovers, and never reruns a cell",
    "idempotency_key": "each kernel is a job of its own",
}


@dataclass(frozen=True)
class Flags:
    server: str | None
    # In seconds. 0: never.
    idle_timeout: float
    lease: float
    # For the notebook's own checkpoints. Saved variables always stay in the job's private folder.
    checkpoint_dir: str | None
    job: dict[str, Any]
    remarks: list[str]


def describe() -> str:
    unused = ("--name", *(options.flag_of(keyword) for keyword in _UNUSED))
    job_flags = [
        line for line in options.describe_flags().splitlines() if line.split()[0] not in unused
    ]
    return "\n".join(
        (
            "kernel flags:",
            "  --idle-timeout DURATION    give the memory back after this long unused (0: never)",
            "  --lease DURATION           sleep once the notebook is gone this long (default 10m)",
            "  --server ADDRESS           the server to use (default: as for any client)",
            "\njob flags:",
            *job_flags,
        )
    )


def parse(argv: Sequence[str]) -> Flags:
    """Raises InvalidOption."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--idle-timeout", default="0")
    parser.add_argument("--lease", default="10m")
    parser.add_argument("--server")
    try:
        own, rest = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise InvalidOption(str(error)) from None
    job = options.parse_flags(rest)
    remarks = [
        f"{options.flag_of(keyword)} has no effect: {why}"
        for keyword, why in _UNUSED.items()
        if job.pop(keyword, None) is not None
    ]
    return Flags(
        server=own.server,
        idle_timeout=_duration("--idle-timeout", own.idle_timeout),
        lease=_duration("--lease", own.lease),
        checkpoint_dir=job.pop("checkpoint_dir", None),
        job=job,
        remarks=remarks,
    )


def _duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except InvalidOption as error:
        raise InvalidOption(f"{flag}: {error}") from None
