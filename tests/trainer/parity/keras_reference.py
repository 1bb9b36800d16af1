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
import tensorflow as tf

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
        return tf.constant(minval + unit * (maxval - minval))

    def dropout(self, inputs, rate, noise_shape=None, seed=None):
        layer, stream = self.streams[id(seed)]
        stream += rate == getattr(layer, "recurrent_dropout", None)
        shape = [a or b for a, b in zip(noise_shape or inputs.shape, inputs.shape, strict=True)]
        return inputs * ((self.draw(stream, shape) >= rate) / np.float32(1 - rate))


def compiled(case):
    model = case.build()
    options = {name: getattr(case, name) for name in ("optimizer", "loss", "metrics")}
    model.compile(**{k: v() if callable(v) else v or None for k, v in options.items()})
    return model


def saved(model):
    """The config, and the variables that the trainer keeps, from a real .keras file."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        with zipfile.ZipFile(path) as archive:
            config, weights = archive.read("config.json"), archive.read("model.weights.h5")
    arrays = {}

    def keep(name, item):
        if getattr(item, "ndim", 0) > 0 and name.startswith(("layers/", "optimizer/")):
            arrays[name] = item[()].tolist()

    with h5py.File(io.BytesIO(weights)) as file:
        file.visititems(keep)
    return config.decode(), arrays


def make_input(case, tensor, examples, rng):
    shape = (examples, *(size or case.open_size for size in tensor.shape[1:]))
    if tensor.dtype == "int32":
        values = rng.integers(1, case.indices, shape, dtype=np.int32)
    else:
        values = rng.standard_normal(shape, dtype=np.float32)
    if case.padding is not None:
        # Anywhere in a sequence, but never all of one.
        gaps = rng.random(shape[:2]) < 0.4
        gaps[np.arange(examples), rng.integers(0, shape[1], examples)] = False
        values[gaps] = case.padding
    return values


def make_batch(case, model, examples, rng):
    inputs = [make_input(case, tensor, examples, rng) for tensor in model.inputs]
    *rows, columns = (examples, *model.outputs[0].shape[1:])
    loss = str(getattr(model.loss, "name", model.loss))
    if "categorical" in loss:
        labels = rng.integers(0, columns, rows)
        return [*inputs, labels if "sparse" in loss else np.eye(columns, dtype=np.float32)[labels]]
    targets = rng.standard_normal((*rows, columns), dtype=np.float32)
    return [*inputs, np.float32(targets > 0) if "binary" in loss else targets]


def run_step(model, step, batch):
    *inputs, targets = map(tf.constant, batch)
    x = keras.tree.pack_sequence_as(getattr(model, "_inputs_struct", 0), inputs)
    return {name: float(value) for name, value in step((x, targets)).items()}


def describe(case, rng):
    """A request for the driver, and what it is made of."""
    model = compiled(case)
    # Zeros and ones would hide a weight that is left out.
    for weight in model.weights:
        spread = 0.3 if np.prod(weight.shape) < 500 else 0.03
        weight.assign_add(spread * rng.uniform(-1, 1, weight.shape).astype(np.float32))
    train = [make_batch(case, model, size, rng) for size in TRAINING_BATCHES]
    evaluate = [make_batch(case, model, size, rng) for size in EVALUATION_BATCHES]
    config, variables = saved(model)
    request = {
        "config": config,
        "seed": SEED,
        "variables": {path: np.ravel(values).tolist() for path, values in variables.items()},
        "shapes": [array.shape[1:] for array in train[0]],
        "train": [[array.ravel().tolist() for array in batch] for batch in train],
        "evaluate": [[array.ravel().tolist() for array in batch] for batch in evaluate],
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
    apply = model.optimizer.apply_gradients
    model.optimizer.apply_gradients = lambda pairs: apply(
        [(tf.convert_to_tensor(gradient), weight) for gradient, weight in pairs]
    )
    draws = TrainerDraws(model)
    expected = {"train": []}
    random = keras.src.backend.random
    with mock.patch.multiple(random, uniform=draws.uniform, dropout=draws.dropout):
        for iteration, batch in enumerate(train):
            draws.start(iteration)
            expected["train"].append(run_step(model, model.train_step, batch))
    model.reset_metrics()
    expected["evaluate"] = [run_step(model, model.test_step, batch) for batch in evaluate]
    expected["variables"] = saved(model)[1]
    return {"request": request, "expected": expected}


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
