"""Lays a new environment over the packages of the Python that runs this.

    python layer.py before|after ENVIRONMENT

uv sees only what is in the environment itself, and would install a second PyTorch for any package
that needs one. So `before` puts there a stand-in for each package that this Python has: its
metadata, and no code. uv keeps those that will do, and replaces the others. `after` removes the
stand-ins that are left, and makes the packages that they stood for importable.

It keeps to old syntax, as it runs in whichever Python the job chose.
"""

from __future__ import annotations

import re
import shutil
import site
import sys
from importlib import metadata
from pathlib import Path

_INSTALLER = "trainshed-stand-in"
# A shell line that is also a Python string, since a first line cannot hold every path.
_PROGRAM = """#!/bin/sh
'''exec' "$(dirname -- "$0")/python" "$0" "$@"
' '''
import sys
from {module} import {first}
if __name__ == "__main__":
    sys.exit({function}())
"""


def _own_folders() -> list[str]:
    known = [*site.getsitepackages(), site.getusersitepackages()]
    names = ("site-packages", "dist-packages")
    return [entry for entry in sys.path[1:] if entry in known or Path(entry).name in names]


def _own_packages() -> dict[str, metadata.Distribution]:
    """By the name of each one's stand-in."""
    first: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions(path=_own_folders()):
        # What an interrupted install leaves has no metadata, or a name with a tilde.
        if _metadata_of(package) and re.match(r"[A-Za-z0-9]", package.metadata["Name"] or ""):
            first.setdefault(re.sub(r"[-_.]+", "_", package.metadata["Name"]).lower(), package)
    # uv refuses an environment with a version that it cannot read.
    version = r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9.]+)?"
    return {
        f"{name}-{package.version}.dist-info": package
        for name, package in first.items()
        if re.fullmatch(version, package.version or "")
    }


def _metadata_of(package: metadata.Distribution) -> str:
    return package.read_text("METADATA") or package.read_text("PKG-INFO") or ""


def _put_stand_ins(packages: Path) -> None:
    for name, package in _own_packages().items():
        files = {"METADATA": _metadata_of(package), "INSTALLER": _INSTALLER, "RECORD": ""}
        files["RECORD"] = "".join(f"{name}/{file},,\n" for file in files)
        (packages / name).mkdir()
        for file, text in files.items():
            (packages / name / file).write_text(text, encoding="utf-8")


def _add_programs(package: metadata.Distribution, folder: Path) -> None:
    """Those that it came with, such as torchrun, would start the Python without the additions."""
    for point in package.entry_points:
        target = re.match(r"([\w.]+)\s*:\s*([\w.]+)", point.value)
        program = folder / Path(point.name).name
        if point.group == "console_scripts" and target and not program.exists():
            module, function = target.groups()
            first = function.partition(".")[0]
            program.write_text(_PROGRAM.format(module=module, first=first, function=function))
            program.chmod(0o755)


def _replace_stand_ins(packages: Path, programs: Path) -> None:
    for name, package in _own_packages().items():
        installer = packages / name / "INSTALLER"
        if installer.exists() and installer.read_text() == _INSTALLER:
            shutil.rmtree(packages / name)
            _add_programs(package, programs)
    # Named to be read last, so that the additions come first on the path.
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in _own_folders()]
    (packages / "zz_trainshed_below.pth").write_text("".join(lines))


def main() -> None:
    step, environment = sys.argv[1], Path(sys.argv[2])
    [packages] = environment.glob("lib/*/site-packages")
    if step == "before":
        _put_stand_ins(packages)
    else:
        _replace_stand_ins(packages, environment / "bin")


if __name__ == "__main__":
    main()
