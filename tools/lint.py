"""Runs each linter or formatter on the files that it understands. Started by ./dev."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools import tidy
from tools.tidy import ROOT

_CXX_SUFFIXES = (".c", ".cc", ".h")
_PROTO_BASELINE = "--against=tests/compatibility/protos.binpb"


def _project_files() -> list[Path]:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT
    )
    paths = (ROOT / os.fsdecode(name) for name in listing.split(b"\0"))
    return sorted(filter(Path.is_file, paths))


def _is_shell(file: Path) -> bool:
    with file.open("rb") as content:
        first_line = content.readline(100).strip()
    return file.suffix == ".sh" or (first_line.startswith(b"#!") and first_line.endswith(b"sh"))


def _run(command: Sequence[str], files: Sequence[Path | str]) -> bool:
    return not files or subprocess.run([*command, *files], cwd=ROOT, check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--python", required=True, help="whose packages mypy reads")
    parser.add_argument("--fix", action="store_true", help="only fix formatting")
    parser.add_argument("files", nargs="*", type=Path, help="files or folders; default: all")
    options = parser.parse_args()

    chosen = [path.resolve() for path in options.files] or [ROOT]
    files = [file for file in _project_files() if any(map(file.is_relative_to, chosen))]
    for path in chosen:
        if not any(file.is_relative_to(path) for file in files):
            parser.error(f"{path} is no part of the project")

    cxx = [file for file in files if file.suffix in _CXX_SUFFIXES]
    python = [file for file in files if file.suffix == ".py"]
    # It is installed as a package of its own, and not as a part of `tools`.
    gpu_check = [file for file in python if file.is_relative_to(ROOT / "tools/gpu_check")]
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    typed = [file for file in typed if file not in gpu_check]
    shell = [file for file in files if _is_shell(file)]
    proto = [f"--path={file.relative_to(ROOT)}" for file in files if file.suffix == ".proto"]
    mypy = ["mypy", f"--cache-dir={options.cache}/mypy", f"--python-executable={options.python}"]
    page = [file for file in files if file.suffix in (".js", ".css")]
    biome = [str(ROOT / "dev"), "exec", "biome", "biome", "check"]

    if options.fix:
        passed = {
            "clang-format": _run(["clang-format", "-i"], cxx),
            "ruff check": _run(["ruff", "check", "--quiet", "--select=I", "--fix"], python),
            "ruff format": _run(["ruff", "format", "--quiet"], python),
            "buf format": _run(["buf", "format", "--write", "proto"], proto),
            "biome": _run([*biome, "--write", "--linter-enabled=false"], page),
        }
    else:
        passed = {
            "clang-format": _run(["clang-format", "--dry-run", "--Werror"], cxx),
            "ruff check": _run(["ruff", "check", "--quiet"], python),
            "ruff format": _run(["ruff", "format", "--quiet", "--diff"], python),
            "mypy": _run([*mypy, "--no-error-summary"], typed),
            "mypy on the GPU check": _run(
                ["env", "MYPYPATH=tools", *mypy, "--no-error-summary"], gpu_check
            ),
            "buf lint": _run(["buf", "lint", "proto"], proto),
            "buf format": _run(["buf", "format", "--diff", "--exit-code", "proto"], proto),
            # All of them, since a file that has been removed is a break too.
            "buf breaking": _run(["buf", "breaking", _PROTO_BASELINE], ["proto"] if proto else []),
            "shellcheck": _run(["shellcheck", "-x"], shell),
            "biome": _run([*biome, "--error-on-warnings"], page),
            "clang-tidy": not cxx or tidy.check(cxx, options.cache / "clang-tidy"),
        }
    failed = [name for name, clean in passed.items() if not clean]
    outcome = f"failed: {', '.join(failed)}" if failed else "clean"
    print(f"dev: {len(files)} files, {outcome}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
