"""One container: a process tree in user, mount and PID namespaces, which bubblewrap makes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import TIMEOUT

# What every image has. On most hosts all but the first are links into it.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_UNRECLAIMABLE = re.compile(rb"Rss(?:Anon|Shmem):\s*(\d+)")


@dataclass(frozen=True)
class Image:
    # The host's file or folder for each path in the container.
    files: dict[str, Path]
    env: dict[str, str]
    entrypoint: list[str]
    user: int


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = True


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]
    folder: str
    hostname: str
    uid: int
    gid: int
    mounts: list[Mount]
    read_only_root: bool
    # As in Network.
    enter: tuple[str, ...]

    def has_program(self) -> bool:
        """Whether the command names a file in one of the mounts."""
        program = Path(self.command[0])
        return any(
            (mount.source / program.relative_to(mount.target)).is_file()
            for mount in self.mounts
            if program.is_relative_to(mount.target)
        )


class Container:
    """The command is PID 1, so the rest die with it, and it gets only signals that it handles."""

    def __init__(self, launch: Launch, log: Path) -> None:
        self._env = launch.env
        reading, writing = os.pipe()
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*launch.enter, "bwrap", "--json-status-fd", str(writing), *_arguments(launch)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
            )
        os.close(writing)
        self._reports = os.fdopen(reading)
        self._pid = json.loads(self._reports.readline() or "{}").get("child-pid")
        # Whether the command was ever run. Known once `exit_code` is.
        self.started = False

    def exit_code(self) -> int | None:
        if self._process.poll() is not None and not self._reports.closed:
            with self._reports:
                self.started = "exit-code" in self._reports.read()
        return self._process.returncode

    def send(self, number: signal.Signals) -> None:
        if self._pid is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def memory_bytes(self) -> int:
        total = 0
        proc = f"/proc/{self._pid}/root/proc"
        with contextlib.suppress(OSError):
            # Until it has changed its root, that is the whole cluster's.
            if os.stat(proc).st_dev == os.stat("/proc").st_dev:
                return 0
            for pid in filter(str.isdigit, os.listdir(proc)):
                with contextlib.suppress(OSError), open(f"{proc}/{pid}/status", "rb") as status:
                    total += 1024 * sum(map(int, _UNRECLAIMABLE.findall(status.read())))
        return total

    def exec(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        enter = "--user --mount --pid --uts --root --wd --preserve-credentials"
        return subprocess.run(
            [shutil.which("nsenter"), f"--target={self._pid}", *enter.split(), *command],
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
            check=False,
        )


def _arguments(launch: Launch) -> list[str]:
    words = ["--unshare-user", "--unshare-pid", "--unshare-uts", "--as-pid-1", "--new-session"]
    words += ["--cap-drop", "ALL", "--uid", launch.uid, "--gid", launch.gid]
    words += ["--hostname", launch.hostname]
    for path in _SYSTEM:
        is_link = os.path.islink(path)
        words += (
            ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind-try", path, path]
        )
    words += ["--proc", "/proc", "--dev", "/dev", "--size", "67108864", "--tmpfs", "/dev/shm"]
    words += [
        "--ro-bind",
        "/sys",
        "/sys",
        "--tmpfs",
        "/sys/fs/cgroup",
        "--perms",
        "1777",
        "--dir",
        "/tmp",
    ]
    # A folder comes before what is mounted inside it.
    for mount in sorted(launch.mounts, key=lambda mount: len(Path(mount.target).parts)):
        words += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
    words += ["--dir", launch.folder, "--chdir", launch.folder]
    if launch.read_only_root:
        words += ["--remount-ro", "/"]
    words.append("--clearenv")
    for name, value in launch.env.items():
        words += ["--setenv", name, value]
    return [*map(str, words), "--", *launch.command]
