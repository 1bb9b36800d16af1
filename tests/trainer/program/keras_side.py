"""What the tests have Keras do. Functions that need Keras run through the fixture `in_keras`."""

import os
import warnings

import numpy as np

from benchmarks.models import WORKLOADS

FIT = ("fit", "model.keras", "--x", "x.npy", "--y", "y.npy")


def start():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras  # noqa: F401


def examples(count):
    x = np.random.default_rng(0).normal(size=(count, 4, 3)).astype("float32")
    return x, x.sum(axis=1).argmax(axis=1)


def save_arrays(folder, x, y):
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)


def build_forked():
    """Dictionaries of inputs and outputs, metrics with counts, and a schedule."""
    import keras
    from keras import layers

    inputs = {"steps": keras.Input((4, 3), name="steps"), "extra": keras.Input((1,), name="extra")}
    joined = layers.Concatenate()([layers.Flatten()(inputs["steps"]), inputs["extra"]])
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2")(joined)
    outputs = {
        "kind": layers.Dense(3, "softmax")(hidden),
        "bit": layers.Dense(1, "sigmoid")(hidden),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.Nadam(keras.optimizers.schedules.CosineDecay(0.02, 12)),
        {"kind": "sparse_categorical_crossentropy", "bit": "binary_crossentropy"},
        loss_weights={"kind": 1.0, "bit": 0.5},
        metrics={"bit": ["auc", "recall"]},
        weighted_metrics={"kind": ["accuracy"]},
    )
    return model


def build(name):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    if name in WORKLOADS:
        return WORKLOADS[name].build()
    if name == "forked":
        return build_forked()
    if name == "masked":
        model = keras.Sequential(
            [keras.Input((4, 3)), layers.Masking(), layers.Dense(3, "softmax")]
        )
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model
    middle = {
        "penalized": lambda: [layers.Dense(4, activity_regularizer="l2")],
        "normalized": lambda: [layers.Normalization()],
        "classifier": list,
        "random": lambda: [layers.Dropout(0.3), layers.BatchNormalization()],
        "wide": lambda: [layers.Dense(4096, "relu"), layers.BatchNormalization()],
        "unsupported": lambda: [
            layers.GroupNormalization(2, gamma_constraint="non_neg", name="odd_one")
        ],
    }[name]()
    start = [keras.Input((4, 3)), layers.Flatten(), layers.Dense(8, "tanh")]
    model = keras.Sequential([*start, *middle, layers.Dense(3, "softmax")])
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", None, ["accuracy"]
    )
    return model


def save(name, path):
    build(name).save(path)


def state_of(model):
    return [np.array(variable) for variable in model.weights + model.optimizer.variables]


def load(path):
    """The weights and the optimizer's variables. Keras only warns if it has to skip the latter."""
    import keras

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return state_of(keras.saving.load_model(path))


def train(path, x, y, **keywords):
    import keras

    model = keras.saving.load_model(path)
    return model.fit(x, y, verbose=0, **keywords).history, state_of(model)


def accuracy(path, x, y):
    import keras

    return (keras.saving.load_model(path).predict(x, 500, verbose=0).argmax(1) == y).mean()


def assert_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def assert_same_history(actual, expected):
    assert list(actual) == list(expected)
    assert_close(actual.values(), expected.values())
