"""A QEMU guest with no network, whose cgroups the tests are free to change."""

import re
import shutil
import subprocess
from pathlib import Path

from harness import HOG, TIMEOUT, dev
from machine import Machine

MEMORY_MIB = 3072
DISK_BYTES = 2 << 30


def _make_initramfs(parts: Path, folder: Path) -> Path:
    root = folder / "root"
    tree = root / "opt/trainshed"
    dev("install", tree)
    # The host's C library is all that the installed tree lacks.
    programs = [
        path for path in (tree / "bin").iterdir() if path.read_bytes().startswith(b"\x7fELF")
    ]
    needed = subprocess.check_output(["ldd", *programs], text=True)
    libraries = set(map(Path, re.findall(r"(/\S+) \(0x", needed)))
    files = {str(path)[1:]: path for path in libraries if not path.is_relative_to(tree)}
    busybox = next(parts.glob("**/bin/busybox"))
    here = Path(__file__).parent
    files |= {"init": here / "init.sh", "serve.sh": here / "serve.sh"}
    files |= {"bin/busybox": busybox, "bin/hog": HOG}
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nalice:x:1000:1000::/tmp:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nalice:x:1000:\n")

    pack = 'chmod -R a+rX . && find . | "$0" cpio -o -H newc -R 0:0 > ../initramfs'
    subprocess.run(["sh", "-c", pack, busybox], cwd=root, check=True)
    return folder / "initramfs"


class Guest(Machine):
    """Debian's kernel and busybox, with Trainshed installed and a user named alice."""

    def __init__(self, folder: Path) -> None:
        parts = Path(dev("data", "vm"))
        with (folder / "disk").open("wb") as disk:
            disk.truncate(DISK_BYTES)
        options = [
            ("-cpu", "max"),
            ("-m", MEMORY_MIB),
            ("-nic", "none"),
            ("-kernel", parts / "vmlinuz"),
            ("-initrd", _make_initramfs(parts, folder)),
            ("-append", "console=ttyS0 quiet panic=-1"),
            ("-drive", f"id=disk,file={disk.name},format=raw,if=none,cache=unsafe"),
            ("-device", "nvme,drive=disk,serial=disk"),
        ]
        super().__init__(folder, options, 2 * TIMEOUT)
