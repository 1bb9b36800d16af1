"""Builds and runs container images with buildah, which needs no daemon, in a store of its own."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, TIMEOUT, Json, dev

_BASE = "localhost/base"
# What pip needs to reach its index from this host.
_HOST_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pip.conf")
_HOST_VARIABLES = ("PIP_INDEX_URL", "PIP_CERT")
# A container's first process ends all the others. Each has a loopback, and no other network.
_UNSHARE = "unshare --net --pid --mount-proc --fork --kill-child"
_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


class Store:
    """It starts with one image, a Debian from debootstrap, and pulls none."""

    def __init__(self, folder: Path) -> None:
        policy = folder / "policy.json"
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self._policy = f"--signature-policy={policy}"
        program = Path(dev("exec", "image", "sh", "-c", "command -v buildah"))
        helpers = next(program.parents[1].glob("**/netavark")).parent
        settings = folder / "containers.conf"
        # By default it would raise these, which not every root may do.
        kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
        limits = ["{}={}:{}".format(name, *resource.getrlimit(n)) for name, n in kinds.items()]
        settings.write_text(
            f"[containers]\ndefault_ulimits={json.dumps(limits)}\n"
            f'[engine]\nhelper_binaries_dir=["{helpers}"]\n'
            f'[network]\nnetwork_config_dir="{folder}/networks"\n'
        )
        self.command = [
            shutil.which("env"),
            f"CONTAINERS_CONF={settings}",
            str(program),
            f"--root={folder}/root",
            f"--runroot={folder}/run",
            "--storage-driver=vfs",
        ]
        base = self.buildah("from", self._policy, "scratch")
        self.buildah("add", base, Path(dev("data", "debian")) / "root", "/")
        for file in filter(os.path.exists, _HOST_FILES):
            self.buildah("add", base, file, file)
        variables = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
        variables["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.buildah("config", *(f"--env={k}={v}" for k, v in variables.items()), base)
        self.buildah("commit", self._policy, "--rm", "--format=docker", base, _BASE)

    def buildah(self, *args: object) -> str:
        command = [*self.command, *map(str, args)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout.strip()

    def build(self, name: str, tree: Path, *flags: str) -> "Image":
        self.buildah(
            "build",
            self._policy,
            "--isolation=chroot",
            "--format=docker",
            "--pull=never",
            f"--file={ROOT}/deploy/Dockerfile",
            f"--build-arg=BASE={_BASE}",
            f"--build-arg=BUILDER={_BASE}",
            f"--build-context=tree={tree}",
            f"--tag={name}",
            *flags,
            ROOT,
        )
        config = json.loads(self.buildah("inspect", "--type=image", name))["Docker"]["config"]
        return Image(self, self.buildah("from", self._policy, "--pull=never", name), config)


class Image:
    def __init__(self, store: Store, files: str, config: Json) -> None:
        self.config = config
        self._store = store
        self._files = files

    def command(self, volumes: dict[Path, str], user: str, *words: object) -> list[str]:
        mounts = [f"--volume={source}:{target}" for source, target in volumes.items()]
        run = ["run", "--isolation=chroot", f"--user={user}", *mounts, self._files, "--"]
        return [*self._store.command, *run, *map(str, words)]


class Container:
    """As `docker run` starts it: the image's entry point, and its command unless one is given."""

    def __init__(
        self, image: Image, volumes: dict[Path, str], log: Path, *command: str, user: str = ""
    ) -> None:
        self._user = user or image.config["User"]
        self._image = image
        self._volumes = volumes
        self._log = log
        words = [*image.config["Entrypoint"], *(command or image.config["Cmd"])]
        loopback = [sys.executable, "-c", _RAISE_LOOPBACK]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*_UNSHARE.split(), *loopback, *image.command(volumes, self._user, *words)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def in_its_network(self) -> list[str]:
        """Goes before one of the host's commands."""
        return ["nsenter", f"--target={self._process.pid}", "--net"]

    def attempt(self, *words: object) -> subprocess.CompletedProcess[str]:
        """As `docker exec`."""
        return subprocess.run(
            [*self.in_its_network, *self._image.command(self._volumes, self._user, *words)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )

    def exec(self, *words: object) -> str:
        result = self.attempt(*words)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def passes(self, health_check: list[str]) -> bool:
        assert self._process.poll() is None, self._log.read_text(errors="replace")
        own_network = os.readlink("/proc/self/ns/net")
        if os.readlink(f"/proc/{self._process.pid}/ns/net") == own_network:
            return False
        kind, *words = health_check
        assert kind == "CMD"
        return self.attempt(*words).returncode == 0

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
