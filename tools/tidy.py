"""Runs clang-tidy, skipping files that were clean before with the very same inputs."""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/release"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)
# The last holds the stand-ins for the GPU vendors' headers.
_INCLUDE_FOLDERS = (ROOT, BUILD / "proto", ROOT / "tests/trainer/gpu/host/include")
_DATABASE = BUILD / "tidy"
_COMMAND = [
    "clang-tidy",
    f"-p={_DATABASE}",
    "--quiet",
    # The flags are GCC's, and GCC is the judge of its own warnings.
    "--extra-arg=-w",
]


@functools.cache
def _direct_includes(file: Path) -> set[Path]:
    names = map(os.fsdecode, _INCLUDE.findall(file.read_bytes()))
    candidates = (base / name for name in names for base in (file.parent, *_INCLUDE_FOLDERS))
    return {path.resolve() for path in candidates if path.is_file()}


@functools.cache
def _inputs(source: Path) -> frozenset[Path]:
    """The file and each header of ours that it may include. The toolchain's path pins the rest."""
    found = {source}
    pending = [source]
    while pending:
        new = _direct_includes(pending.pop()) - found
        found |= new
        pending.extend(new)
    return frozenset(found)


def _fingerprint(source: Path, compile_command: str) -> str:
    # Without the checkout's path, so that a new clone finds the results of an old one.
    settings = f"{sys.prefix} {_COMMAND} {compile_command}".replace(str(ROOT), "")
    digest = hashlib.sha256(settings.encode())
    configs = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    for path in sorted([*_inputs(source), *filter(Path.exists, configs)]):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _check_source(source: Path, compile_command: str, cache: Path) -> bool:
    stamp = cache / _fingerprint(source, compile_command)
    if stamp.exists():
        return True
    result = subprocess.run([*_COMMAND, source], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def _write_database() -> dict[Path, str]:
    """The build compiles files in batches. This gives each file the command of its batch."""
    entries = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        compiled = Path(entry["file"])
        flags = entry["command"].rpartition(" -o ")[0]
        for source in _direct_includes(compiled) if compiled.parent.name == "Unity" else {compiled}:
            command = f"{flags} -c {shlex.quote(str(source))}"
            entries.append({"directory": str(BUILD), "file": str(source), "command": command})
    _DATABASE.mkdir(exist_ok=True)
    (_DATABASE / "compile_commands.json").write_text(json.dumps(entries))
    return {Path(entry["file"]): entry["command"] for entry in entries}


def check(files: list[Path], cache: Path) -> bool:
    """A header is checked through a source file that includes it."""
    # Also brings compile_commands.json up to date.
    if subprocess.run([ROOT / "dev", "build", "generated_headers"], check=False).returncode != 0:
        return False
    commands = _write_database()
    built = [source for source in commands if not source.is_relative_to(BUILD)]

    all_built = True
    sources = set(files) & set(built)
    for file in sorted(set(files) - sources):
        users = [source for source in built if file in _inputs(source)]
        if not users:
            print(f"{file}: error: no target compiles this file", flush=True)
            all_built = False
        elif sources.isdisjoint(users):
            sources.add(min(users, key=lambda source: len(_inputs(source))))

    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(lambda s: _check_source(s, commands[s], cache), sorted(sources)))
    return all_built and all(clean)
