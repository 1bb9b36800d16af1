"""The built-in trainer as a child of the job's Python. worker/trainer/driven/session.h has the
requests."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from trainshed.errors import TrainshedError

_LENGTH = struct.Struct("=I")
# Copying pieces under this size together is quicker than a system call for each.
_SMALL_BYTES = 64 * 1024


def _private_bytes(pid: str) -> int:
    """As the worker counts: all resident memory only where its kinds are not told apart."""
    for name, keys in (("smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")), ("status", ("VmRSS:",))):
        with contextlib.suppress(OSError):
            lines = Path("/proc", pid, name).read_text(errors="replace").splitlines()
            if sizes := [int(line.split()[1]) for line in lines if line.startswith(keys)]:
                return 1024 * sum(sizes)
    return 0


def _children(pid: str) -> list[str]:
    found: list[str] = []
    for path in Path("/proc", pid, "task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += path.read_text().split()
    return found


class TrainerProcess:
    """Steps are not answered, so the next batch is made while one runs."""

    # Set by runtime/drive.py: the trainer's path and arguments, and the job's own variables.
    command: ClassVar[list[str]] = []
    environment: ClassVar[dict[str, str]] = {}

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        # Whatever default timeout the user's code has set.
        self._socket.setblocking(True)
        theirs.setblocking(True)
        with theirs:
            self._process = subprocess.Popen(
                self.command, stdin=theirs.fileno(), env=self.environment
            )
        # What the trainer is to keep the whole job within, or 0.
        self.budget = int(self.environment.get("TRAINSHED_HOST_BUDGET_BYTES", 0))
        self.is_capped = "TRAINSHED_HOST_CAP_BYTES" in self.environment

    def close(self) -> None:
        # Forks of this process, such as a loader's workers, keep the socket open.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._process.wait()

    def memory_of_others(self) -> int:
        """What this process holds, with its children other than the trainer."""
        # The C library keeps much of what has been freed. Not every one has this function.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        family = [str(os.getpid())]
        for pid in family:
            family += [child for child in _children(pid) if child != str(self._process.pid)]
        return sum(map(_private_bytes, family))

    def send(self, request: dict[str, Any], arrays: Iterable[Any] = ()) -> None:
        """The arrays are contiguous."""
        text = json.dumps(request).encode()
        pending = bytearray(_LENGTH.pack(len(text)) + text)
        try:
            for array in arrays:
                if len(pending) + array.nbytes < _SMALL_BYTES:
                    pending += array.tobytes()
                    continue
                self._socket.sendall(pending)
                pending.clear()
                self._socket.sendall(array)
            self._socket.sendall(pending)
        except ConnectionError:
            self._fail_likewise()

    def has_answered(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def receive(self) -> Any:
        length = bytearray(_LENGTH.size)
        self.receive_into(length)
        text = bytearray(_LENGTH.unpack(length)[0])
        self.receive_into(text)
        return json.loads(text)

    def receive_into(self, buffer: Any) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            count = 0
            with contextlib.suppress(ConnectionError):
                count = self._socket.recv_into(rest)
            if count == 0:
                self._fail_likewise()
            rest = rest[count:]

    def _fail_likewise(self) -> NoReturn:
        """So that the job is diagnosed and retried as one of the trainer alone would be."""
        if (status := self._process.wait()) < 0:
            with contextlib.suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        raise TrainshedError("the built-in trainer has stopped") from None
