"""What a command in a job gets as its piped input."""

import ctypes
import os
import select
import socket
import stat
import sys
import threading
from typing import Protocol

from trainshed.units import MIB

# The job gets one piece for each round trip.
_PIECE = MIB
_STOP_CHECK = 0.05


class Input(Protocol):
    """It is looked at without being taken, so what the job never reads is left for others."""

    taken: int

    def peek(self, stop: threading.Event) -> tuple[bytes, bool] | None:
        """What follows the part that has been taken, and whether that is all. None at `stop`."""

    def take_up_to(self, offset: int) -> None: ...


class BytesInput:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.taken = 0

    def peek(self, stop: threading.Event) -> tuple[bytes, bool] | None:
        end = self.taken + _PIECE
        return None if stop.is_set() else (self._data[self.taken : end], end >= len(self._data))

    def take_up_to(self, offset: int) -> None:
        self.taken = max(self.taken, offset)


def is_piped() -> bool:
    """False if standard input is empty by its nature, or a terminal."""
    try:
        info = os.fstat(0)
        # nohup leaves an input that can only be written to.
        os.read(0, 0)
    except OSError:
        return False
    return not os.isatty(0) and not os.path.samestat(info, os.stat(os.devnull))


def wait_for_input(stop: threading.Event) -> bool:
    while not stop.is_set():
        # Windows can wait only for sockets, so there the read itself waits.
        if sys.platform == "win32" or select.select([0], [], [], _STOP_CHECK)[0]:
            return True
    return False


class OwnInput:
    """This process's standard input."""

    def __init__(self) -> None:
        self.taken = 0
        # What cannot be looked at has been read already: a device, and off Linux a pipe.
        self._read_ahead = b""

    def peek(self, stop: threading.Event) -> tuple[bytes, bool] | None:
        if self._read_ahead:
            return self._read_ahead, False
        if not wait_for_input(stop):
            return None
        info = os.fstat(0)
        if stat.S_ISREG(info.st_mode):
            start = os.lseek(0, 0, os.SEEK_CUR)
            data = os.read(0, _PIECE)
            os.lseek(0, start, os.SEEK_SET)
            return data, not data or start + len(data) == info.st_size
        if stat.S_ISFIFO(info.st_mode) and sys.platform == "linux":
            data = _copy_pipe()
        elif stat.S_ISSOCK(info.st_mode):
            with socket.socket(fileno=os.dup(0)) as source:
                data = source.recv(_PIECE, socket.MSG_PEEK)
        else:
            data = self._read_ahead = os.read(0, _PIECE)
        return data, not data

    def take_up_to(self, offset: int) -> None:
        count = max(0, min(offset - self.taken, _PIECE))
        self.taken += count
        if self._read_ahead:
            self._read_ahead = self._read_ahead[count:]
            return
        while count and (unwanted := os.read(0, count)):
            count -= len(unwanted)


def _copy_pipe() -> bytes:
    reader, writer = os.pipe()
    try:
        size = ctypes.CDLL(None, use_errno=True).tee(0, writer, ctypes.c_size_t(_PIECE), 0)
        if size < 0:
            raise OSError(ctypes.get_errno(), "cannot read standard input")
        return os.read(reader, size)
    finally:
        os.close(reader)
        os.close(writer)
