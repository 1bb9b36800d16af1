"""`trainshed.fit`. Each check runs in the process that has Keras."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import trainshed
from fit_checks import as_user, printed
from keras_side import assert_close, assert_same_history, build, examples, state_of
from relay import Relay


@pytest.fixture
def run(shed, in_keras):
    shed.start()
    return lambda check, *args: in_keras(as_user, shed.env, shed.workdir, check, *args)


def check_fits_in_turn():
    ours, theirs, (x, y) = build("classifier"), build("classifier"), examples(50)
    first = {"epochs": 2, "batch_size": 8, "validation_split": 0.2, "shuffle": False}
    second = {"epochs": 4, "initial_epoch": 2, "validation_data": (x[:9], y[:9]), "shuffle": False}
    for keywords in (first, second | {"callbacks": [], "class_weight": None}):
        history, out, err = printed(lambda k=keywords: trainshed.fit(ours, x, y.tolist(), **k))
        expected = theirs.fit(x, y, verbose=0, **keywords)
        assert_same_history(history.history, expected.history)
        assert history.epoch == expected.epoch
        assert history.params["steps"] == expected.params["steps"]
        assert history is ours.history
        assert_close(state_of(ours), state_of(theirs))
        assert "━━━━" in out
        assert "Keras itself" not in err
        for model in (ours, theirs):
            model.optimizer.learning_rate = 0.003
    for model in (ours, theirs):
        model.fit(x, y, shuffle=False, verbose=0)
    assert_close(state_of(ours), state_of(theirs))


def test_it_updates_the_model_as_its_own_fit_would(run, shed):
    run(check_fits_in_turn)
    assert [job["results"]["fetched"] for job in shed.json("list")] == [True, True]


def check_files_and_two_inputs(address, token):
    import keras

    def make():
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((4, 3)), keras.Input((4, 1))]
        joined = keras.layers.Flatten()(keras.layers.Concatenate()(inputs))
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        model.compile("sgd", "mse")
        return model

    x, y = examples(20)
    np.savez("data.npz", pictures=x, y=y)
    theirs = make()
    theirs.fit([x, x[..., :1]], y, verbose=0)
    with trainshed.connect(address, token) as remote:
        for client in (None, remote):
            ours = make()
            inputs = ["data.npz:pictures", x[..., :1]]
            trainshed.fit(ours, inputs, "data.npz", engine="native", verbose=0, client=client)
            assert_close(state_of(ours), state_of(theirs))


def test_files_and_arrays_mix_here_and_across_a_network(run, shed):
    with Relay(shed.home) as relay:
        run(check_files_and_two_inputs, relay.address, relay.token)


def check_refusals():
    import keras

    x, y = examples(10)
    frozen, spared = build("classifier"), build("classifier")
    frozen.layers[-1].bias.trainable = False
    spared.optimizer.exclude_from_weight_decay(var_names=["bias"])

    def relu(inputs):
        return inputs

    def mse(targets, outputs):
        return keras.ops.abs(outputs)

    own_activation, own_loss = build("classifier"), build("classifier")
    own_activation.layers[1].activation = relu
    own_loss.compile("adam", mse)
    for model, keywords, problem in [
        (own_activation, {}, "custom activation relu"),
        (own_loss, {}, "custom loss mse"),
        (build("unsupported"), {}, "GroupNormalization"),
        (build("unsupported"), {"callbacks": [keras.callbacks.History()]}, "GroupNormalization"),
        (frozen, {}, "freezing"),
        (spared, {}, "exclude_from_weight_decay"),
    ]:
        with pytest.raises(trainshed.Unsupported, match=problem):
            trainshed.fit(model, x, y, engine="native", **keywords)

    # What is wrong is never left to Keras.
    model = build("classifier")
    with pytest.raises(ValueError, match="of y has the label"):
        trainshed.fit(model, x, y + 3)
    with pytest.raises(ValueError, match="memroy"):
        trainshed.fit(model, x, y, memroy="1G")
    before = state_of(model)
    with pytest.raises(trainshed.JobFailed, match="NaN or infinite at step 1"):
        trainshed.fit(model, x * np.nan, y)
    assert_close(state_of(model), before)


def test_native_names_what_it_lacks(run, shed):
    run(check_refusals)
    assert len(shed.json("list")) == 1


def check_interrupt():
    screen = mock.Mock(encoding="utf-8", write=mock.Mock(side_effect=KeyboardInterrupt))
    with contextlib.redirect_stdout(screen), pytest.raises(KeyboardInterrupt):
        trainshed.fit(build("classifier"), *examples(10_000), epochs=10_000, batch_size=1)


def test_an_interrupt_cancels_the_job(run, shed):
    run(check_interrupt)
    assert shed.wait("1")["state"] == "cancelled"


def check_fallback():
    import keras

    ours, theirs, (x, y) = build("unsupported"), build("unsupported"), examples(20)
    np.save("x.npy", x)
    stops = [keras.callbacks.EarlyStopping("loss", min_delta=100) for _ in range(2)]
    keywords = {"epochs": 5, "shuffle": False, "class_weight": {0: 3, 1: 1, 2: 1}, "verbose": 0}
    history, _, err = printed(
        lambda: trainshed.fit(ours, "x.npy", y, callbacks=stops[:1], **keywords)
    )
    assert "training with Keras itself" in err
    assert "GroupNormalization" in err
    assert_same_history(history.history, theirs.fit(x, y, callbacks=stops[1:], **keywords).history)
    assert_close(state_of(ours), state_of(theirs))
    assert stops[0].stopped_epoch == stops[1].stopped_epoch == 1


@pytest.mark.release_only
def test_auto_has_keras_do_the_rest_and_says_so(run):
    run(check_fallback)
