"""A QEMU process, and the shell that serve.sh offers in it."""

import base64
import os
import re
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path

from harness import dev

Option = tuple[str, object]


def _kvm_is_usable() -> bool:
    # Some virtual machines have the device without the CPU's support, and a guest stalls there.
    supported = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(supported) and os.access("/dev/kvm", os.R_OK | os.W_OK)


class Machine:
    """`options` are QEMU's. No script may take longer than `patience`, in seconds."""

    def __init__(self, folder: Path, options: Iterable[Option], patience: float) -> None:
        parts = Path(dev("data", "vm"))
        self.console = folder / "console.log"
        ours, theirs = socket.socketpair()
        options = [
            ("-L", parts / "usr/share/qemu"),
            ("-L", parts / "usr/share/seabios"),
            ("-accel", "kvm" if _kvm_is_usable() else "tcg"),
            ("-smp", 2),
            ("-display", "none"),
            ("-serial", f"file:{self.console}"),
            ("-chardev", f"socket,id=shell,fd={theirs.fileno()}"),
            ("-serial", "chardev:shell"),
            *options,
        ]
        env = {
            "LD_LIBRARY_PATH": f"{parts}/usr/lib/x86_64-linux-gnu:{parts}/lib/x86_64-linux-gnu",
            "QEMU_MODULE_DIR": f"{parts}/usr/lib/x86_64-linux-gnu/qemu",
            # Where QEMU keeps the changes to a disk that has `snapshot=on`.
            "TMPDIR": str(folder),
        }
        words = [str(word) for option in options for word in option]
        with ours, theirs:
            self._qemu = subprocess.Popen(
                [parts / "usr/bin/qemu-system-x86_64", "-nodefaults", "-no-reboot", *words],
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
            ours.settimeout(patience)
            self._shell = ours.makefile("rwb")

    def wait_for_boot(self) -> None:
        assert self._shell.readline() == b"ready\n", self.console.read_text(errors="replace")

    def attempt(self, script: str) -> tuple[int, str]:
        """Runs a script as root. Returns its exit status, and its stdout and stderr together."""
        self._shell.write(base64.b64encode(script.encode()) + b"\n")
        self._shell.flush()
        answer = self._shell.readline()
        assert answer, f"the guest is gone:\n{self.console.read_text(errors='replace')}"
        status, _, output = answer.partition(b" ")
        return int(status), base64.b64decode(output).decode(errors="replace").strip()

    def run(self, script: str) -> str:
        status, output = self.attempt(script)
        assert status == 0, f"{script}\nexited with {status}:\n{output}"
        return output

    def close(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._shell.close()
