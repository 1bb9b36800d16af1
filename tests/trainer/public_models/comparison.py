"""Trains a model of the corpus natively and with Keras, in a process that has Keras.

No fixed tolerance suits both a linear model and a deep network with BatchNormalization, where one
rounding error flips a ReLU and so changes every gradient. So Keras trains again from weights that
differ in their last bits, and the trainer may be a few times as far from Keras as Keras then is
from itself. A model for which that would let a wrong gradient pass is itself a failure.
"""

import contextlib
import copy
import importlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import trainshed

# Of the starting weights: about eight units in the last place, as a long sum's rounding has.
DISTURBANCE = 1e-6
DISTURBED_RUNS = 2
TIMES_KERAS_OWN_SPREAD = 3
# Where the gradient is 0 but for rounding, as for a bias before BatchNormalization, all of the move
# is noise. Only its order of magnitude can be compared.
TIMES_PURE_NOISE = 100
# Further room: a share of how far training moved an array, or of a figure in the history.
SHARE_OF_MOVE, SHARE_OF_FIGURE = 5e-3, 1e-4
# An error of this share of its move must be caught, in most of the weights that are trained.
CAUGHT_ERROR, SHARE_OF_WEIGHTS = 0.15, 0.9


@dataclass
class Outcome:
    history: dict
    moves: dict  # For each variable of the model and its optimizer, its end minus its start.
    files: list  # What the callbacks wrote.


@dataclass
class Reference:
    outcome: Outcome
    history_room: dict
    move_room: dict  # The greatest Euclidean distance from `outcome.moves`.
    trained: list  # The keys of the trainable weights.


def build(name):
    import keras

    module, function = name.split(".")
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    training = getattr(importlib.import_module(f"corpus.{module}"), function)()
    if not training.model.built:
        training.model.build((None, *training.x.shape[1:]))
    # Zeros and ones would hide a weight that is left out.
    for weight in training.model.weights:
        if weight.name in ("bias", "beta", "gamma", "moving_mean", "moving_variance"):
            weight.assign(np.array(weight) + np.random.uniform(-0.1, 0.1, weight.shape))
    return training


def remove_chance(model):
    """The trainer's random numbers are not Keras's. Returns whether any layer drew some."""
    import keras

    found = False
    for layer in model._flatten_layers():
        if isinstance(layer, keras.Sequential):
            kept = [each for each in layer.layers if not type(each).__name__.startswith("Random")]
            if kept != layer.layers:
                found = True
                inputs = [
                    each for each in layer._layers if isinstance(each, keras.layers.InputLayer)
                ]
                layer._layers = inputs + (kept or [keras.layers.Identity()])
                layer._maybe_rebuild()
        if vars(layer).get("recurrent_dropout"):
            layer.implementation = 2  # As a cell that was made without that dropout has.
        for rate in ("rate", "dropout", "_dropout", "recurrent_dropout"):
            if vars(layer).get(rate):
                found = True
                setattr(layer, rate, 0.0)
    return found


def _state(model):
    """Keyed by position, since paths need not be unique. Seeds and metrics are left out."""
    variables = model.weights + model.optimizer.variables
    return {f"{i} {v.path}": np.array(v, "float64") for i, v in enumerate(variables)}


def _train(training, fit, folder):
    options = training.options | {"callbacks": copy.deepcopy(training.options.get("callbacks"))}
    start = _state(training.model)
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        history = fit(training.model, training.x, training.y, **options).history
    end = _state(training.model)
    # The optimizer's slots may not exist beforehand, so they count from 0.
    weights = list(start)[: len(training.model.weights)]
    moves = {key: value - start[key] if key in weights else value for key, value in end.items()}
    return Outcome(history, moves, sorted(os.listdir(folder)))


def train_natively(training, folder):
    def fit(*arguments, **options):
        return trainshed.fit(*arguments, engine="native", seed=0, **options)

    return _train(training, fit, folder)


def _room(move, spread, end):
    size = np.linalg.norm(move)
    times = TIMES_PURE_NOISE if spread > size / 5 else TIMES_KERAS_OWN_SPREAD
    # The last term is for a move that is too small for float32 to hold.
    return times * spread + SHARE_OF_MOVE * size + np.finfo("float32").eps * np.linalg.norm(end)


