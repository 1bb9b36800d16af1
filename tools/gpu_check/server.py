"""A private server in a scratch folder, driven through the real CLI."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpu_check.outcome import BrokenError, require

T = TypeVar("T")
Json = dict[str, Any]

# The longest wait for any one thing. A first import of PyTorch from a cold disk has to fit.
PATIENCE = 90.0
_COMMAND_TIMEOUT = 30.0
_POLL_INTERVAL = 0.1
# These would point the CLI at another server, or change what a point measures.
_LEFT_OUT = (
    "TRAINSHED_TOKEN",
    "TRAINSHED_GPUS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PET_MASTER_PORT",
)


def is_live(job: Json) -> bool:
    return job["state"] in ("queued", "running")


def describe(job: Json) -> str:
    return f"job {job['id']} is {job['state']}: {job['wait_reason'] or job['summary']}".rstrip(": ")


class Server:
    """Whatever does not go as asked raises BrokenError. No wait lasts beyond `deadline`."""

    def __init__(self, programs: Path, scratch: Path, deadline: float) -> None:
        self.programs = programs
        self.deadline = deadline
        # Where jobs run.
        self.folder = scratch / "work"
        self.folder.mkdir()
        self._home = scratch / "home"
        self.env = {name: value for name, value in os.environ.items() if name not in _LEFT_OUT}
        # Named outright, or the host's client.conf would send these jobs to its shared server.
        self.env["TRAINSHED_SERVER"] = str(self._home / "server.sock")
        self.env["TRAINSHED_HOME"] = str(self._home)
        # As if its environment were active: `fit` looks for cuBLAS in the first python3.
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        # None while it is stopped.
        self.flags: tuple[str, ...] | None = None

    def cli(
        self, *words: object, check: bool = True, env: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            result = subprocess.run(
                [str(self.programs / "trainshed"), *map(str, words)],
                cwd=self.folder,
                env=env or self.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_COMMAND_TIMEOUT,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BrokenError(str(error)) from None
        require(not check or result.returncode == 0, result.stderr.strip() or "the CLI failed")
        return result

    def json(self, *words: object) -> Any:
        return json.loads(self.cli(*words, "--json").stdout)

    def start(self, *flags: str, env: dict[str, str] | None = None, wait: bool = True) -> None:
        """Replaces the server that is running, if one is. Its jobs go on."""
        self.stop()
        # A start with no flags would take the last one's.
        (self._home / "server.flags").unlink(missing_ok=True)
        self.cli("server", "start", *flags, env=env)
        self.flags = flags
        if wait and not self.gpus():
            # The driver may be slow to start, and this job ends only once the search is over.
            job_id = self.submit("--", "true")
            self.wait(job_id, 2 * PATIENCE)
            self.cli("remove", job_id)

    def stop(self) -> None:
        if self.flags is not None:
            self.flags = None
            self.cli("server", "stop")

    def gpus(self) -> list[Json]:
        return [device for device in self.json("devices") if device["kind"] != "host"]

    def submit(self, *flags_and_command: object) -> str:
        return self.cli("submit", *flags_and_command).stdout.strip()

    def status(self, job_id: str) -> Json:
        job: Json = self.json("status", job_id)
        return job

    def until(self, what: str, found: Callable[[], T | None], patience: float = PATIENCE) -> T:
        """The first true value of `found`."""
        start = time.monotonic()
        while not (value := found()):
            now = time.monotonic()
            require(now < self.deadline, f"the check's time ran out while it waited for {what}")
            require(now < start + patience, f"waited {patience:.0f} s in vain for {what}")
            time.sleep(_POLL_INTERVAL)
        return value

    def wait_for(
        self, job_id: str, what: str, accepts: Callable[[Json], object], patience: float = PATIENCE
    ) -> Json:
        """The job's first status that is accepted. It gives up at once if the job ends without."""

        def accepted() -> Json | None:
            if accepts(job := self.status(job_id)):
                return job
            require(is_live(job), f"waited for {what}, but {describe(job)}")
            return None

        return self.until(what, accepted, patience)

    def wait(self, job_id: str, patience: float = PATIENCE) -> Json:
        return self.wait_for(job_id, f"job {job_id} to end", lambda job: not is_live(job), patience)

    def end_jobs(self) -> None:
        if live := [job["id"] for job in self.json("list") if is_live(job)]:
            self.cli("cancel", "--force", *live, check=False)
            self.cli("wait", *live, check=False)

    def remove_jobs(self) -> None:
        self.end_jobs()
        if jobs := self.json("list"):
            self.cli("remove", "--force", *(job["id"] for job in jobs))

    def evidence(self) -> str:
        """What someone who cannot reach this machine needs, to see why a point failed."""
        parts = [self.cli("devices", check=False).stdout]
        jobs = sorted(
            self.json("list"), key=lambda job: (job["state"] != "failed", not is_live(job))
        )
        for job in jobs[:3]:
            log = self.cli("logs", job["id"], check=False)
            parts.append(self.cli("status", job["id"], check=False).stdout)
            parts += [log.stdout[-500:], log.stderr[-2000:]]
        parts.append((self._home / "server.log").read_text(errors="replace")[-1500:])
        return "\n".join(filter(None, map(str.strip, parts)))
