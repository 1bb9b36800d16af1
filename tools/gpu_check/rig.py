"""What a point is given: a server with one idle GPU, and ways to start PyTorch on it."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpu_check.machine import TORCH_JOB, VISIBILITY, Torch
from gpu_check.outcome import GIB, BrokenError, NotApplicableError, require, size
from gpu_check.puppet import SOCKET_VARIABLE, Puppet
from gpu_check.server import Json, Server

T = TypeVar("T")

# With less, PyTorch's contexts alone would upset the points' proportions.
_LEAST_ROOM = 3 * GIB
_RECOVERY_PATIENCE = 15.0
# The kernel gives the first PID namespace this inode on every machine.
_FIRST_PID_NAMESPACE = 0xEFFFFFFC


@dataclass(frozen=True)
class Outsider:
    """A program that uses the GPU and is no job."""

    puppet: Puppet
    process: subprocess.Popen[bytes]


class Rig:
    def __init__(
        self, server: Server, python: str, torch: Torch, gpus: list[Json], flags: Sequence[str]
    ) -> None:
        """`gpus` are those that may be used, as `devices` gave them. `flags` are the server's."""
        self.server = server
        self.python = python
        self.torch = torch
        self.gpus = gpus
        self.kind = torch.kind
        self.gpu_id: str = gpus[0]["id"]
        # Those of the server that do not choose GPUs.
        self.other_flags = tuple(flags)
        self._usual_flags = self.server_flags(1, "--display-jobs", "16")
        self._room: int = gpus[0]["offered_bytes"]
        self._numbers = itertools.count(1)
        self._cleanup = contextlib.ExitStack()

    def server_flags(self, gpu_count: int, *more: str) -> tuple[str, ...]:
        ids = ",".join(gpu["id"] for gpu in self.gpus[:gpu_count])
        return (*self.other_flags, "--gpus", ids, *more)

    def device(self) -> Json:
        """The GPU as `devices` shows it now."""
        return next(gpu for gpu in self.server.gpus() if gpu["id"] == self.gpu_id)

    def hides_processes(self) -> bool:
        """Whether the driver may not know who holds what. Ask while someone holds memory."""
        protections = self.server.json("server", "status")["protections"]
        admitted = any("by process" in one["name"] and not one["active"] for one in protections)
        return admitted or os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE

    def share(self, fraction: float) -> int:
        """That much of what the idle GPU offers. Points scale all their sizes with this."""
        if self.gpus[0]["use_unknown"]:
            raise NotApplicableError("the driver cannot say how much of the GPU is free")
        if self._room < _LEAST_ROOM:
            raise NotApplicableError(
                f"the GPU offers {size(self._room)}, and this takes {size(_LEAST_ROOM)}"
            )
        return int(self._room * fraction)

    def cap(self, fraction: float) -> str:
        return f"--gpu-memory={self.share(fraction)}B"

    def job(
        self,
        *flags: str,
        first: Sequence[str] = (),
        like: Sequence[str] = (),
        through: Sequence[str] = (),
    ) -> Puppet:
        """Submits the script, which carries out the orders in `first` by itself in every attempt.

        It is like no other job, unless they have the same words in `like`. `through` runs Python.
        """
        puppet = self._puppet()
        command = [*through, self.python, TORCH_JOB, *(f"--first={order}" for order in first)]
        command += like or [f"--unlike=job{puppet.socket_name}"]
        variable = f"--env={SOCKET_VARIABLE}={puppet.socket_name}"
        puppet.job_id = self.server.submit(variable, *flags, "--", *command)
        return puppet

    def child_of(self, parent: Puppet) -> Puppet:
        """Another process of the same job, in a session of its own."""
        child = self._puppet()
        child.job_id = parent.job_id
        parent.ask("start_child", child.socket_name)
        return child

    def seeing(self, visibility: dict[str, str]) -> dict[str, str]:
        """The environment, with these in place of the user's own choice of GPUs."""
        env = self.server.env
        return {name: value for name, value in env.items() if name not in VISIBILITY} | visibility

    def outsider(self, **variables: str) -> Outsider:
        scout = self.job("--gpus=1")
        seen = scout.ask("variables", *VISIBILITY, "CUDA_DEVICE_ORDER")
        scout.finish()
        puppet = self._puppet()
        env = self.seeing(seen) | variables | {SOCKET_VARIABLE: puppet.socket_name}
        process = subprocess.Popen(
            [self.python, TORCH_JOB],
            cwd=self.server.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.callback(process.wait, _RECOVERY_PATIENCE)
        self._cleanup.callback(process.kill)
        puppet.check_alive = lambda: require(process.poll() is None, "PyTorch failed by itself")
        return Outsider(puppet, process)

    def unless_it_fails_alone(
        self, job: Puppet, work: Callable[[Puppet], T], **variables: str
    ) -> T:
        """Has the job do the work. A failure is not Trainshed's if it also comes without it."""
        try:
            return work(job)
        except BrokenError as error:
            self.server.end_jobs()
            alone = self.outsider(**variables).puppet
            try:
                work(alone)
            except BrokenError:
                printed = self.server.cli("logs", job.job_id).stderr.strip()[-300:]
                why = f"it fails without Trainshed too: {error}\n{printed}"
                raise NotApplicableError(why.strip()) from None
            raise

    def prepare(self) -> None:
        """Brings back the usual server, and waits for the GPU to be as free as it was."""
        if self.server.flags != self._usual_flags:
            self.server.start(*self._usual_flags)
        # A desktop's use comes and goes, so what is available in the end is taken as it is.
        with contextlib.suppress(BrokenError):
            self.server.until("the GPU to be free", self._is_idle, _RECOVERY_PATIENCE)
        self._room = self.device()["offered_bytes"]

    def clear(self) -> None:
        """Ends all that a point has started."""
        with self._cleanup:
            if self.server.flags is None:
                self.server.start(*self._usual_flags)
            self.server.remove_jobs()

    def _is_idle(self) -> bool:
        device = self.device()
        return bool(device["offered_bytes"] >= 0.97 * self._room and not device["budgeted_bytes"])

    def _puppet(self) -> Puppet:
        puppet = Puppet(self.server, f"{next(self._numbers)}.sock")
        self._cleanup.callback(puppet.close)
        return puppet
