"""Turns a command and its options into a JobSpec."""

import os
import posixpath
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainshed.errors import InvalidOption
from trainshed.rpc.protocol import Message, enum_number, message_class
from trainshed.units import MIB

Command = Sequence[str | bytes | os.PathLike[str] | float]
_RESOURCES = range(16)


def words_of(command: Command) -> list[bytes]:
    if isinstance(command, str | bytes | os.PathLike) or not isinstance(command, Iterable):
        raise InvalidOption(
            "a job is a function or a list of words, such as ['python', 'train.py']; "
            f"{command!r} is neither, and no shell will split it"
        )
    words = [os.fsencode(str(w) if isinstance(w, int | float) else w) for w in command]
    if not words:
        raise InvalidOption("the command is empty")
    return words


def duration_fields(seconds: float) -> dict[str, int]:
    whole, micros = divmod(round(seconds * 1e6), 10**6)
    return {"seconds": whole, "nanos": micros * 1000}


def _umask() -> int:
    # Setting it in order to read it would affect the files that other threads create.
    try:
        found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.M)
    except OSError:
        found = None
    if found:
        return int(found[1], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _describe_process(settings: Message) -> None:
    import resource

    settings.nice = os.getpriority(os.PRIO_PROCESS, 0)
    settings.cpus.extend(sorted(os.sched_getaffinity(0)))
    for number in _RESOURCES:
        soft, hard = (limit % 2**64 for limit in resource.getrlimit(number))
        settings.limits.add(resource=number, soft=soft, hard=hard)


def _server_path(keyword: str, path: str, is_local: bool) -> bytes:
    """Links are left as they are: a virtual environment's Python works only by that name."""
    if is_local:
        return os.fsencode(Path(os.path.expanduser(path)).absolute())
    if not posixpath.isabs(path):
        raise InvalidOption(f"{keyword}: {path!r} must be an absolute path on the server")
    return os.fsencode(path)


def _data_path(keyword: str, path: str, is_local: bool) -> bytes:
    """A path, or one that starts with the operator's name for a data folder."""
    is_here = is_local and os.path.lexists(path.partition("/")[0])
    if is_here or path.startswith(("/", ".", "~")) or os.path.isabs(path):
        return _server_path(keyword, path, is_local)
    return os.fsencode(path.removesuffix("/"))


def _add_environment(spec: Message, named: Mapping[str, str | None], is_local: bool) -> None:
    def add(name: str, value: str, inherited: bool) -> None:
        spec.environment.add(name=os.fsencode(name), value=os.fsencode(value), inherited=inherited)

    if is_local:
        spec.umask = _umask()
        # Elsewhere a socket leads to another machine, through a tunnel.
        if sys.platform == "linux":
            _describe_process(spec.process)
        for name, own in dict(os.environ).items():
            if name and name != "TRAINSHED_TOKEN":
                add(name, own, inherited=True)
    for name, value in named.items():
        if value is None and name not in os.environ:
            raise InvalidOption(f"env: {name!r} is not set here; export it, or write NAME=VALUE")
        add(name, os.environ[name] if value is None else value, inherited=False)


def _add_policies(spec: Message, options: Mapping[str, Any]) -> None:
    def duration(keyword: str) -> dict[str, int] | None:
        return duration_fields(options[keyword]) if keyword in options else None

    def policy(**fields: Any) -> dict[str, Any] | None:
        return None if None in fields.values() else fields

    spec.MergeFrom(
        type(spec)(
            timeout=duration("timeout"),
            stop_grace=duration("stop_grace"),
            retry=policy(retries=options.get("retries")),
            hang=policy(timeout=duration("hang_timeout")),
            shrink=policy(settle_time=duration("settle_time")),
        )
    )
    if "memory" in options:
        spec.memory.add(kind=enum_number("DeviceKind", "host"), minimum_bytes=options["memory"])


def _add_gpus(spec: Message, options: Mapping[str, Any]) -> None:
    device = "cpu" if options.get("gpus") == 0 else options.get("device", "auto")
    if device != "auto":
        spec.gpu.kind = enum_number("DeviceKind", "host" if device == "cpu" else device)
    fields = {"gpus": "count", "exclusive": "exclusive", "fallback_cpu": "fallback_cpu"}
    for keyword, field in fields.items():
        if options.get(keyword):
            setattr(spec.gpu, field, options[keyword])
    if size := options.get("gpu_memory"):
        for kind in ("cuda", "hip") if device == "auto" else (device,):
            spec.memory.add(kind=enum_number("DeviceKind", kind), minimum_bytes=size)


def _add_folder(spec: Message, options: Mapping[str, Any], is_local: bool) -> None:
    for server_path, name in options.get("mount", ()):
        path = _data_path("mount", server_path, is_local)
        spec.mounts.add(server_path=path, name=os.fsencode(name))
    for job, name in options.get("input", ()):
        spec.mounts.add(job=job, name=os.fsencode(name))
    if runs_in_place(options, is_local):
        spec.workdir = _data_path("workdir", options.get("workdir") or os.getcwd(), is_local)


def _add_packages(spec: Message, options: Mapping[str, Any]) -> None:
    for requirement in options.get("pip", ()):
        spec.packages.pip.append(requirement)
    for name in options.get("requirements", ()):
        path = os.path.expanduser(name)
        try:
            with open(path, "rb") as file:
                content = file.read(MIB + 1)
        except OSError as error:
            raise InvalidOption(f"requirements: cannot read {name}: {error.strerror}") from None
        if len(content) > MIB:
            raise InvalidOption(f"requirements: {name!r} is larger than 1 MiB")
        place = os.fsencode(Path(os.path.relpath(path)).as_posix())
        spec.packages.requirements.add(path=place, content=content)


def asks_upload(options: Mapping[str, Any]) -> bool:
    return any(options.get(keyword) for keyword in ("upload", "mount", "input"))


def runs_in_place(options: Mapping[str, Any], is_local: bool) -> bool:
    return "workdir" in options or options.get("in_place", is_local and not asks_upload(options))


def wants_upload(options: Mapping[str, Any], is_local: bool) -> bool:
    """A job that neither runs in place nor is uploaded gets an empty private folder."""
    return not runs_in_place(options, is_local) and options.get("upload", True)


def make_spec(command: Sequence[bytes], options: Mapping[str, Any], is_local: bool) -> Message:
    """`options` are from `read_options`. It leaves `upload` and `inputs` to the caller."""
    plain = ("name", "cpus", "priority", "after", "microbatch", "image", "live_code", "notify")
    spec = message_class("JobSpec")(command=command, **{key: options.get(key) for key in plain})
    spec.preemptible = options.get("preemptible", False)
    spec.nodes = options.get("nodes", 0)
    spec.checkpoint_dir = os.fsencode(options.get("checkpoint_dir", ""))
    if python := options.get("python"):
        is_path = "/" in python or (is_local and Path(python, "bin/python").exists())
        spec.python = _server_path("python", python, is_local) if is_path else os.fsencode(python)
    _add_environment(spec, options.get("env", {}), is_local)
    _add_policies(spec, options)
    _add_gpus(spec, options)
    _add_packages(spec, options)
    _add_folder(spec, options, is_local)
    return spec
