"""A job's options: the keywords of `Client.submit`, and the flags that stand for them."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from trainshed.errors import InvalidOption
from trainshed.files.folder import is_relative_path
from trainshed.units import Duration, Size, parse_duration, parse_size

StrPath = str | os.PathLike[str]
_INT32 = range(-(2**31), 2**31)


class HasId(Protocol):
    """A `Job`, or its status."""

    @property
    def id(self) -> str: ...


class Options(TypedDict, total=False):
    """The job flags as keywords. None is the same as leaving one out."""

    name: str | None
    memory: Size | None
    gpu_memory: Size | None
    device: str | None
    gpus: int | None
    exclusive: bool | None
    fallback_cpu: bool | None
    nodes: int | None
    cpus: int | None
    retries: int | None
    timeout: Duration | None
    hang_timeout: Duration | None
    stop_grace: Duration | None
    checkpoint_dir: StrPath | None
    microbatch: int | None
    priority: int | None
    preemptible: bool | None
    after: HasId | str | Iterable[HasId | str] | None
    input: str | Iterable[str] | Mapping[str, HasId | str] | None
    env: Mapping[str, StrPath | float | None] | Iterable[str] | None
    python: StrPath | None
    requirements: StrPath | Iterable[StrPath] | None
    pip: str | Iterable[str] | None
    image: str | None
    in_place: bool | None
    upload: bool | None
    live_code: bool | None
    workdir: StrPath | None
    mount: str | Iterable[str] | None
    settle_time: Duration | None
    notify: str | None
    idempotency_key: str | None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidOption(f"{value!r} is not text")
    return os.fsencode(value).decode(errors="backslashreplace")


def _path(value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidOption(f"{value!r} is not a path")
    if not (path := os.fsdecode(value)):
        raise InvalidOption("the path is empty")
    return path


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidOption(f"{value!r} is neither True nor False")
    return value


def _integer(minimum: int = _INT32.start) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = _INT32.stop
        if number not in _INT32 or isinstance(value, bool):
            raise InvalidOption(f"{value!r} is not a whole number in range")
        if number < minimum:
            raise InvalidOption(f"{value!r} is less than {minimum}")
        return number

    return read


def _memory(value: Any) -> int:
    if not (size := parse_size(value)):
        raise InvalidOption(f"{value!r} is no memory at all")
    return size


def _device(value: Any) -> str:
    word = str(value).strip().lower()  # A torch.device is welcome too.
    if word in ("auto", "cpu", "cuda", "hip", "rocm"):
        return "hip" if word == "rocm" else word
    hint = "; the server chooses which GPU" if any(map(str.isdigit, word)) else ""
    hint = "; for a GPU of either kind, write --gpus 1" if word == "gpu" else hint
    raise InvalidOption(f"{str(value)!r} is not auto, cpu, cuda or hip{hint}")


def _gpu_count(value: Any) -> int:
    if isinstance(value, list | tuple) or "," in str(value):
        raise InvalidOption(
            f"{value!r} is a list; write how many GPUs, and the server chooses which"
        )
    return _integer(0)(value)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _job_ids(value: Any) -> list[str]:
    ids = [getattr(job, "id", job) for job in _several(value)]
    return [_text(str(job_id) if isinstance(job_id, int) else job_id) for job_id in ids]


def _variables(value: Any) -> dict[str, str | None]:
    """None stands for the caller's own value."""
    pairs = list(value.items()) if isinstance(value, Mapping) else []
    for entry in () if isinstance(value, Mapping) else _several(value):
        name, equals, text = str(entry).partition("=")
        pairs.append((name, text if equals else None))
    variables: dict[str, str | None] = {}
    for name, given in pairs:
        # No value is shown, since it may be a secret.
        if not name or not isinstance(name, str) or "=" in name:
            raise InvalidOption("a variable needs a name, with no '=' in it")
        if isinstance(given, str | bytes | os.PathLike):
            variables[name] = os.fsdecode(given)
        elif given is None or isinstance(given, int | float):
            variables[name] = None if given is None else str(given)
        else:
            raise InvalidOption(f"the value of {name} is a {type(given).__name__}, not text")
    return variables


