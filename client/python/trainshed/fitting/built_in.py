"""Has the built-in trainer do a `fit`."""

from __future__ import annotations

import inspect
import json
import random
import re
from pathlib import Path
from typing import Any

import keras
import numpy

from trainshed.errors import InvalidOption, ServerError, Unsupported
from trainshed.files.temporary import scratch_folder
from trainshed.fitting.call import FitCall, await_plan, path_of, show_to_the_end, split_key
from trainshed.job import Job

_INPUTS = "$TRAINSHED_INPUT_DIR/"
_PASSED_ON = ("batch_size", "epochs", "initial_epoch", "validation_split")
_TRANSLATED = ("shuffle", "verbose", "validation_data")
_REFUSAL = re.compile("trainshed-trainer: (unsupported|user_error): (?:model: )?(.+)")


def _check_keywords(keywords: dict[str, Any]) -> None:
    if callbacks := keywords.get("callbacks"):
        first = keras.tree.flatten(callbacks)[0]
        raise Unsupported(f"the callback {type(first).__name__} is not supported")
    usual = inspect.signature(keras.Model.fit).parameters
    for name, value in keywords.items():
        is_usual = name in usual and isinstance(value, int | None) and value == usual[name].default
        if name not in (*_PASSED_ON, *_TRANSLATED, "callbacks") and not is_usual:
            raise Unsupported(f"the keyword {name} is not supported")
    if keywords.get("shuffle") == "batch":
        raise Unsupported("shuffle='batch' is not supported")
    validation = keywords.get("validation_data")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise Unsupported("validation_data other than a pair (x, y) is not supported")


def _check_origin(role: str, part: Any) -> None:
    """A file has only its name, so the user's own `relu` would pass for Keras's."""
    if part is None or isinstance(part, str):
        return
    if not str(getattr(part, "__module__", "")).startswith("keras."):
        name = getattr(part, "__name__", type(part).__name__)
        raise Unsupported(f"the custom {role} {name} is not supported")


def _check_what_no_file_holds(model: Any) -> None:
    """A .keras file drops these without a word."""
    _check_origin("model", model)
    _check_origin("optimizer", model.optimizer)
    for loss in keras.tree.flatten(model.loss):
        _check_origin("loss", loss)
    for metric in keras.tree.flatten(getattr(model._compile_metrics, "_user_metrics", None)):
        _check_origin("metric", metric)
    excluded = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    if any(getattr(model.optimizer, name, None) for name in excluded):
        raise Unsupported("the optimizer's exclude_from_weight_decay is not supported")
    for layer in model._flatten_layers():
        _check_origin("layer", layer)
        for name in ("activation", "recurrent_activation"):
            _check_origin("activation", getattr(layer, name, None))
        if any(weight.trainable != layer.trainable for weight in layer._trainable_variables):
            raise Unsupported(f"freezing single weights of the layer {layer.name} is not supported")
    for weight in model.trainable_weights:
        for name in ("regularizer", "constraint"):
            if getattr(weight, name) is not None:
                raise Unsupported(f"the {name} of {weight.path} is not supported")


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
        return _INPUTS + name

    def flags(self, prefix: str, x: Any, y: Any) -> list[str]:
        """Several inputs come as a list, but a list of numbers is one array."""
        several = isinstance(x, tuple | list) and not all(map(_is_plain_data, x))
        inputs = [("x", each) for each in (x if several else [x])]
        return [
            f"--{prefix}{role}={self._place(prefix.replace('-', '_') + role, data)}"
            for role, data in (*inputs, ("y", y))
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


def _is_plain_data(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple)


def _as_numbers(name: str, data: Any) -> Any:
    if keras.ops.is_tensor(data):
        data = keras.ops.convert_to_numpy(data)
    is_nested_list = isinstance(data, list | tuple) and all(map(_is_plain_data, data))
    if not is_nested_list and not hasattr(data, "__array__"):
        raise Unsupported(f"{name} is a {type(data).__name__}, and not an array or a file")
    array = numpy.asarray(data)
    if array.dtype.name == "bfloat16":
        return array.astype("float32")
    if array.dtype.kind not in "biuf":
        raise Unsupported(f"{name} has the dtype {array.dtype}, and not one of real numbers")
    return array


def _settings(call: FitCall) -> list[str]:
    keywords = {name: value for name, value in call.keywords.items() if value is not None}
    if "validation_data" in keywords:
        keywords.pop("validation_split", None)
    flags = [f"--{n.replace('_', '-')}={keywords[n]}" for n in _PASSED_ON if n in keywords]
    # From Python's generator, so that keras.utils.set_random_seed fixes it.
    flags.append(f"--seed={random.getrandbits(32) if call.seed is None else call.seed}")
    if not keywords.get("shuffle", True):
        flags.append("--no-shuffle")
    return flags + {0: ["--quiet"], 2: ["--no-bar"]}.get(keywords.get("verbose", 1), [])


def _example_shape(x: Any) -> tuple[int, ...]:
    if path_of(x) is not None:
        raise InvalidOption("to train on a file, give the model a keras.Input or build it first")
    return tuple(_as_numbers("x", x).shape[1:])


def _save(model: Any, path: Path) -> None:
    try:
        model.save(path)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Unsupported(f"the model cannot be saved: {str(error).strip()[:200]}") from error


def _raise_if_refused(job: Job[Any]) -> None:
    """On Kubernetes a pod checks the files, so a refusal comes as the end of the job."""
    status = await_plan(job)
    for line in status.last_attempt.evidence if status.unplanned and status.last_attempt else ():
        if refusal := _REFUSAL.fullmatch(line):
            job.remove(force=True)
            kind = Unsupported if refusal[1] == "unsupported" else InvalidOption
            raise kind(refusal[2])


def fit(call: FitCall) -> Any:
    """Raises Unsupported before anything is trained."""
    model = call.model
    _check_keywords(call.keywords)
    _check_what_no_file_holds(model)
    with scratch_folder() as folder:
        files = _Files(call, folder)
        args = _settings(call) + files.flags("", call.x, call.y)
        if (validation := call.keywords.get("validation_data")) is not None:
            args += files.flags("validation-", *validation)
        if not model.built:
            model.build((None, *_example_shape(call.x)))
        _save(model, folder / "model.keras")
        args.append(files.add("model", folder / "model.keras"))
        try:
            job = call.client.submit_trainer(args, files.sent, **call.job_options())
        except ServerError as error:
            kinds = {"UNIMPLEMENTED": Unsupported, "INVALID_ARGUMENT": InvalidOption}
            if error.code not in kinds:
                raise
            raise kinds[error.code](str(error).removeprefix("model: ")) from None
    _raise_if_refused(job)
    show_to_the_end(job)
    job.result()

    with scratch_folder() as folder:
        job.fetch(folder)
        summary = json.loads((folder / "history.json").read_bytes())
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(folder / "model.keras")
    logs = {name: list(map(float, values)) for name, values in summary["history"].items()}
    first, end = call.keywords.get("initial_epoch", 0), call.keywords.get("epochs", 1)
    params = {"verbose": call.keywords.get("verbose", "auto"), "epochs": end}
    return call.record(logs, list(range(first, end)), params | {"steps": summary["steps"]})
