"""Trains cases with real Keras: reads a name on each line, and answers with a line of JSON."""

import collections
import io
import json
import os
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import h5py
import keras
import numpy as np

from all_cases import CASES, REFUSED

SEED = 7
# The short last batch and the one for evaluation each need programs of their own.
TRAINING_BATCHES = (6, 6, 6, 5)
EVALUATION_BATCHES = (7, 3)


def mix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def layers_in(layer):
    yield layer
    for child in getattr(layer, "layers", layer._layers):
        yield from layers_in(child)


class TrainerDraws:
    """Gives Keras's random layers the numbers that random_math.h gives the trainer's."""

    def __init__(self, model):
        self.streams = {}
        count = 0
        for layer in layers_in(model):
            generator = getattr(layer, "seed_generator", None) or getattr(layer, "generator", None)
            if generator is not None:
                self.streams[id(generator)] = (layer, count)
                count += 2 if hasattr(layer, "recurrent_dropout") else 1
        self.start(0)

    def start(self, iteration):
        self.iteration = iteration
        self.calls = collections.Counter()

    def draw(self, stream, shape):
        """A recurrent cell calls once for each gate, where the trainer draws them all at once."""
        count = int(np.prod(shape[1:]))
        elements = np.arange(count, dtype=np.uint32) + np.uint32(count * self.calls[stream])
        self.calls[stream] += 1
        of_stream = mix64(mix64(mix64(SEED) + self.iteration) + stream)
        keys = [mix64(of_stream + example) for example in range(shape[0])]
        bits = [mix32(mix32(elements + np.uint32(k % 2**32)) ^ np.uint32(k >> 32)) for k in keys]
        return ((np.array(bits) >> 8) / 2**24).astype(np.float32).reshape(shape)

    def uniform(self, shape, minval=0.0, maxval=1.0, dtype=None, seed=None):
        unit = self.draw(self.streams[id(seed)][1], [int(size) for size in shape])
        return keras.ops.convert_to_tensor(minval + unit * (maxval - minval))

    def normal(self, shape, mean=0.0, stddev=1.0, dtype=None, seed=None):
        shape, stream = [int(size) for size in shape], self.streams[id(seed)][1]
        radius = np.sqrt(-2 * np.log(1 - self.draw(stream, shape)))
        unit = radius * np.cos(np.float32(2 * np.pi) * self.draw(stream, shape))
        return keras.ops.convert_to_tensor(mean + stddev * unit, "float32")

    def dropout(self, inputs, rate, noise_shape=None, seed=None):
        layer, stream = self.streams[id(seed)]
        stream += rate == getattr(layer, "recurrent_dropout", None)
        shape = [a or b for a, b in zip(noise_shape or inputs.shape, inputs.shape, strict=True)]
        return inputs * ((self.draw(stream, shape) >= rate) / np.float32(1 - rate))


def compiled(case):
    keras.config.set_dtype_policy(case.policy)
    model = case.build()
    options = {name: getattr(case, name) for name in ("optimizer", "loss", "metrics")}
    model.compile(
        **{k: v() if callable(v) else v or None for k, v in (options | case.options).items()}
    )
    return model


