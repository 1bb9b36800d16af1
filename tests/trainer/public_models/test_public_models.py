"""Models as their authors wrote them, through `trainshed.fit(engine="native")`, against Keras."""

import ast
import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import comparison

# Read from the sources, since importing them would load Keras into this process.
MODELS = [
    f"{module}.{node.name}"
    for module in ("applications", "sequences", "tables", "vision")
    for node in ast.parse((Path(__file__).parent / f"corpus/{module}.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]
QUICK = ("sequences.transformer_classifier", "vision.resnext_with_squeeze_and_excitation")
# The models that the trainer cannot train, and what its refusal must name.
REFUSED = {
    "applications.convnext_tiny": "LayerScale",
    "tables.mlp_with_a_norm_constraint": "constraint",
    "vision.next_frame_predictor": "ConvLSTM2D",
    "vision.scan_classifier": "Conv3D",
    "vision.segmenter_with_dice_loss": "Dice",
}
# The others run on JAX.
BACKENDS = {
    "vision.unet_with_valid_convolutions": "tensorflow",
    "vision.mnist_convnet": "torch",
}


def as_user(environment, folder, check, *args):
    with mock.patch.dict(os.environ, environment), contextlib.chdir(folder):
        check(*args)


@pytest.fixture(scope="module")
def processes():
    """One for each of Keras's backends. Those that start during a test are ended with it."""
    with contextlib.ExitStack() as stack:
        pools = {}
        for backend in {"jax", *BACKENDS.values()}:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            pools[backend] = stack.enter_context(pool)
            pool.submit(os.getpid).result()
        yield pools


@pytest.fixture
def run(shed, processes):
    def run_check(check, name, *args):
        backend = BACKENDS.get(name, "jax")
        environment = shed.env | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "2"}
        process = processes[backend]
        process.submit(as_user, environment, shed.workdir, check, name, *args).result()

    shed.start()
    return run_check


def marked(name):
    slow = [] if name in QUICK else [pytest.mark.full, pytest.mark.release_only]
    return pytest.param(name, marks=slow)


@pytest.mark.parametrize("name", [marked(name) for name in MODELS if name not in REFUSED])
def test_it_trains_as_in_keras(run, name):
    run(comparison.check_matches_keras, name)


@pytest.mark.parametrize("name", [marked(name) for name in REFUSED])
def test_the_refusal_names_what_is_missing(run, name):
    run(comparison.check_is_refused, name, REFUSED[name])


@pytest.mark.parametrize("name", [marked("applications.mobilenet")])
def test_a_wrong_gradient_would_be_caught_in_a_deep_network(run, name):
    run(comparison.check_wrong_gradients_are_caught, name)
