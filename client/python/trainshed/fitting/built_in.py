"""Has the built-in trainer do a `fit` of plain arrays by itself, in a job that needs no Python."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import keras
import numpy

from trainshed.errors import InvalidOption, Unsupported
from trainshed.files.temporary import scratch_folder
from trainshed.fitting import model_file
from trainshed.fitting.batches import Arranger, Batch, check_numbers
from trainshed.fitting.call import INPUTS, FitCall, submitted
from trainshed.fitting.sources import is_stream, map_parts, path_of, split_key

_PASSED_ON = ("batch_size", "epochs", "initial_epoch", "validation_split")
_TRANSLATED = ("shuffle", "verbose", "validation_data", "sample_weight", "callbacks")
_ROLES = ("x", "y", "sample-weight")


def _data(call: FitCall) -> dict[str, tuple[Any, ...]]:
    """By the start of their flags."""
    data = {"": (call.x, call.y, call.keywords.get("sample_weight"))}
    if (validation := call.keywords.get("validation_data")) is not None:
        data["validation-"] = keras.utils.unpack_x_y_sample_weight(validation)
    return {prefix: map_parts(lambda each: each, parts) for prefix, parts in data.items()}


def _has_gaps(arrays: Any) -> bool:
    return isinstance(arrays, list | tuple | dict) and any(
        each is None for each in keras.tree.flatten(arrays)
    )


def needs_python(call: FitCall) -> bool:
    keywords = call.keywords
    usual = inspect.signature(keras.Model.fit).parameters
    unusual = (
        name
        for name, value in keywords.items()
        if name not in (*_PASSED_ON, *_TRANSLATED)
        and not (isinstance(value, int | None) and value == usual[name].default)
    )
    return (
        any(unusual)
        or bool(call.callbacks)
        or keywords.get("shuffle") == "batch"
        or model_file.has_own_schedule(call.model.optimizer)
        or any(is_stream(part) or _has_gaps(part) for data in _data(call).values() for part in data)
    )


class _Files:
    """What the job is sent, by its names among the inputs."""

    def __init__(self, call: FitCall, folder: Path) -> None:
        self.sent: dict[str, Path] = {}
        self._call = call
        self._folder = folder

    def add(self, name: str, path: Path) -> str:
        """Returns the job's word for it."""
        while self.sent.setdefault(name, path) != path:
            name = "_" + name
        return INPUTS + name

    def flags(self, prefix: str, batch: Batch) -> list[str]:
        return [
            f"--{prefix}{role}={self._place((prefix + role).replace('-', '_'), data)}"
            for role, part in zip(_ROLES, batch, strict=True)
            for data in part
            if data is not None
        ]

    def _place(self, name: str, data: Any) -> str:
        if (path := path_of(data)) is None:
            saved = self._folder / f"{len(self.sent)}.npy"
            numpy.save(saved, _as_numbers(name, data), allow_pickle=False)
            return self.add(name, saved)
        if self._call.job_sees(path):
            return path
        file, key = split_key(path)
        return self.add(Path(file).name, Path(file)) + ("" if key is None else f":{key}")


def _as_numbers(name: str, data: Any) -> Any:
    if keras.ops.is_tensor(data):
        data = keras.ops.convert_to_numpy(data)
    if not hasattr(data, "__array__"):
        raise Unsupported(f"{name} is a {type(data).__name__}, and not an array or a file")
    array = numpy.asarray(data)
    check_numbers(name, array.dtype)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


def _settings(call: FitCall) -> list[str]:
    keywords = {name: value for name, value in call.keywords.items() if value is not None}
    if "validation_data" in keywords:
        keywords.pop("validation_split", None)
    flags = [f"--{n.replace('_', '-')}={keywords[n]}" for n in _PASSED_ON if n in keywords]
    flags.append(f"--seed={call.seed_or_drawn()}")
    if not keywords.get("shuffle", True):
        flags.append("--no-shuffle")
    return flags + call.common_flags()


def _example_shape(x: Any) -> tuple[int, ...]:
    if path_of(x) is not None:
        raise InvalidOption("to train on a file, give the model a keras.Input or build it first")
    return tuple(_as_numbers("x", x).shape[1:])


def fit(call: FitCall) -> Any:
    """Raises Unsupported before anything is trained."""
    model, data = call.model, _data(call)
    if not model.built:
        model.build((None, *_example_shape(data[""][0])))
    arranger = Arranger(model)
    with scratch_folder() as folder:
        model_file.save(model, folder / "model.keras")
        files, args = _Files(call, folder), _settings(call)
        for prefix, parts in data.items():
            args += files.flags(prefix, arranger.arrange(*parts))
        args.append(files.add("model", folder / "model.keras"))
        job = submitted(lambda: call.client.submit_trainer(args, files.sent, **call.job_options()))
    call.result_of(job)

    with scratch_folder() as folder:
        job.fetch(folder)
        summary = json.loads((folder / "history.json").read_bytes())
        model_file.load_state(model, folder / "model.keras")
    logs = {name: list(map(float, values)) for name, values in summary["history"].items()}
    first, end = call.keywords.get("initial_epoch", 0), call.keywords.get("epochs", 1)
    params = {"verbose": call.keywords.get("verbose", "auto"), "epochs": end}
    return call.record(logs, list(range(first, end)), params | {"steps": summary["steps"]})