def train_with_keras(name, folder):
    import keras

    training = build(name)
    model = training.model
    remove_chance(model)
    model.optimizer.build(model.trainable_variables)
    variables = model.weights + model.optimizer.variables
    start = [np.array(variable) for variable in variables]
    outcome = _train(training, keras.Model.fit, folder)
    state = _state(model)
    history_room = {k: SHARE_OF_FIGURE * np.abs(v) for k, v in outcome.history.items()}
    history_spread, move_spread = dict.fromkeys(history_room, 0), dict.fromkeys(state, 0)
    random = np.random.default_rng(0)
    for _ in range(DISTURBED_RUNS):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        for weight in model.trainable_weights:
            weight.assign(np.array(weight) * random.normal(1, DISTURBANCE, weight.shape))
        other = _train(training, keras.Model.fit, folder)
        for key, values in outcome.history.items():
            distance = np.abs(np.subtract(values, other.history[key])).max()
            history_spread[key] = max(history_spread[key], distance)
        for key, move in outcome.moves.items():
            move_spread[key] = max(move_spread[key], np.linalg.norm(move - other.moves[key]))
    for key, spread in history_spread.items():
        history_room[key] += TIMES_KERAS_OWN_SPREAD * spread
    move_room = {k: _room(v, move_spread[k], state[k]) for k, v in outcome.moves.items()}
    trained = [key for key, weight in zip(state, model.weights, strict=False) if weight.trainable]
    return Reference(outcome, history_room, move_room, trained)


def differences(ours, reference):
    """Describes each figure and array that is further from Keras's than rounding explains."""
    theirs = reference.outcome
    for part in ("history", "moves", "files"):
        found, expected = list(getattr(ours, part)), list(getattr(theirs, part))
        if sorted(found) != sorted(expected):
            return [f"{part}: only one side has {sorted(set(found) ^ set(expected))[:10]}"]
    faults = []
    for key, expected in theirs.history.items():
        found, room = ours.history[key], reference.history_room[key]
        if len(found) != len(expected) or not all(np.abs(np.subtract(found, expected)) <= room):
            faults.append(f"{key} is {found}, not {expected} within {room.max():.2g}")
    for key, move in theirs.moves.items():
        distance, room = np.linalg.norm(ours.moves[key] - move), reference.move_room[key]
        if not distance <= room:
            size = np.linalg.norm(move)
            faults.append(f"{key} moved by {size:.3g}, and is {distance:.3g} away, not {room:.3g}")
    return faults


def share_closely_checked(reference):
    """Of the trained weights. Some have no gradient but noise, such as a normalized bias."""
    moves = {key: reference.outcome.moves[key] for key in reference.trained}
    close = [
        k for k, v in moves.items() if reference.move_room[k] < CAUGHT_ERROR * np.linalg.norm(v)
    ]
    return sum(moves[key].size for key in close) / sum(move.size for move in moves.values())


def check_matches_keras(name):
    training = build(name)
    draws_numbers = remove_chance(training.model)
    ours = train_natively(training, Path("native"))
    reference = train_with_keras(name, Path("keras"))
    faults = differences(ours, reference)
    assert not faults, "\n".join([f"{len(faults)} differences", *faults[:20]])
    assert (share := share_closely_checked(reference)) >= SHARE_OF_WEIGHTS, share
    if draws_numbers:
        losses = train_natively(build(name), Path("as_written")).history["loss"]
        assert np.isfinite(losses).all()
        assert losses != ours.history["loss"]


def check_wrong_gradients_are_caught(name):
    """The trainer is given a loss whose gradients are all a tenth too large."""
    training = build(name)
    model = training.model
    remove_chance(model)
    model.compile_from_config(model.get_compile_config() | {"loss_weights": 1.1})
    ours = train_natively(training, Path("native"))
    faults = differences(ours, reference := train_with_keras(name, Path("keras")))
    named = {fault.partition(" moved by")[0] for fault in faults}
    assert named >= {key for key in reference.trained if key.endswith("kernel")}


def check_is_refused(name, words):
    with pytest.raises(trainshed.Unsupported, match=words):
        train_natively(build(name), Path("native"))
