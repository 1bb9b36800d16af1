"""Finds what a live Keras object does that its saved description does not say.

An object is made again from its description, and the two are compared attribute by attribute. So
no list is needed of what a user can change after building, or of what a Keras release forgets.
"""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy
from keras.src.backend.common import global_state

from trainshed.errors import Unsupported

_KERAS_FOLDER = os.path.join(os.path.dirname(keras.__file__), "")
_COMPUTING_METHODS = ("call", "__call__", "train_step", "test_step", "compute_loss", "update_step")
# Keras itself assigns these: the first two on each layer, and the last in `compile`.
_ASSIGNED_BY_KERAS = ("build", "quantize", "loss")
_COMPARED_TYPES = (
    keras.Layer,
    keras.Loss,
    keras.Metric,
    keras.Regularizer,
    keras.constraints.Constraint,
    keras.optimizers.schedules.LearningRateSchedule,
)
# Names, seeds and bookkeeping. Which weights train is checked by itself.
_IGNORED = frozenset(
    {
        *("name", "_name", "_path", "_parent_path", "seed", "_seed", "_trainable", "trainable"),
        *("built", "_built", "_called", "_lock", "_build_shapes_dict", "_input_shape_arg"),
        *("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_auto_config"),
        *("_trainable_variables", "_non_trainable_variables", "_layers", "_seed_generators"),
        *("_api_export_path", "_api_export_symbol_id", "supports_jit", "_remat_mode"),
        # PyTorch's and TensorFlow's own.
        *("training", "_modules", "_parameters", "_torch_params", "_tracked"),
        *_ASSIGNED_BY_KERAS,
    }
)


def _name_of(part: Any) -> str:
    return str(getattr(part, "name", None) or getattr(part, "__name__", type(part).__name__))


def _is_keras_own(part: Any) -> bool:
    """A file has only its name, so the user's own `relu` would pass for Keras's."""
    if inspect.isfunction(part):
        return part.__code__.co_filename.startswith(_KERAS_FOLDER)
    return type(part).__module__.startswith("keras.")


def check_origin(role: str, part: Any) -> None:
    """That `part` is Keras's own, and so are its methods."""
    if part is None or isinstance(part, str):
        return
    kind = type(part)
    if not _is_keras_own(part):
        name = getattr(part, "__name__", kind.__name__)
        raise Unsupported(f"the custom {role} {name} is not supported")
    if inspect.isfunction(part):
        return
    assigned = [
        name
        for name in vars(part)
        if inspect.isfunction(getattr(kind, name, None)) and name not in _ASSIGNED_BY_KERAS
    ]
    methods = ((name, getattr(kind, name, None)) for name in _COMPUTING_METHODS)
    assigned += [
        name for name, method in methods if inspect.isfunction(method) and not _is_keras_own(method)
    ]
    if assigned:
        raise Unsupported(
            f"the {assigned[0]} that was assigned to the {role} {_name_of(part)} is not supported"
        )


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | numbers.Number | numpy.ndarray | numpy.generic)


def _differences(live: Any, copy: Any, path: str, seen: set[int]) -> Iterator[str]:
    """The paths of attributes below `path` that differ."""
    if isinstance(live, keras.Model) or id(live) in seen:
        return
    if isinstance(live, list | tuple) and isinstance(copy, list | tuple):
        if len(live) != len(copy):
            yield path
        for one, other in zip(live, copy, strict=False):
            yield from _differences(one, other, path, seen)
    elif isinstance(live, dict) and isinstance(copy, dict):
        for key in dict.fromkeys((*live, *copy)):
            yield from _differences(live.get(key), copy.get(key), f"{path}.{key}", seen)
    elif _is_plain(live) or _is_plain(copy):
        if not (_is_plain(live) and _is_plain(copy) and numpy.array_equal(live, copy)):
            yield path
    elif isinstance(live, keras.Variable):
        for name in ("shape", "dtype", "regularizer", "constraint"):
            one, other = getattr(live, name, None), getattr(copy, name, None)
            yield from _differences(one, other, f"{path}.{name}", seen)
    elif isinstance(live, _COMPARED_TYPES) and type(live) is type(copy):
        seen.add(id(live))
        # PyTorch keeps inner layers apart from the other attributes.
        ours, theirs = (vars(each) | vars(each).get("_modules", {}) for each in (live, copy))
        # The trainer judges a metric's dtype, and its refusal names a metric that it lacks.
        ignored = (
            _IGNORED | {"_dtype", "_dtype_policy"} if isinstance(live, keras.Metric) else _IGNORED
        )
        for name in sorted((ours.keys() & theirs.keys()) - ignored):
            if not name.startswith("_self_") and "initializer" not in name:
                yield from _differences(ours[name], theirs[name], f"{path}.{name}", seen)
    elif isinstance(live, keras.DTypePolicy):
        yield from _differences(live.name, copy.name, path, seen)
    elif inspect.isfunction(live) or inspect.isfunction(copy):
        if getattr(live, "__code__", None) is not getattr(copy, "__code__", None):
            yield path
    elif isinstance(live, _COMPARED_TYPES) or isinstance(copy, _COMPARED_TYPES):
        yield path


@contextlib.contextmanager
def _without_traces() -> Iterator[None]:
    """What is built meanwhile gets no memory for its weights, and uses up no random numbers."""
    state = random.getstate()
    waiting = list(global_state.get_global_attribute("uninitialized_variables") or ())
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:
        global_state.set_global_attribute("uninitialized_variables", waiting)
        random.setstate(state)


def check_description(role: str, live: Any) -> None:
    """That a layer, a loss, a metric or a schedule would come back from a file as it is now."""
    try:
        with _without_traces():
            description = keras.saving.serialize_keras_object(live)
            copy = keras.saving.deserialize_keras_object(description)
    except Exception as error:
        problem = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise Unsupported(
            f"the {role} {_name_of(live)} cannot be saved: {problem[0][:200]}"
        ) from error
    for path in _differences(live, copy, "", set()):
        raise Unsupported(
            f"{path.lstrip('.')} of the {role} {_name_of(live)} is not what Keras "
            f"{keras.__version__} would save, and so is not supported"
        )