def saved(model):
    """The config, and the variables that the trainer keeps, from a real .keras file."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        with zipfile.ZipFile(path) as archive:
            config, weights = archive.read("config.json"), archive.read("model.weights.h5")
    arrays = {}

    def keep(name, item):
        # The optimizer starts with its count of steps, and then any learning rate.
        is_counter = name in ("optimizer/vars/0", "optimizer/vars/1") and item.ndim == 0
        is_float = isinstance(item, h5py.Dataset) and item.dtype.kind == "f"
        if is_float and not is_counter and name.startswith(("layers/", "optimizer/")):
            arrays[name] = item[()].tolist()

    with h5py.File(io.BytesIO(weights)) as file:
        file.visititems(keep)
    return config.decode(), arrays


def make_input(case, tensor, examples, rng):
    shape = (examples, *(size or case.open_size for size in tensor.shape[1:]))
    if "int" in tensor.dtype:
        values = rng.integers(1, case.indices, shape, dtype=tensor.dtype)
    elif tensor.dtype == "bool":
        values = rng.random(shape) < 0.7
    else:
        values = rng.standard_normal(shape, dtype=np.float32)
    if case.padding is not None:
        # Anywhere in a sequence, but never all of one.
        gaps = rng.random(shape[:2]) < 0.4
        gaps[np.arange(examples), rng.integers(0, shape[1], examples)] = False
        values[gaps] = case.padding
    return values


def make_target(loss, shape, rng):
    *rows, columns = shape
    name = str(getattr(loss, "name", loss))
    if "categorical" in name:
        labels = rng.integers(0, columns, rows)
        return labels if "sparse" in name else np.eye(columns, dtype=np.float32)[labels]
    targets = rng.standard_normal(shape, dtype=np.float32)
    return np.float32(targets > 0) if "binary" in name else targets


def losses_by_output(model):
    if isinstance(model.loss, dict):
        keyed = isinstance(outputs_of(model), dict)
        return [model.loss.get(k) for k in (sorted(model.output) if keyed else model.output_names)]
    return model.loss if isinstance(model.loss, list) else [model.loss] * len(model.outputs)


def outputs_of(model):
    return getattr(model, "_outputs_struct", 0)


def make_batch(case, model, examples, rng):
    """The inputs, the targets and the sample weights, as three flat lists."""
    inputs = [make_input(case, tensor, examples, rng) for tensor in model.inputs]
    shapes = [(examples, *(size or case.open_size for size in y.shape[1:])) for y in model.outputs]
    if case.targets:
        targets = case.targets(rng, shapes)
    else:
        pairs = zip(losses_by_output(model), shapes, strict=True)
        targets = [make_target(loss, shape, rng) for loss, shape in pairs]
    weights = [np.float32(rng.uniform(0, 2, (examples, *shape))) for shape in case.sample_weights]
    return inputs, targets, weights


def run_step(model, training, batch):
    """Returns the scores so far. Only JAX cannot take a step eagerly by itself."""
    inputs, targets, weights = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
    data = [
        keras.tree.pack_sequence_as(getattr(model, "_inputs_struct", 0), inputs),
        keras.tree.pack_sequence_as(outputs_of(model), targets),
    ]
    if weights:
        data.append(keras.tree.pack_sequence_as(outputs_of(model) if weights[1:] else 0, weights))
    if keras.backend.backend() == "jax":
        with mock.patch.object(model, "reset_metrics"):
            step = model.train_on_batch if training else model.test_on_batch
            logs = step(*data, return_dict=True)
    else:
        logs = (model.train_step if training else model.test_step)(tuple(data))
    return {name: float(value) for name, value in logs.items()}


def flat_lists(batch):
    return [array.ravel().tolist() for array in keras.tree.flatten(batch)]


def describe(case, rng):
    """A request for the driver, and what it is made of."""
    model = compiled(case)
    # Zeros and ones would hide a weight that is left out.
    for weight in model.weights:
        if weight.dtype != "float32":
            continue
        spread = 0.3 if np.prod(weight.shape) < 500 else 0.03
        weight.assign_add(spread * rng.uniform(-1, 1, weight.shape).astype(np.float32))
    train = [make_batch(case, model, size, rng) for size in TRAINING_BATCHES]
    evaluate = [make_batch(case, model, size, rng) for size in EVALUATION_BATCHES]
    config, variables = saved(model)
    request = {
        "config": config,
        "seed": SEED,
        "variables": {path: np.ravel(values).tolist() for path, values in variables.items()},
        "backend": case.backend,
        "shapes": [array.shape[1:] for array in keras.tree.flatten(train[0])],
        "targets": len(train[0][1]),
        "sample_weights": len(train[0][2]),
        "train": [flat_lists(batch) for batch in train],
        "evaluate": [flat_lists(batch) for batch in evaluate],
    }
    return request, model, train, evaluate


def answer(name):
    seed = zlib.crc32(name.encode())
    keras.utils.set_random_seed(seed)
    request, model, train, evaluate = describe((CASES | REFUSED)[name], np.random.default_rng(seed))
    if name in REFUSED:
        return {"request": request}
    # An embedding's gradient is made dense, as it is on Keras's other backends. TensorFlow would
    # square each lookup's share of a row's gradient by itself.
    if keras.backend.backend() == "tensorflow":
        apply, dense = model.optimizer.apply_gradients, sys.modules["tensorflow"].convert_to_tensor
        model.optimizer.apply_gradients = lambda pairs: apply(
            [(None if gradient is None else dense(gradient), weight) for gradient, weight in pairs]
        )
    draws = TrainerDraws(model)
    expected = {"train": []}
    random = keras.src.backend.random
    with mock.patch.multiple(
        random, uniform=draws.uniform, normal=draws.normal, dropout=draws.dropout
    ):
        for iteration, batch in enumerate(train):
            draws.start(iteration)
            expected["train"].append(run_step(model, True, batch))
    model.reset_metrics()
    expected["evaluate"] = [run_step(model, False, batch) for batch in evaluate]
    expected["variables"] = saved(model)[1]
    return {"request": request, "expected": expected}


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
