"""The machine that a soak breaks: a server under a supervisor, its disk, and its processes."""

import contextlib
import ctypes
import dataclasses
import json
import os
import re
import subprocess
import threading
import time
from pathlib import Path

from harness import BIN, GIB, MIB, ROOT, TIMEOUT
from private_mounts import MountedShed
from soak_plan import GPU_MEMORY, HOST_MEMORY

# Small, as the cards and their jobs are.
GPU_CONTEXT = 128 * MIB
SOAK_JOB = ROOT / "build/release/tests/soak_job"
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
# Not what the leak checker says when a fault strikes its process in the middle of a check.
_REPORT = re.compile(r"ERROR: \w+Sanitizer|Sanitizer:? CHECK failed|DEADLYSIGNAL|: runtime error: ")
_syscall = ctypes.CDLL(None).syscall


class History:
    """One file of JSON lines that jobs, clients and faults all append to.

    So whatever a line tells of happened before the next line was written.
    """

    def __init__(self, path):
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        Path(f"{path}.locks").mkdir()

    def note(self, by, event, **fields):
        line = json.dumps({"by": by, "event": event, "time": time.time(), **fields})
        os.write(self._file, line.encode() + b"\n")

    def close(self):
        os.close(self._file)


@dataclasses.dataclass(frozen=True)
class Process:
    pid: int
    started: int
    # "warden", "supervisor", "job", "daemon", "probe", or "spare" for whatever is kept ready.
    role: str
    # Both are None for the last two.
    job: str | None
    attempt: int | None

    def signal(self, number):
        """False if the process has gone. It never reaches another that has taken the PID."""
        pidfd = _syscall(_PIDFD_OPEN, self.pid, 0)
        if pidfd < 0:
            return False
        with os.fdopen(pidfd), contextlib.suppress(OSError):
            if _stat(self.pid).started == self.started:
                return _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, None, 0) == 0
        return False


@dataclasses.dataclass
class _Stat:
    name: str
    dead: bool
    parent: int
    threads: int
    started: int
    # A sanitizer's helper is a clone, and tells nobody of its end.
    forked: bool


def _stat(pid):
    with open(f"/proc/{pid}/stat", errors="replace") as file:
        head, _, tail = file.read().rpartition(")")
    words = tail.split()
    numbers = (int(words[index]) for index in (1, 17, 19))
    return _Stat(head.partition("(")[2], words[0] in "ZX", *numbers, words[35] != "0")


def _spool_of(pid):
    """The job and attempt whose FIFO a process holds. See base/spool_layout.h."""
    with contextlib.suppress(OSError):
        if match := re.search(r"/spools/(\d+)\.(\d+)/alive", os.readlink(f"/proc/{pid}/fd/3")):
            return match[1], int(match[2])
    return None


def _identify(pid, stats, spools):
    """A worker is known by its spool alone, whoever started it and however."""
    stat, spool = stats[pid], spools[pid]
    parent = stats.get(stat.parent)
    if stat.name.startswith("soak_"):
        variables = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        job = re.search(rb"\0TRAINSHED_JOB_ID=(\d+)", variables)
        attempt = re.search(rb"\0TRAINSHED_ATTEMPT=(\d+)", variables)
        return job and attempt and (stat.name[5:], job[1].decode(), int(attempt[1]))
    if stat.name.startswith("trainshed-gpu"):
        is_probe = b"gpu-probe" in Path(f"/proc/{pid}/cmdline").read_bytes()
        return ("probe", None, None) if is_probe else None
    if not stat.name.startswith("trainshed-work"):
        return None
    below_worker = spools.get(stat.parent)
    if below_worker and (spool != below_worker or parent.threads > 1):
        return None  # A job, between its fork and its exec.
    if not spool:
        return "spare", None, None
    return "supervisor" if below_worker or stat.threads > 1 else "warden", *spool


class Rig(MountedShed):
    """Its state folder is a small tmpfs, and the free memory that it sees is a file."""

    def __init__(self, folder, gpus):
        self.history = History(folder / "history.jsonl")
        self.gpus = gpus
        self.cards = [
            gpus.add("nvidia", GPU_MEMORY, context=GPU_CONTEXT, free_delay_ms=100, parking="works"),
            gpus.add("amd", GPU_MEMORY, context=GPU_CONTEXT),
        ]
        self._meminfo = folder / "meminfo"
        self._meminfo.touch()
        self.show_free_memory()
        super().__init__(
            folder,
            'mount -t tmpfs -o size=192m,mode=700 tmpfs "$TRAINSHED_HOME"; '
            f"mount --bind '{self._meminfo}' /proc/meminfo",
        )
        self._namespace = os.readlink(f"/proc/{self._holder.pid}/ns/mnt")
        # With a server named, no client starts one, so each start and each death is seen here.
        self.env |= gpus.env | {"TRAINSHED_GPUS": "all"}
        self.socket = self.outside(self.home / "server.sock")
        self.client_env = self.env | {"TRAINSHED_SERVER": str(self.home / "server.sock")}
        self.server = None
        self.downtime = 0
        self._log = folder / "server.log"
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep_server)
        self._keeper.start()

    def show_free_memory(self, size=3 * GIB):
        with open(self._meminfo, "r+") as file:
            file.write(f"MemTotal: {4 * GIB >> 10} kB\nMemAvailable: {size >> 10:10} kB\n")

    def _keep_server(self):
        flags = [f"--host-memory={HOST_MEMORY}B", f"--headroom={128 * MIB}B"]
        flags += ["--max-running=16", "--park-timeout=4s", f"--sysfs={self.gpus.sysfs}"]
        command = [*self._command(())[:-1], BIN / "trainshed-server", *flags]
        while not self._closing.is_set():
            with open(self._log, "ab") as log:
                self.server = server = subprocess.Popen(
                    command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            status = server.wait()
            self.history.note("rig", "server exited", pid=server.pid, status=status)
            self._closing.wait(max(self.downtime, 0.05))

    def server_log(self):
        return self._log.read_text(errors="replace")[-20_000:]

    def sanitizer_reports(self):
        """With those of any process that was not told where to put them."""
        texts = [*super().sanitizer_reports(), self._log.read_text(errors="replace")]
        return [text[found.start() :][:10_000] for text in texts if (found := _REPORT.search(text))]

    def processes(self):
        """This rig's workers, probes and jobs, as the kernel shows them."""
        stats = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError, IndexError):
                stat = _stat(pid)
                if stat.name.startswith(("trainshed-", "soak_")) and self._owns(pid, stat):
                    stats[pid] = stat
        spools = {pid: _spool_of(pid) for pid in stats}
        found = []
        for pid, stat in stats.items():
            with contextlib.suppress(OSError):
                if known := _identify(pid, stats, spools):
                    found.append(Process(pid, stat.started, *known))
        return found

    def _owns(self, pid, stat):
        alive = stat.forked and not stat.dead
        return alive and os.readlink(f"/proc/{pid}/ns/mnt") == self._namespace

    def close(self):
        """Stops the server as a service manager would, so that a sanitizer can report leaks."""
        self._closing.set()
        self.close_clients()
        deadline = time.monotonic() + TIMEOUT
        while self._keeper.is_alive():
            if server := self.server:
                self.history.note("fault", "stop server", pid=server.pid)
                server.terminate() if time.monotonic() < deadline else server.kill()
            self._keeper.join(1)
        self._holder.communicate()
        self.history.close()
