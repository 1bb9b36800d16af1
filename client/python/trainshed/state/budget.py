"""Keeps saving within the job's memory. For Linux."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# For the job's other processes, and for what is counted a little late.
_MARGIN_BYTES = 48 << 20
# A fork that pickles an object copies its page, and gives it an entry in a table.
_FORK_BYTES_PER_BLOCK = 110
_PR_SET_NAME = 15


def own_bytes() -> int:
    """This process's memory that no file backs."""
    _, resident, of_files, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


def room(*, can_grow: bool = True) -> int | None:
    """What this process may still take. None if the budget has no cap, and `can_grow`."""
    cap = os.environ.get("TRAINSHED_HOST_CAP_BYTES")
    if not cap and not can_grow:
        with contextlib.suppress(KeyError, OSError):
            cap = Path(os.environ["TRAINSHED_CHANNEL"]).with_name("budget").read_text()
    return max(0, int(cap) - own_bytes() - _MARGIN_BYTES) if cap else None


def fits_a_fork() -> bool:
    """Whether there is room for a forked child to go through all the objects."""
    left = room()
    return left is None or left > sys.getallocatedblocks() * _FORK_BYTES_PER_BLOCK


@contextlib.contextmanager
def within_room(*, can_grow: bool) -> Iterator[None]:
    """Meanwhile, taking more than the room raises MemoryError, where it would end the job."""
    import resource  # Windows lacks it, and has no use for snapshots.

    before = resource.getrlimit(resource.RLIMIT_DATA)
    found = re.search(rb"VmData:\s*(\d+)", Path("/proc/self/status").read_bytes())
    if (
        (left := room(can_grow=can_grow)) is not None
        and found
        and before[0] == resource.RLIM_INFINITY
    ):
        # Small values are worth half of the margin.
        limit = int(found[1]) * 1024 + left + _MARGIN_BYTES // 2
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def name_process(name: str) -> None:
    """When memory is short, the worker ends "trainshed-spare" and "trainshed-saver" first."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
