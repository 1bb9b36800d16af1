"""Files as private, writable memory. Nothing written to it reaches the files."""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainshed.state.memory import view_of

# Less is read instead, as a process may have only about 65,000 mappings.
_MAP_FROM_BYTES = 1 << 20
_MAP_FIXED = 0x10  # The same on Linux, macOS and the BSDs.


class _Private(bytearray):
    """A type of its own, since arrays over a user's `bytearray` travel as views of that."""


class _Region:
    """Address space that is given back once no view refers to it."""

    def __init__(self, size: int) -> None:
        self.address = _map(None, size, mmap.MAP_ANON, -1)
        release: Any = weakref.finalize(self, _libc().munmap, self.address, size)
        release.atexit = False  # Arrays may still be read while Python exits.


def private_copy(content: bytes | memoryview) -> memoryview:
    return memoryview(_Private(content))


def map_files(paths: Sequence[Path], size: int) -> memoryview:
    """The files end to end. Each but the last must be a whole number of pages long.

    The files may be removed afterwards, but never changed.
    """
    sizes = [path.stat().st_size for path in paths]
    if sum(sizes) != size:
        raise OSError(f"{paths[0]} is damaged: {sum(sizes)} bytes are stored, not {size}")
    # Python's own mmap cannot join files, and holds a descriptor open for each.
    region = _Region(size) if size >= _MAP_FROM_BYTES and os.name == "posix" else None
    view = view_of(region.address, size, region) if region else memoryview(_Private(size))
    offset = 0
    for path, length in zip(paths, sizes, strict=True):
        with path.open("rb") as file:
            if region:
                _map(region.address + offset, length, _MAP_FIXED, file.fileno())
            else:
                file.readinto(view[offset : offset + length])
        offset += length
    return view


def shared_ranges(apart_from_folder: str) -> list[range]:
    """The writable addresses that a forked child would go on sharing with this process."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" rw-s " in line]
    if apart_from_folder:
        lines = [line for line in lines if os.fsencode(f" {apart_from_folder}/") not in line]
    bounds = (line.split()[0].split(b"-") for line in lines)
    return [range(int(start, 16), int(end, 16)) for start, end in bounds]


def _map(address: int | None, size: int, flags: int, descriptor: int) -> int:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    mapped: int = _libc().mmap(address, size, protection, mmap.MAP_PRIVATE | flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes: {os.strerror(code)}")
    return mapped


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    number, pointer, size = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [pointer, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    return libc