def _mounts(
    value: Any, form: str = "SERVER_PATH:NAME, such as /data/imagenet:data"
) -> list[tuple[str, str]]:
    mounts = []
    for mount in _several(value):
        server_path, _, name = _path(mount).rpartition(":")
        if not server_path or not name:
            raise InvalidOption(f"{mount!r} is not {form}")
        name = name.removeprefix("./").removesuffix("/")
        if not is_relative_path(name):
            raise InvalidOption(f"the name {name!r} could leave the job's folder")
        mounts.append((server_path, name))
    return mounts


def _inputs(value: Any) -> list[tuple[str, str]]:
    if isinstance(value, Mapping):
        value = [f"{_job_ids(job)[0]}:{name}" for name, job in value.items()]
    return _mounts(value, "ID:NAME, such as 7:data")


def _url(value: Any) -> str:
    # It is not shown, since it may be a secret.
    if not isinstance(value, str) or not value.strip().lower().startswith(("http://", "https://")):
        raise InvalidOption("the URL must be like https://HOST/PATH")
    return value


def _each(read: Callable[[Any], str]) -> Callable[[Any], list[str]]:
    return lambda value: [read(one) for one in _several(value)]


@dataclass(frozen=True)
class _Option:
    read: Callable[[Any], Any]
    # Empty for a flag that takes no value.
    placeholder: str
    help: str
    repeatable: bool = False


_OPTIONS = {
    "name": _Option(_text, "NAME", "a label for the job"),
    "memory": _Option(_memory, "SIZE", "a hard cap, such as 4G (default: a budget that grows)"),
    "gpu_memory": _Option(_memory, "SIZE", "the same for each of its GPUs"),
    "device": _Option(_device, "KIND", "auto, cpu, cuda or hip (default: a GPU if there is one)"),
    "gpus": _Option(_gpu_count, "N", "how many GPUs, all at once or none (0: the CPU)"),
    "exclusive": _Option(_switch, "", "share its GPUs with no other job"),
    "fallback_cpu": _Option(_switch, "", "run on the CPU if no GPU could take it or run it"),
    "nodes": _Option(_integer(1), "N", "on Kubernetes: N nodes at once, each with these budgets"),
    "cpus": _Option(_integer(0), "N", "CPUs to reserve, and the size of the job's thread pools"),
    "retries": _Option(_integer(0), "N", "crashes to retry with no progress between (default 3)"),
    "timeout": _Option(parse_duration, "DURATION", "running time allowed over all attempts"),
    "hang_timeout": _Option(parse_duration, "DURATION", "silence that is a hang (0: never)"),
    "stop_grace": _Option(parse_duration, "DURATION", "time from SIGTERM to SIGKILL (default 10s)"),
    "checkpoint_dir": _Option(_path, "PATH", "where the script already saves"),
    "microbatch": _Option(_integer(1), "N", "the first TRAINSHED_MICROBATCH"),
    "priority": _Option(_integer(), "N", "higher starts first (default 0)"),
    "preemptible": _Option(_switch, "", "make way for urgent jobs, at no cost in retries"),
    "after": _Option(_job_ids, "ID", "start only once this job has succeeded", True),
    "input": _Option(_inputs, "ID:NAME", "show that job's results, read-only, as NAME", True),
    "env": _Option(_variables, "NAME[=VALUE]", "set a variable, or pass on your own value", True),
    "python": _Option(
        _path, "NAME|PATH", "a Python or its environment, or the server's name for one"
    ),
    "requirements": _Option(_each(_path), "FILE", "add the packages that this file lists", True),
    "pip": _Option(_each(_text), "SPEC", "add a package, such as 'timm>=1'", True),
    "image": _Option(_text, "IMAGE", "the container image to run in, on Kubernetes"),
    "in_place": _Option(_switch, "", "run in this folder (the default with a local server)"),
    "upload": _Option(_switch, "", "run in a private copy of this folder"),
    "live_code": _Option(_switch, "", "in place: read the code as it is, and not as submitted"),
    "workdir": _Option(_path, "SERVER_PATH", "run in place in another folder, or a named one"),
    "mount": _Option(_mounts, "SERVER_PATH:NAME", "link data into the private copy", True),
    "settle_time": _Option(parse_duration, "DURATION", "when a first-run budget may shrink"),
    "notify": _Option(_url, "URL", "post how the job ended there, as Slack and ntfy take it"),
    "idempotency_key": _Option(_text, "KEY", "repeating a submit with it gives the same job"),
}


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _unknown(kind: str, name: str, known: Sequence[str]) -> InvalidOption:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
    return InvalidOption(f"{name} is not a job {kind}; {hint}")


