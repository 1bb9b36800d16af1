"""Saves a model for the built-in trainer as it is now, which Keras's own saving may not do."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy
from keras.src.saving import saving_lib
from keras.src.saving.serialization_lib import SerializableDict

from trainshed.errors import Unsupported
from trainshed.fitting.differences import check_description, check_origin

_USUAL_EPSILON = 1e-7
_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_ACTIVATIONS = ("activation", "recurrent_activation")
# Under these names keras.ops and tf.nn compute what keras.activations does. Their gelu does not.
_SAME_EVERYWHERE = (
    "relu",
    "relu6",
    "sigmoid",
    "tanh",
    "softmax",
    "silu",
    "elu",
    "selu",
    "softplus",
)
_MISSING = object()


class _Edits(contextlib.ExitStack):
    """Changes to attributes, which are undone at the exit. They bypass Keras's tracking."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        members = vars(owner)
        if (old := members.get(name, _MISSING)) is _MISSING:
            self.callback(members.pop, name)
        else:
            self.callback(members.__setitem__, name, old)
        members[name] = value


def has_own_schedule(optimizer: Any) -> bool:
    """Whether only Python can say what the learning rate is at a step."""
    rate = getattr(optimizer, "_learning_rate", None)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        try:
            check_origin("schedule", rate)
            check_description("schedule", rate)
        except Unsupported:
            return True
        return False
    return callable(rate)


def _compile_arguments(model: Any) -> dict[str, Any]:
    """As `fit` uses them. Keras saves those of the last `compile`, whatever happened since."""
    loss, metrics = model._compile_loss, model._compile_metrics
    for part in (loss, metrics):
        check_origin("objective", part)
    if loss is None:
        raise Unsupported("a model that was compiled without a loss is not supported")
    return {
        "optimizer": model.optimizer,
        "loss": loss._user_loss,
        "loss_weights": loss._user_loss_weights,
        "metrics": metrics and metrics._user_metrics,
        "weighted_metrics": metrics and metrics._user_weighted_metrics,
    }


def _measures(model: Any) -> Iterator[tuple[str, Any]]:
    arguments = _compile_arguments(model)
    for role, key in (("loss", "loss"), ("metric", "metrics"), ("metric", "weighted_metrics")):
        yield from ((role, part) for part in keras.tree.flatten(arguments[key]))


def _check_settings(model: Any) -> None:
    if keras.config.floatx() != "float32":
        raise Unsupported(f"the floatx {keras.config.floatx()} is not supported")
    if keras.config.epsilon() != _USUAL_EPSILON:
        raise Unsupported(f"the epsilon {keras.config.epsilon()} of keras.config is not supported")
    if getattr(model, "_distribute_strategy", None) or keras.distribution.distribution():
        raise Unsupported("a distribution strategy is not supported")
    weights = keras.tree.flatten(_compile_arguments(model)["loss_weights"])
    if any(isinstance(weight, keras.Variable) or keras.ops.is_tensor(weight) for weight in weights):
        raise Unsupported("a variable or a tensor among the loss_weights is not supported")


def _check_optimizer(model: Any) -> None:
    optimizer = model.optimizer
    if not isinstance(optimizer, keras.Optimizer):
        raise Unsupported(f"the optimizer {optimizer!r} is not supported")
    check_origin("optimizer", optimizer)
    excluded = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    if any(getattr(optimizer, name, None) for name in excluded):
        raise Unsupported("the optimizer's exclude_from_weight_decay is not supported")
    if not optimizer.built:
        return
    if list(map(id, optimizer._trainable_variables)) != list(map(id, model.trainable_variables)):
        raise Unsupported(
            "the optimizer was built for other weights than are trainable now; compile the model "
            "with a new optimizer after freezing or unfreezing layers"
        )


def _as_keras_activation(function: Any) -> Any:
    for module in (keras.ops, getattr(sys.modules.get("tensorflow"), "nn", None)):
        for name in _SAME_EVERYWHERE:
            if function is getattr(module, name, _MISSING):
                return keras.activations.get(name)
    return function


def _check_layer(layer: Any) -> None:
    check_origin("layer", layer)
    for name in _ACTIVATIONS:
        check_origin("activation", _as_keras_activation(getattr(layer, name, None)))
    check_origin("regularizer", layer.activity_regularizer)
    for weight in layer._trainable_variables:
        check_origin("regularizer", getattr(weight, "regularizer", None))
    if layer._metrics:
        raise Unsupported(f"the metric {layer._metrics[0].name} of {layer.name} is not supported")
    if any(vars(layer).get(name) for name in _TORCH_HOOKS):
        raise Unsupported(f"a PyTorch hook on the layer {layer.name} is not supported")
    if isinstance(layer, keras.Model) and layer.activity_regularizer is not None:
        raise Unsupported(f"the activity_regularizer of the model {layer.name} is not supported")
    # It computes with copies of its weights, which `set_weights` does not bring up to date.
    if isinstance(layer, keras.layers.Normalization) and hasattr(layer, "adapt_mean"):
        for name in ("mean", "variance"):
            used, saved = (
                keras.ops.convert_to_numpy(getattr(layer, n)) for n in (name, f"adapt_{name}")
            )
            if not numpy.array_equal(used.ravel(), saved.astype(used.dtype).ravel()):
                raise Unsupported(
                    f"the {name} of the layer {layer.name} is not that in its weights"
                )


def check_code(model: Any) -> None:
    """That all which the model runs is Keras's own. The model need not be built."""
    check_origin("model", model)
    _check_settings(model)
    _check_optimizer(model)
    for role, part in _measures(model):
        check_origin(role, part)
    for layer in model._flatten_layers():
        _check_layer(layer)


