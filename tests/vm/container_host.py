"""A Debian guest with Docker, containerd and runc, none of them started."""

import os
import platform
import shlex
import shutil
import socket
import tarfile
from collections.abc import Iterable
from pathlib import Path

import pytest

from harness import GIB, TIMEOUT, dev
from machine import Machine

# An emulated guest takes tens of times as long as its host.
PATIENCE = 5 * TIMEOUT
MARKS = [
    pytest.mark.full,
    pytest.mark.release_only,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        os.geteuid() != 0 or platform.freedesktop_os_release()["ID"] != "debian",
        reason="the guest is made by Debian's debootstrap, which needs root",
    ),
]
ADDRESS = "10.0.2.15"
# Where the guest reaches the ports of `outward`.
OUTSIDE = "10.0.2.100"

MEMORY_MIB = 4096
# A second disk, through which files get in: the serial port is far too slow for them. It is no
# NVMe disk, since Linux numbers those in the order in which they happen to answer.
_INBOX = "/dev/vda"
_START = (
    "mount -t devtmpfs dev /dev; modprobe --all virtio_pci virtio_blk; "
    f"until [ -b {_INBOX} ]; do :; done; tar -xf {_INBOX}; exec /init"
)
_KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 mitigations=off root=/dev/nvme0n1 rw rootwait"


def _reserve_port() -> socket.socket:
    """While it is open no other test is given its port, but QEMU can listen there."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class ContainerHost(Machine):
    """Its network leads to the test's own loopback ports, and nowhere else.

    The test reaches the guest's `inward` ports at `address_of`. The guest reaches each address in
    `outward` at OUTSIDE, on the port that is its key.
    """

    def __init__(
        self, folder: Path, inward: Iterable[int] = (), outward: dict[int, str] | None = None
    ) -> None:
        parts = Path(dev("data", "container-host"))
        self._inbox = folder / "inbox"
        with tarfile.open(self._inbox, "w") as archive:
            archive.add(Path(__file__).with_name("container_host_init.sh"), "init")
            archive.add(Path(__file__).with_name("serve.sh"), "serve.sh")
        os.truncate(self._inbox, 4 * GIB)
        self._holders = {port: _reserve_port() for port in inward}
        self._daemons: list[str] = []
        busybox = next(Path(dev("data", "vm")).glob("**/bin/busybox"))
        network = ["user", "id=net", "restrict=on", "ipv6=off"]
        network += [f"hostfwd=tcp:{self.address_of(port)}-{ADDRESS}:{port}" for port in inward]
        network += [
            f"guestfwd=tcp:{OUTSIDE}:{port}-cmd:{busybox} nc {address.replace(':', ' ')}"
            for port, address in (outward or {}).items()
        ]
        disk = "format=raw,if=none,cache=unsafe"
        options = [
            # Emulated, the wider vector instructions are slower than the plain ones.
            ("-cpu", "Westmere"),
            ("-m", MEMORY_MIB),
            ("-kernel", parts / "vmlinuz"),
            ("-append", f'{_KERNEL_FLAGS} init=/bin/sh -- -c "{_START}"'),
            ("-drive", f"id=root,file={parts}/disk,snapshot=on,{disk}"),
            ("-drive", f"id=inbox,file={self._inbox},{disk}"),
            ("-device", "nvme,drive=root,serial=root"),
            ("-device", "virtio-blk-pci,drive=inbox"),
            ("-netdev", ",".join(network)),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        super().__init__(folder, options, PATIENCE + TIMEOUT)

    def address_of(self, port: int) -> str:
        return f"127.0.0.1:{self._holders[port].getsockname()[1]}"

    def pipe(self, file: Path, command: str) -> str:
        """Runs a command in the guest, with one of the host's files as its input."""
        with file.open("rb") as source, self._inbox.open("r+b") as inbox:
            shutil.copyfileobj(source, inbox)
        # The guest may still have the last file in its cache.
        self.run(f"blockdev --flushbufs {_INBOX}")
        return self.run(f"head -c {file.stat().st_size} {_INBOX} | {command}")

    def install(self, file: Path, path: str) -> None:
        self.pipe(file, f"install -D /proc/self/fd/0 {path}")

    def write(self, path: str, text: str) -> None:
        self.run(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} >{path}")

    def start(self, program: str, flags: str = "") -> None:
        self._daemons.append(program)
        self.run(f"setsid {program} {flags} >/var/log/{program}.log 2>&1 &")

    def wait_until(self, condition: str) -> None:
        loop = f"until {condition}; do sleep 1; done >/dev/null 2>&1"
        status, _ = self.attempt(f"timeout {PATIENCE:g} sh -c {shlex.quote(loop)}")
        assert status == 0, f"it never held: {condition}\n{self.logs()}"

    def logs(self) -> str:
        """The last lines of each program that `start` started."""
        return self.run(f"cd /var/log; tail -vn 30 {' '.join(f'{p}.log' for p in self._daemons)}")

    def close(self) -> None:
        super().close()
        for holder in self._holders.values():
            holder.close()
        self._inbox.unlink()
