"""`trainshed fit` with what compile() and fit()'s weights decide, against Keras."""

import json
import subprocess

import h5py
import numpy as np
import pytest

import keras_side
from harness import BIN, TIMEOUT
from keras_side import FIT, assert_close, assert_same_history
from test_fit_command import history_of, killed_at
from test_fit_files import WEIGHTS, members_of, zipped

IN_ORDER = ("--epochs=2", "--batch-size=16", "--no-shuffle", "--keras-backend=jax")
RESULTS = ("--output=out.keras", "--history=history.json")
KEYWORDS = {"epochs": 2, "batch_size": 16, "shuffle": False}
NAMED = ("--x=steps=x.npy", "--x=extra=more.npz:extra", "--y=kind=y.npy", "--y=bit=more.npz:bit")


def assert_as_in_keras(shed, in_keras, x, y, **keywords):
    history, state = in_keras(
        keras_side.train, shed.workdir / "model.keras", x, y, **KEYWORDS, **keywords
    )
    assert_same_history(history_of(shed), dict(sorted(history.items())))
    assert_close(in_keras(keras_side.load, shed.workdir / "out.keras"), state)


def said_by_trainer(shed, *words):
    command = [BIN / "trainshed-trainer", *words, "--plan"]
    done = subprocess.run(
        command, cwd=shed.workdir, env=shed.env, timeout=TIMEOUT, capture_output=True, check=False
    )
    assert (done.returncode == 0) == (done.stderr == b"")
    return done.stderr.decode()


def copy_as_saved_by(version, source, destination):
    metadata = {"metadata.json": json.dumps({"keras_version": version})}
    destination.write_bytes(zipped(members_of(source) | metadata))


@pytest.fixture
def forked(small, in_keras):
    """Saves the model of keras_side.build_forked, and returns its inputs, targets and weights."""
    in_keras(keras_side.save, "forked", small.workdir / "model.keras")
    x, y = keras_side.examples(100)
    rng = np.random.default_rng(1)
    more = {name: rng.uniform(0, 2, (100, 1)).astype("float32") for name in ("extra", "w", "v")}
    more["bit"] = np.float32(more["extra"] > 1)
    np.savez(small.workdir / "more.npz", **more)
    weights = {"kind": more["w"], "bit": more["v"]}
    return {"steps": x, "extra": more["extra"]}, {"kind": y, "bit": more["bit"]}, weights


def test_named_arrays_are_sent_and_train_as_in_keras(small, in_keras, forked):
    x, y, weights = forked
    named = ("--sample-weight=kind=more.npz:w", "--sample-weight=bit=more.npz:v")
    small.cli(*FIT[:2], *NAMED, *named, *IN_ORDER, *RESULTS, "--validation-split=.2", "--upload")
    assert_as_in_keras(small, in_keras, x, y, sample_weight=weights, validation_split=0.2)


def test_killed_between_steps_it_ends_with_the_same_bits(small, forked):
    # Without names, a dictionary's arrays go in the order of its keys.
    arrays = ("--x=more.npz:extra", "--x=x.npy", "--y=more.npz:bit", "--y=y.npy")
    flags = ("--sample-weight=more.npz:w", "--epochs=2", "--seed=1", "--checkpoint-steps=3")
    small.cli(*FIT[:2], *NAMED, *flags, "--output=whole.keras", "--history=whole.json")
    small.cli(*FIT[:2], *arrays, *flags, *RESULTS, *killed_at(small, 4, 4), "--retries=2")
    assert len(small.status("2")["attempts"]) == 3
    assert members_of(small.workdir / "out.keras") == members_of(small.workdir / "whole.keras")
    assert history_of(small) == history_of(small, "whole.json")


@pytest.mark.parametrize("validation", ["split", "weighted"])
def test_class_weights_apply_to_training_alone(small, in_keras, validation):
    x, y = keras_side.examples(100)
    weights = np.linspace(0, 3, 100, dtype="float32")
    # A file that has the whole name wins over NAME=FILE.
    (small.workdir / "y.npy").rename(small.workdir / "a=y.npy")
    np.save(small.workdir / "w.npy", weights)
    arrays = ("--validation-x=x.npy", "--validation-y=a=y.npy", "--validation-sample-weight=w.npy")
    flags, keywords = {
        "split": (["--validation-split=.25"], {"validation_split": 0.25}),
        "weighted": (arrays, {"validation_data": (x, y, weights)}),
    }[validation]
    small.cli(*FIT[:4], "--y=a=y.npy", "--class-weight=0:0.2,2:3", *flags, *IN_ORDER, *RESULTS)
    assert_as_in_keras(small, in_keras, x, y, class_weight={0: 0.2, 2: 3}, **keywords)


