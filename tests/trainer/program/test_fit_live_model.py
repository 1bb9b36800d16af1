"""`trainshed.fit` follows the model as it is now, or refuses it, where its file would differ."""

import random

import numpy as np
import pytest

import trainshed
from fit_checks import assert_fits_alike, keras_process, on

X = np.random.default_rng(0).normal(size=(16, 2, 3)).astype("float32")
Y = X[:, 0, :2] * 3


@pytest.fixture(scope="module")
def process(request):
    with keras_process(request.param) as call:
        yield call


@pytest.fixture
def run(process, shed):
    shed.start()
    return lambda check, *args: process(shed, check, *args)


def recurrent():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    last = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.1), name="last")
    inner = keras.Sequential([layers.Dense(3, name="a"), layers.Dense(3, name="b")], name="inner")
    stack = [keras.Input((2, 3)), layers.LSTM(3, name="lstm"), inner, layers.LeakyReLU(), last]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


def check_changes_are_followed():
    import keras

    def compiled_parts(model):
        # Keras keeps the metrics of an earlier compile, and never looks at `loss` again.
        model.compile("sgd", keras.losses.Huber(delta=0.3))
        model.loss = "mae"
        model.optimizer = keras.optimizers.Adam(0.5)
        model.optimizer.learning_rate = 0.05

    def frozen_parts(model):
        model.get_layer("lstm").cell.trainable = False
        inner = model.get_layer("inner")
        inner.trainable = False
        inner.get_layer("b").trainable = True
        inner.compile("adam", "mse")

    def attributes(model):
        first, last = model.get_layer("inner").get_layer("a"), model.get_layer("last")
        # The first comes too late to count, and the other two count.
        first.kernel_regularizer = keras.regularizers.L1(1.0)
        first.bias.regularizer = keras.regularizers.L2(0.5)
        last.kernel.regularizer = None
        first.activation = keras.ops.tanh
        model.layers[2].negative_slope = 0.9

    for change in (compiled_parts, frozen_parts, attributes):

        def make(_, change=change):
            model = recurrent()
            change(model)
            return model, {"x": X, "y": Y, "epochs": 2, "batch_size": 8, "shuffle": False}

        (ours, _), (theirs, _), _ = assert_fits_alike(make)
        # What was changed for the file's sake has been put back.
        for one, other in zip(ours._flatten_layers(), theirs._flatten_layers(), strict=True):
            assert one.trainable == other.trainable
            assert getattr(one, "compiled", None) == getattr(other, "compiled", None)
            regularizers = [getattr(each, "kernel_regularizer", None) for each in (one, other)]
            assert type(regularizers[0]) is type(regularizers[1])


@on("torch", "tensorflow", "jax")
def test_what_changed_after_building_or_compiling_is_followed(run):
    run(check_changes_are_followed)


def refusal_of(model):
    try:
        trainshed.fit(model, X, Y, engine="native", seed=1)
    except trainshed.Unsupported as error:
        return str(error)
    return "it was trained"


def check_the_rest_is_refused():
    import keras

    class L2(keras.regularizers.L2):
        def __call__(self, weights):
            return 0.0

    def assign(owner, name):
        return lambda model: setattr(owner(model), name, lambda *args, **kwargs: None)

    def last(model):
        return model.get_layer("last")

    def freeze_after_a_step(model):
        model.optimizer.build(model.trainable_variables)
        last(model).trainable = False

    def change_a_loss(model):
        model.compile("sgd", loss := keras.losses.BinaryCrossentropy())
        loss.from_logits = True

    changes = {
        **{name: assign(lambda model: model, name) for name in ("compute_loss", "compute_metrics")},
        **{name: assign(lambda model: model, name) for name in ("train_step", "test_step")},
        "call that was assigned to the layer last": assign(last, "call"),
        "call that was assigned to the layer lstm_cell": assign(lambda m: m.layers[0].cell, "call"),
        "update_step": assign(lambda model: model.optimizer, "update_step"),
        "custom regularizer L2": lambda model: setattr(last(model).bias, "regularizer", L2()),
        "freezing single": lambda model: setattr(model.layers[0].cell.bias, "trainable", False),
        "built for other weights": freeze_after_a_step,
        "supports_masking of": lambda model: setattr(last(model), "supports_masking", False),
        "bias of the layer last": lambda model: setattr(last(model), "use_bias", False),
        "cell.activity_regularizer": lambda model: setattr(
            model.layers[0].cell, "activity_regularizer", keras.regularizers.L2()
        ),
        "the metric extra": lambda model: setattr(model, "extra", keras.metrics.Mean("extra")),
        "activation of": lambda model: setattr(last(model), "activation", keras.ops.gelu),
        "from_logits": change_a_loss,
        "loss_weights": lambda model: model.compile("sgd", "mse", [keras.Variable(2.0)]),
        "epsilon": lambda _: keras.config.set_epsilon(1e-3),
        "floatx": lambda _: keras.config.set_floatx("float64"),
    }
    for problem, change in changes.items():
        model = recurrent()
        change(model)
        generator = random.getstate()
        try:
            assert problem in refusal_of(model), problem
        finally:
            keras.config.set_epsilon(1e-7)
            keras.config.set_floatx("float32")
        assert random.getstate() == generator

    scaling = keras.layers.Normalization()
    model = keras.Sequential([keras.Input((2, 3)), scaling, recurrent()])
    model.compile("sgd", "mse")
    scaling.mean = scaling.mean + 1
    assert "the mean of" in refusal_of(model)


@on("torch", "tensorflow", "jax")
def test_what_no_file_can_hold_is_refused_by_name(run, shed):
    run(check_the_rest_is_refused)
    assert shed.json("list") == []


def check_several_outputs():
    import keras

    def make(_):
        keras.utils.set_random_seed(0)
        inputs = {"z": keras.Input((3,), name="first"), "a": keras.Input((3,), name="second")}
        joined = keras.layers.Concatenate()([inputs["z"], inputs["a"]])
        outputs = [keras.layers.Dense(2, name="size")(joined)]
        outputs.append(keras.layers.Dense(3, "softmax", name="kind")(joined))
        model = keras.Model(inputs, outputs)
        rate = keras.optimizers.schedules.CosineDecay(0.1, 5)
        losses = {"kind": "sparse_categorical_crossentropy", "size": "mse"}
        model.compile(keras.optimizers.Adam(rate), losses, metrics={"kind": ["accuracy"]})
        x, y = {"z": X[:, 0], "a": X[:, 1]}, {"kind": X[:, 1].argmax(1), "size": Y}
        weighted = {"sample_weight": abs(X[:, 0, 0]), "validation_data": (x, y)}
        y = [y["size"], y["kind"]]
        return model, {"x": x, "y": y, "epochs": 2, "batch_size": 6, "shuffle": False} | weighted

    assert_fits_alike(make)


@on("torch")
def test_dicts_weights_and_stock_schedules_need_no_python_in_the_job(run, shed):
    run(check_several_outputs)
    assert shed.json("list")[0]["spec"]["command"][0] == "trainshed-trainer"