def _check_gpu_options(values: Mapping[str, Any], spell: Callable[[str], str]) -> None:
    device, gpus = values.get("device"), values.get("gpus")
    demands = [f"{spell('device')} {device}"] if device in ("cuda", "hip") else []
    demands += [spell(key) for key in ("gpus", "gpu_memory", "exclusive") if values.get(key)]
    if demands and (gpus == 0 or device == "cpu"):
        denial = f"{spell('gpus')} 0" if gpus == 0 else f"{spell('device')} cpu"
        raise InvalidOption(
            f"{denial} gives a job no GPU, so it cannot be combined with {demands[0]}"
        )


def takes_no_value(flag: str) -> bool:
    return any(flag == flag_of(key) and not option.placeholder for key, option in _OPTIONS.items())


def read_options(options: Mapping[str, Any], spell: Callable[[str], str] = str) -> dict[str, Any]:
    """Checks options, and returns those that are set: sizes in bytes, durations in seconds."""
    values = {}
    for keyword, value in options.items():
        if keyword not in _OPTIONS:
            raise _unknown("option", keyword, list(_OPTIONS))
        try:
            if value is not None:
                values[keyword] = _OPTIONS[keyword].read(value)
        except InvalidOption as error:
            raise InvalidOption(f"{spell(keyword)}: {error}") from None
    private = [keyword for keyword in ("upload", "mount", "input") if values.get(keyword)]
    in_place = [keyword for keyword in ("in_place", "workdir") if values.get(keyword)]
    if private and in_place:
        raise InvalidOption(
            f"{spell(private[0])} gives a job a private folder, so it cannot be combined with "
            f"{spell(in_place[0])}"
        )
    _check_gpu_options(values, spell)
    return values


def split_flags(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Reads job flags up to `--` or the first other word. Returns their keywords and the rest."""
    keywords = {flag_of(keyword): keyword for keyword in _OPTIONS}
    options: dict[str, Any] = {}
    rest = list(argv)
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).partition("=")
        if flag == "--" and not equals:
            break
        if flag not in keywords:
            raise _unknown("flag", flag, list(keywords))
        keyword = keywords[flag]
        option = _OPTIONS[keyword]
        if not option.placeholder:
            if equals:
                raise InvalidOption(f"{flag} takes no value")
            options[keyword] = True
            continue
        if not equals:
            if not rest or rest[0].startswith("--"):
                raise InvalidOption(f"{flag} needs a value: {flag} {option.placeholder}")
            value = rest.pop(0)
        options[keyword] = [*options.get(keyword, ()), value] if option.repeatable else value
    values = read_options(options, flag_of)
    return options | {k: v for k, v in values.items() if _OPTIONS[k].placeholder == "N"}, rest


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """A notebook's job flags, as keywords for `Client.submit` that can be stored as JSON."""
    options, rest = split_flags(argv)
    if rest:
        raise InvalidOption(f"{rest[0]!r} is not a job flag, nor the value of one")
    if options.get("nodes", 1) > 1:
        raise InvalidOption("--nodes: a notebook's variables live on one node; submit a script")
    return options


def describe_flags() -> str:
    """One line of help for each job flag."""
    return "\n".join(
        f"  {f'{flag_of(keyword)} {option.placeholder}':<27}{option.help}"
        + (" (repeatable)" if option.repeatable else "")
        for keyword, option in _OPTIONS.items()
    )
