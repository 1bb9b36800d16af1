"""The trainer against real Keras, on the CPU backend and on the host build of the GPU backend."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from all_cases import CASES, DIFFERENTIATED, REFUSED
from harness import BIN, TIMEOUT

TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
DEVICES = ("cpu", "host-gpu")


class Child:
    """Answers each line of JSON with another, and is started again if it dies."""

    def __init__(self, command, **variables):
        self.start = functools.partial(
            subprocess.Popen,
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = None

    def ask(self, question):
        self.process = self.process or self.start()
        print(json.dumps(question), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.close()
        pytest.fail("the child ended without an answer")

    def close(self):
        process, self.process = self.process, None
        if process is not None:
            process.communicate(timeout=TIMEOUT)
            assert process.returncode == 0


@pytest.fixture(scope="module")
def reference():
    """What Keras makes of a case. One process serves all those of a backend."""
    command = [sys.executable, Path(__file__).with_name("keras_reference.py")]
    children = {
        backend: Child(command, KERAS_BACKEND=backend, CUDA_VISIBLE_DEVICES="-1")
        for backend in ("tensorflow", "jax", "torch")
    }
    yield functools.cache(lambda name: children[(CASES | REFUSED)[name].backend].ask(name))
    for child in children.values():
        child.close()


@pytest.fixture(scope="module")
def trainer():
    plugins = BIN.parent / "tests/host-gpu"
    child = Child(
        [BIN.parent / "tests/parity_driver"],
        TRAINSHED_PLUGINS=str(plugins),
        TRAINSHED_BLAS_LIBRARY=str(plugins / "libhost_gpu.so"),
    )

    def run(request, *, refused=False, **changes):
        reply = child.ask({"device": "cpu"} | request | changes)
        assert ("error" in reply) == refused, reply.get("error")
        return reply

    yield run
    child.close()


def assert_matches(reply, expected, where, tolerance=TOLERANCE):
    for phase in ("train", "evaluate"):
        assert len(reply[phase]) == len(expected[phase]) > 1
        for step, (found, wanted) in enumerate(zip(reply[phase], expected[phase], strict=True)):
            close = pytest.approx(wanted, rel=tolerance["rtol"], abs=tolerance["atol"])
            assert found == close, f"{where}: {phase} batch {step}"
    assert reply["shapes"] == {k: list(np.shape(v)) for k, v in expected["variables"].items()}
    for path, wanted in expected["variables"].items():
        found = np.array(reply["variables"][path], float)
        np.testing.assert_allclose(
            found, np.ravel(wanted), equal_nan=False, err_msg=f"{where}: {path}", **tolerance
        )


def with_sgd(request, learning_rate):
    config = json.loads(request["config"])
    config["compile_config"]["optimizer"] = {
        "module": "keras.optimizers",
        "class_name": "SGD",
        "config": {"learning_rate": learning_rate},
    }
    return request | {"config": json.dumps(config), "evaluate": []}


def unit(vector):
    return vector / (np.linalg.norm(vector) or 1)


def check_finite_differences(trainer, request):
    """Along a random direction for each variable, with the same dropout on both sides."""
    request = with_sgd(request, 1.0) | {"train": request["train"][:1]}
    stepped = trainer(request)
    rng = np.random.default_rng(0)
    for path in stepped["trainable"]:
        start = np.array(request["variables"][path])
        gradient = start - stepped["variables"][path]
        # Leaning towards the gradient keeps the slope well above the loss's rounding.
        direction = unit(rng.standard_normal(start.shape)) + unit(gradient) / 2

        def loss(distance, path=path, start=start, direction=direction):
            moved = request["variables"] | {path: (start + distance * direction).tolist()}
            return trainer(request, variables=moved)["train"][0]["loss"]

        # A long step may cross a kink, and a short one loses digits.
        slopes = []
        close = pytest.approx(gradient @ direction, rel=0.01, abs=2e-4)
        for step in (1e-2, 1e-3, 2e-4):
            if close not in slopes:
                slopes.append((loss(step) - loss(-step)) / (2 * step))
        if close not in slopes:
            # Right beside a kink, only the side away from it has the gradient's slope.
            slopes += [(loss(step) - loss(0)) / step for step in (2e-4, -2e-4)]
        assert close in slopes, path


@pytest.mark.parametrize("name", CASES)
def test_training_matches_keras_and_finite_differences(reference, trainer, name):
    request, expected = reference(name)["request"], reference(name)["expected"]
    tolerance = TOLERANCE | CASES[name].tolerance
    for device in DEVICES:
        whole = trainer(request, device=device)
        assert_matches(whole, expected, device, tolerance)
        assert whole["caveats"] == []
        assert trainer(request, device=device) == whole, "a second run gave other bits"
        repeated = trainer(request, device=device, repeat_everything=True)
        assert repeated == whole, "recomputation gave other bits"

        unplanned = trainer(request, device=device, plan_only_largest=True)
        assert unplanned == whole, "a batch of a size that was not planned gave other bits"

        if not whole["splits"]:
            continue
        split = trainer(request, device=device, micro_batch=4)
        if CASES[name].mixes_examples:
            assert "BatchNormalization" in split["caveats"][0]
        else:
            assert split["caveats"] == []
            assert_matches(split, expected, f"{device} in micro-batches", tolerance)

    # Had the weights hardly moved, any gradient would have passed.
    moves = [
        np.subtract(whole["variables"][p], request["variables"][p]) for p in whole["trainable"]
    ]
    assert max(np.abs(move).max() for move in moves) > 5e-3
    if name in DIFFERENTIATED:
        check_finite_differences(trainer, request)


@pytest.mark.parametrize("words", REFUSED)
def test_all_else_is_refused_by_name(reference, trainer, words):
    error = trainer(reference(words)["request"], refused=True)["error"]
    assert error.startswith("UNIMPLEMENTED: ")
    assert words in error


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_loss_that_is_not_finite_is_named(reference, trainer, device):
    request = reference("dense_relu")["request"]
    batches = [[list(array) for array in batch] for batch in request["train"]]
    batches[2][0][0] = 3e38
    reply = trainer(request, device=device, train=batches)
    assert [scores.get("first_bad_step") for scores in reply["train"]] == [None, None, 3, 3]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([[5], [2]], "takes batches of shape (None, 4), but each example has shape (5,)"),
        ([[4], [3]], "need targets of shape (2,) for each example, but they have shape (3,)"),
        ([[4], [4], [2]], "the model has 1 input, but the data has 2"),
    ],
)
def test_data_of_another_shape_is_an_error(reference, trainer, shapes, words):
    error = trainer(reference("dense_relu")["request"], shapes=shapes, refused=True)["error"]
    assert error.startswith("INVALID_ARGUMENT: ")
    assert words in error


def test_a_last_dimension_of_one_may_be_missing_or_extra(reference, trainer):
    request = reference("binary")["request"]
    assert trainer(request, shapes=[[4, 1], []]) == trainer(request)