@pytest.mark.usefixtures("forked")
def test_arrays_that_do_not_fit_the_model_are_named(small):
    for words, problem in [
        ((*NAMED, "--y=other=y.npy"), "no output named 'other', but only bit, kind"),
        ((*NAMED, "--y=kind=y.npy"), "the output 'kind' is given twice"),
        ((*NAMED, "--y=y.npy"), "y.npy needs the name of its output"),
        (NAMED[1:], "the input 'steps' has no array"),
        (NAMED[:3], "no targets for the model's output 'bit'"),
        ((*NAMED[:2], "--y=y.npy"), "the model has 2 outputs, but the data has targets for 1"),
        ((*NAMED, "--class-weight=0:2"), "--class-weight needs one output"),
        ((*NAMED, "--sample-weight=x.npy"), "sample weights of shape (4, 3)"),
    ]:
        assert problem in said_by_trainer(small, "model.keras", *words)


@pytest.mark.usefixtures("forked")
def test_files_of_releases_that_differ_are_refused(small, in_keras):
    in_keras(keras_side.save, "penalized", small.workdir / "penalized.keras")
    in_keras(keras_side.save, "classifier", small.workdir / "plain.keras")
    for name, arrays, refused, accepted, problem in [
        ("plain.keras", FIT[2:], "3.3.3", "3.4.0", "leaves options such as activity_regularizer"),
        ("model.keras", NAMED, "3.6.0", "3.10.0", "reports the losses of several outputs"),
        ("penalized.keras", FIT[2:], "3.13.2", "3.14.0.dev1", "does not divide an activity"),
    ]:
        said = {}
        for version in (refused, accepted):
            copy_as_saved_by(version, small.workdir / name, small.workdir / "old")
            said[version] = said_by_trainer(small, "old", *arrays)
        assert f"unsupported: old was saved by Keras {refused}, which {problem}" in said[refused]
        assert "save it again" in said[refused]
        assert said[accepted] == ""


def test_metrics_count_masked_steps_as_the_files_release_does(small, in_keras):
    in_keras(keras_side.save, "masked", small.workdir / "model.keras")
    x, _ = keras_side.examples(100)
    x[::2, 2:] = 0
    keras_side.save_arrays(small.workdir, x, y := x.argmax(axis=2))
    histories = {}
    for version in ("3.12.0", "3.11.3"):
        copy_as_saved_by(version, small.workdir / "model.keras", small.workdir / "old")
        small.cli("fit", "old", *FIT[2:], *IN_ORDER, *RESULTS, "--keras-backend=tensorflow")
        histories[version] = history_of(small)
    # The reference is on JAX, where even the newest release counts them in training.
    assert_as_in_keras(small, in_keras, x, y)
    assert histories["3.12.0"]["loss"] == histories["3.11.3"]["loss"]
    assert histories["3.12.0"]["accuracy"] != histories["3.11.3"]["accuracy"]


def test_a_count_that_training_leaves_is_saved_as_it_was(small, in_keras):
    folder, count = small.workdir, "layers/normalization/vars/2"
    in_keras(keras_side.save, "normalized", folder / "model.keras")
    members = members_of(folder / "model.keras")
    (folder / "weights.h5").write_bytes(members[WEIGHTS])
    with h5py.File(folder / "weights.h5", "r+") as weights:
        weights[count][()] = 2**24 + 1
    members[WEIGHTS] = (folder / "weights.h5").read_bytes()
    (folder / "model.keras").write_bytes(zipped(members))
    small.cli(*FIT, *IN_ORDER, *RESULTS)
    assert_as_in_keras(small, in_keras, *keras_side.examples(100))
    (folder / "weights.h5").write_bytes(members_of(folder / "out.keras")[WEIGHTS])
    with h5py.File(folder / "weights.h5") as weights:
        assert weights[count][()] == 2**24 + 1
