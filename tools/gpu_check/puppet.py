"""Gives orders to `jobs/torch_job.py`, one at a time, so that a point decides what happens when."""

import contextlib
import json
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from gpu_check.outcome import BrokenError, require
from gpu_check.server import Json, Server, describe, is_live

SOCKET_VARIABLE = "GPU_CHECK_SOCKET"


class Puppet:
    """One process of the script, or of each attempt in turn. It calls in on a socket of its own."""

    def __init__(self, server: Server, socket_name: str) -> None:
        self.socket_name = socket_name
        # Empty for a program that is no job.
        self.job_id = ""
        self.check_alive: Callable[[], None] = self._check_job
        self._server = server
        self._line: socket.socket | None = None
        self._received = b""
        self._listener = socket.socket(socket.AF_UNIX)
        folder = os.open(server.folder, os.O_PATH)
        try:
            # The folder's own path may be too long for an address.
            self._listener.bind(f"/proc/self/fd/{folder}/{socket_name}")
        finally:
            os.close(folder)
        self._listener.listen()

    def has_called(self) -> bool:
        """Whether a process that has done its first orders is waiting for more."""
        if self._line and _is_readable(self._line) and not self._line.recv(1, socket.MSG_PEEK):
            self._hang_up()
        if not self._line and _is_readable(self._listener):
            self._line = self._listener.accept()[0]
        return self._line is not None

    def ready(self) -> None:
        def called() -> bool:
            if self.has_called():
                return True
            self.check_alive()
            return False

        self._server.until(f"{self._name} to start", called)

    def send(self, order: str, *arguments: object) -> None:
        self.ready()
        assert self._line
        self._line.sendall(json.dumps([order, *arguments]).encode() + b"\n")

    def has_answered(self) -> bool:
        """It may also have died."""
        return self._line is None or _is_readable(self._line)

    def answer(self) -> Any:
        while not self._received.endswith(b"\n"):
            self._server.until(f"{self._name} to answer", self.has_answered)
            chunk = b""
            with contextlib.suppress(ConnectionError):
                chunk = self._line.recv(1 << 16) if self._line else b""
            if not chunk:
                raise BrokenError(f"{self._name} ended instead of answering")
            self._received += chunk
        text, self._received = self._received, b""
        return json.loads(text)

    def ask(self, order: str, *arguments: object) -> Any:
        self.send(order, *arguments)
        return self.answer()

    def take(self, count: float) -> bool:
        """Allocates and keeps GPU memory. False if PyTorch raised OutOfMemoryError."""
        return bool(self.ask("try_to_take", int(count)))

    def status(self) -> Json:
        return self._server.status(self.job_id)

    def gpu(self) -> Json:
        """The latest attempt's use of its first GPU."""
        attempts = (job := self.status())["attempts"]
        require(attempts and attempts[-1]["devices"], f"no GPU was given: {describe(job)}")
        use: Json = attempts[-1]["devices"][0]
        return use

    def dismiss(self) -> None:
        """Lets the process exit with 0."""
        self.ready()
        self._hang_up()

    def finish(self) -> Json:
        """Requires that the job then succeeds, and in its first attempt."""
        self.dismiss()
        job = self._server.wait(self.job_id)
        causes = [attempt["cause"] for attempt in job["attempts"]]
        require(causes == ["none"], f"the attempts of job {job['id']} ended as {causes}")
        return job

    def close(self) -> None:
        self._hang_up()
        self._listener.close()
        (self._server.folder / self.socket_name).unlink()

    @property
    def _name(self) -> str:
        return f"job {self.job_id}" if self.job_id else "a program beside the server"

    def _check_job(self) -> None:
        job = self.status()
        require(is_live(job), describe(job))

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
        self._line, self._received = None, b""


def _is_readable(source: socket.socket) -> bool:
    return bool(select.select([source], [], [], 0)[0])
