"""Runs a module of this very package as a job, though its Python has nothing of ours installed."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from trainshed.errors import InvalidOption, PythonMismatch
from trainshed.files.content import Content
from trainshed.rpc.protocol import Message
from trainshed.runtime import bootstrap

# Among a job's inputs. The worker adds it to PYTHONPATH, and by its name a diagnosis knows that
# these frames are not the user's.
PACKAGES = ".trainshed/site-packages"
THIS_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_LAUNCH = (
    "import os, sys; "
    f"sys.path.insert(0, os.environ['TRAINSHED_INPUT_DIR'] + '/{PACKAGES}'); "
    "import trainshed_bootstrap; trainshed_bootstrap.main()"
)
_ASK_VERSION = "import sys; print(list(sys.version_info[:2]))"
_PROBE_TIMEOUT = 60


def _sources(folder: Any, path: str) -> Iterator[tuple[str, bytes]]:
    for child in folder.iterdir():
        if child.is_dir():
            yield from _sources(child, f"{path}/{child.name}")
        elif child.name.endswith((".py", ".binpb")):
            yield f"{path}/{child.name}", child.read_bytes()


@functools.cache
def shipped_packages() -> dict[str, Content]:
    """Read once, so that an upgrade under a running notebook cannot mix two versions."""
    files: dict[str, bytes] = {}
    for package in ("trainshed", "cloudpickle"):
        if importlib.util.find_spec(package):
            files.update(_sources(resources.files(package), f"{PACKAGES}/{package}"))
    files[f"{PACKAGES}/trainshed_bootstrap.py"] = files[
        f"{PACKAGES}/trainshed/runtime/bootstrap.py"
    ]
    return {path: Content.of(data) for path, data in files.items()}


def module_command(module: str, args: Sequence[str], version: str) -> list[bytes]:
    """The worker puts the job's Python in the place of "python3"."""
    return [os.fsencode(word) for word in ("python3", "-c", _LAUNCH, version, module, *args)]


def runs_module(spec: Message) -> bool:
    """Such a job exchanges pickles with this process, so the server's copy of us will not do."""
    return list(spec.command[1:3]) == [b"-c", _LAUNCH.encode()]


def _environment_of(spec: Message) -> dict[str, str]:
    return {os.fsdecode(entry.name): os.fsdecode(entry.value) for entry in spec.environment}


def _find_python(spec: Message) -> str:
    """As the worker of a local server will."""
    name = os.fsdecode(spec.python)
    candidates = (name, f"{name}/bin/python", f"{name}/python") if os.path.isabs(name) else (name,)
    for candidate in candidates:
        if found := shutil.which(candidate, path=_environment_of(spec).get("PATH")):
            return found
    raise InvalidOption(f"python: there is no Python {'at' if '/' in name else 'named'} {name!r}")


def ask_local_python(spec: Message, source: str, *args: str, folder: Path | None = None) -> Any:
    """Runs `source` as the job would be run, and returns the JSON on its last line."""
    python = _find_python(spec)
    try:
        answer = subprocess.run(
            [python, "-c", source, *args],
            env=_environment_of(spec),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InvalidOption(f"python: cannot run {python}: {error}") from None
    try:
        return json.loads(answer.stdout.splitlines()[-1])
    except (ValueError, IndexError):
        said = answer.stderr.decode(errors="replace").strip()[-500:] or "it printed no answer"
        raise InvalidOption(f"python: {python} is not a working Python: {said}") from None


def check_local_python(spec: Message, version: str) -> None:
    if spec.python == os.fsencode(sys.executable):
        return
    found = tuple(ask_local_python(spec, _ASK_VERSION))
    if mismatch := bootstrap.find_mismatch(version, found, _find_python(spec)):
        raise PythonMismatch(mismatch)