def _described_parts(layer: Any) -> list[Any]:
    """The layers within this one that have descriptions of their own."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    if isinstance(layer, keras.layers.Bidirectional):
        return [layer.forward_layer, layer.backward_layer]
    return [layer.layer] if isinstance(layer, keras.layers.Wrapper) else []


def _follow_trainable(layer: Any, edits: _Edits) -> None:
    """Keras trains the variables that are marked so, whatever their layers say."""
    if parts := _described_parts(layer):
        edits.set(layer, "_trainable", True)
        for part in parts:
            _follow_trainable(part, edits)
        return
    weights = [v for inner in layer._flatten_layers() for v in inner._trainable_variables]
    marks = {weight.trainable for weight in weights}
    # Its own mark also chooses between the batch's statistics and the moving ones.
    if isinstance(layer, keras.layers.BatchNormalization):
        marks.add(layer.trainable)
    if len(marks) > 1:
        raise Unsupported(f"freezing single weights of the layer {layer.name} is not supported")
    if marks:
        edits.set(layer, "_trainable", marks.pop())


def _follow_variables(layer: Any, edits: _Edits) -> None:
    """A layer's regularizers and constraints count only as its variables had them when built."""
    for weight in layer._trainable_variables:
        for kind in ("regularizer", "constraint"):
            name = f"{weight.name.removesuffix('_kernel')}_{kind}"
            if name in vars(layer) and hasattr(weight, kind):
                edits.set(layer, name, getattr(weight, kind))


def _follow_arguments(measure: Any, edits: _Edits) -> None:
    """Some losses and metrics, such as Huber, leave their arguments out of their descriptions."""
    defaults = inspect.signature(type(measure)).parameters
    config = measure.get_config()
    lost = {
        name: value
        for name, value in getattr(measure, "_fn_kwargs", {}).items()
        if name in defaults
        and not numpy.array_equal(value, config.get(name, defaults[name].default))
    }
    edits.set(measure, "get_config", lambda: config | lost)


def _follow(model: Any, edits: _Edits) -> None:
    if not model.trainable:
        raise Unsupported("a model that is not trainable is not supported")
    edits.set(model, "_compile_config", SerializableDict(**_compile_arguments(model)))
    for _, measure in list(_measures(model)):
        if isinstance(measure, keras.Loss | keras.Metric):
            _follow_arguments(measure, edits)
    if has_own_schedule(model.optimizer):
        # The trainer is told each step's rate, and needs to know only that there is a schedule.
        any_schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
        edits.set(model.optimizer, "_learning_rate", any_schedule)
    _follow_trainable(model, edits)
    for layer in model._flatten_layers(include_self=False):
        _follow_variables(layer, edits)
        for name in vars(layer).keys() & _ACTIVATIONS:
            edits.set(layer, name, _as_keras_activation(vars(layer)[name]))


def _hide_inner_optimizers(model: Any, edits: _Edits) -> None:
    """A model that was compiled before it became a layer trains as a layer."""
    for layer in model._flatten_layers(include_self=False):
        if isinstance(layer, keras.Model) and layer.compiled:
            edits.set(layer, "compiled", False)
            edits.set(layer, "optimizer", None)


def _check_descriptions(layer: Any) -> None:
    if not isinstance(layer, keras.Model | keras.layers.InputLayer):
        check_description("layer", layer)
    for part in _described_parts(layer):
        if isinstance(layer, keras.Model) or isinstance(part, keras.Model):
            _check_descriptions(part)


def save(model: Any, path: Path) -> None:
    """Raises Unsupported for a built model that no file can describe."""
    check_code(model)
    measures = list(_measures(model))
    with _Edits() as edits:
        _follow(model, edits)
        _hide_inner_optimizers(model, edits)
        _check_descriptions(model)
        for role, measure in measures:
            if isinstance(measure, keras.Loss | keras.Metric):
                check_description(role, measure)
        try:
            model.save(path)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise Unsupported(f"the model cannot be saved: {str(error).strip()[:200]}") from error


def load_state(model: Any, path: Path) -> None:
    """Takes the weights and the optimizer's state from what the trainer made of `save`'s file."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    with _Edits() as edits:
        _hide_inner_optimizers(model, edits)
        model.load_weights(path)


class _Recorder(saving_lib.H5IOStore):  # type: ignore[misc]
    """Takes the place of a weights file, and notes what would be written where."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: object = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})


def variables_by_path(model: Any) -> dict[str, Any]:
    """The variables of a model and of its built optimizer, by their places in a weights file."""
    recorder = _Recorder()
    saving_lib._save_state(model, recorder, None, "", {id(model.optimizer)})
    recorder.groups["optimizer"] = {str(i): v for i, v in enumerate(model.optimizer.variables)}
    return {
        f"{path}/vars/{key}": value
        for path, group in recorder.groups.items()
        for key, value in group.items()
        if isinstance(value, keras.Variable)
    }


def settings_of(model: Any) -> list[Any]:
    """A quick summary that changes when a callback changes what `save` would describe."""
    layers = [layer for layer in model._flatten_layers() if not isinstance(layer, keras.Model)]
    summary: list[Any] = [weight.trainable for weight in model.weights]
    summary += [layer.trainable for layer in layers]
    for part in (model.optimizer, *layers):
        summary += [
            (name, value)
            for name, value in vars(part).items()
            if not name.startswith("_")
            and name not in ("built", "training")
            and (
                isinstance(value, int | float | str | keras.Regularizer)
                or inspect.isfunction(value)
            )
        ]
    return summary
