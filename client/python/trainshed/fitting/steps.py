"""The steps of a fit in a job: by the built-in trainer, or by Keras once that has refused."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy

from trainshed.errors import TrainshedError, Unsupported
from trainshed.files.temporary import scratch_folder
from trainshed.fitting import model_file
from trainshed.fitting.batches import Arranger, Batch, check_numbers
from trainshed.fitting.trainer_process import TrainerProcess
from trainshed.units import MIB

Logs = dict[str, float]

_LOGS_INTERVAL = 0.05
# A smaller plan is not worth giving up while callbacks run.
_LARGE_PLAN = 64 * MIB
# What Python may add to its memory within an epoch, and how many batches may be on their way.
_PYTHONS_MARGIN = 32 * MIB
_BATCHES_AHEAD = 4


def bytes_of(variables: list[Any]) -> int:
    return sum(4 * math.prod(variable.shape) for variable in variables)


class KerasSteps:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._logs: Logs = {}

    def run(self, data: Any, *, training: bool) -> None:
        model = self._model
        step = model.train_on_batch if training else model.test_on_batch
        # It would reset the metrics, which are to be those of the whole epoch.
        vars(model)["reset_metrics"] = lambda: None
        try:
            self._logs = step(*keras.utils.unpack_x_y_sample_weight(data), return_dict=True)
        finally:
            del vars(model)["reset_metrics"]

    def logs(self, *, exact: bool) -> Logs:
        return dict(self._logs)

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def share_state(self) -> None:
        """The model has it already."""

    rest = close = share_state


class TrainerSteps:
    """The weights and the optimizer's state pass between the model and the trainer as needed."""

    def __init__(self, model: Any, seed: int, *, validates: bool) -> None:
        self._model, self._seed, self._validates = model, seed, validates
        self._process = TrainerProcess()
        self._closing = contextlib.ExitStack()
        self._closing.callback(self._process.close)
        self.budget = self._process.budget
        self._arranger = Arranger(model)
        # What the trainer's file of the model says. It starts with the caller's.
        self._described = (self._compiled_parts(), model_file.settings_of(model))
        self._has_trained = False
        # The trainer's plan, and the batches that it was made for.
        self._plan: dict[str, Any] | None = None
        self._shapes: dict[str, Any] = {}
        self._sizes = {True: 0, False: 0}
        self._proven_sizes: set[tuple[bool, int]] = set()
        self._variables: list[Any] = []
        # Which side may have newer values than the other.
        self._trainer_is_ahead, self._model_is_ahead = False, True
        self._iteration = 0
        self._rate: float | None = None
        self._logs: Logs = {}
        self._logs_asked_at = 0.0
        self._logs_are_coming = False

    def close(self) -> None:
        self._closing.close()

    def run(self, data: Any, *, training: bool) -> None:
        """Raises Unsupported before it has changed anything."""
        batch = self._arranger.arrange(*keras.utils.unpack_x_y_sample_weight(data))
        examples = len(batch.inputs[0])
        for array in batch.arrays():
            check_numbers("a batch", array.dtype)
            if examples == 0 or array.shape[:1] != (examples,):
                raise Unsupported("a batch is empty, or its arrays differ in length")
        if self._model_is_ahead:
            self._follow_settings()
        if not training:
            batch = self._with_planned_weights(batch)
        if self._plan is None or examples > self._sizes[training] or batch.shapes() != self._shapes:
            self._make_plan(batch, training)
        if not self._try_step(batch, training):
            self._sizes[training] = examples
            self._make_plan(batch, training)
            self._try_step(batch, training)

    def _try_step(self, batch: Batch, training: bool) -> bool:
        """False for a size of batch that needs a plan of its own, which a smaller one can."""
        if self._model_is_ahead:
            self._write_state()
        examples = len(batch.inputs[0])
        request = {"do": "train" if training else "evaluate", "examples": examples}
        if training:
            # As text, since JSON has no NaN.
            request["rate"] = repr(self._learning_rate())
        if (training, examples) in self._proven_sizes:
            self._process.send(request, self._parts(batch, examples))
        elif not self._ask(request | {"trial": True}, self._parts(batch, examples))["fits"]:
            return False
        self._proven_sizes.add((training, examples))
        if training:
            self._iteration += 1
            self._trainer_is_ahead = self._has_trained = True
        return True

    def logs(self, *, exact: bool) -> Logs:
        """Unless `exact`, they may be some steps old, and nothing is waited for."""
        if self._logs_are_coming and (exact or self._process.has_answered()):
            self._receive_logs()
        if exact or (
            not self._logs_are_coming and time.monotonic() > self._logs_asked_at + _LOGS_INTERVAL
        ):
            self._process.send({"do": "scores"})
            self._logs_are_coming, self._logs_asked_at = True, time.monotonic()
        if exact:
            self._receive_logs()
        return dict(self._logs)

    def reset_metrics(self) -> None:
        self._receive_logs()
        self._logs, self._logs_asked_at = {}, 0.0
        self._process.send({"do": "reset"})

    def share_state(self) -> None:
        """Brings the model up to date. Whatever is then done to it counts from the next step on."""
        if self._trainer_is_ahead:
            self._receive_logs()
            self._process.send({"do": "read"})
            for variable in self._variables:
                values = numpy.empty(math.prod(variable.shape), "float32")
                self._process.receive_into(values)
                variable.assign(values.reshape(variable.shape))
            self._model.optimizer.iterations.assign(self._iteration)
        self._trainer_is_ahead, self._model_is_ahead = False, True

    def rest(self) -> None:
        """Under a cap, frees the trainer's memory for callbacks and checkpoints."""
        self.share_state()
        if self._plan and self.budget and self._plan["host_bytes"] > _LARGE_PLAN:
            self._ask({"do": "rest"})
            self._plan = None

    def _ask(self, request: dict[str, Any], arrays: Iterable[Any] = ()) -> Any:
        self._receive_logs()
        self._process.send(request, arrays)
        return self._process.receive()

    def _receive_logs(self) -> None:
        if self._logs_are_coming:
            self._logs = {name: float(text) for name, text in self._process.receive().items()}
            self._logs_are_coming = False

    def _compiled_parts(self) -> list[Any]:
        model = self._model
        return [
            model.optimizer,
            model.optimizer._learning_rate,
            model._compile_loss,
            model._compile_metrics,
        ]

    def _follow_settings(self) -> None:
        """Saves the model again if a callback has changed it in a way that Keras would heed."""
        model = self._model
        parts, settings = self._compiled_parts(), model_file.settings_of(model)
        is_eager = model.run_eagerly or (
            keras.backend.backend() == "torch" and not model.jit_compile
        )
        # Once Keras has traced a step, the layers' attributes are constants in it.
        is_traced = self._has_trained and not is_eager
        is_same = all(one is other for one, other in zip(parts, self._described[0], strict=True))
        if is_same and (is_traced or settings == self._described[1]):
            return
        path = self._closing.enter_context(scratch_folder()) / "model.keras"
        model_file.save(model, path)
        self._ask({"do": "use", "model": str(path)})
        self._plan, self._variables = None, []
        self._described = (parts, settings)

    def _with_planned_weights(self, batch: Batch) -> Batch:
        """Validation seldom has the weights that training has, and ones spare it a new plan."""
        planned = self._shapes.get("sample_weights", ())
        if () not in planned or any(weight is not None for weight in batch.sample_weights):
            return batch
        ones: Any = numpy.ones(len(batch.inputs[0]), "float32")
        return batch._replace(sample_weights=[ones if shape == () else None for shape in planned])

    def _make_plan(self, batch: Batch, training: bool) -> None:
        self.share_state()
        model, shapes, examples = self._model, batch.shapes(), len(batch.inputs[0])
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        if shapes != self._shapes:
            self._sizes = {True: examples, False: examples if self._validates else 0}
        self._sizes[training] = max(self._sizes[training], examples)
        self._shapes, self._plan = shapes, None
        request = {"do": "plan", "seed": self._seed} | shapes
        request |= {"batch_size": self._sizes[True], "validation_batch_size": self._sizes[False]}
        for other_bytes in self._pythons_shares(batch):
            plan = self._ask(request | {"other_bytes": other_bytes})
            if not plan.get("refusal", "").startswith("host_oom"):
                break
        self._check(plan)
        if not self._variables:
            known = model_file.variables_by_path(model)
            for path, size in plan["variables"]:
                if path not in known or math.prod(known[path].shape) != size:
                    raise Unsupported(f"the weight that is saved as {path} is not supported")
            self._variables = [known[path] for path, _ in plan["variables"]]
        self._plan, self._proven_sizes = plan, set(self._sizes.items())

    def _pythons_shares(self, batch: Batch) -> list[int]:
        """Of the budget: a safe one, and then the least that may do."""
        if not self.budget:
            return [0]
        batch_bytes = sum(array.nbytes for array in batch.arrays())
        least = self._process.memory_of_others() + _PYTHONS_MARGIN + batch_bytes
        more = _PYTHONS_MARGIN + _BATCHES_AHEAD * batch_bytes + bytes_of(self._model.weights)
        # A budget that is no cap can still grow for Python.
        return [least + more, least, *([] if self._process.is_capped else [0])]

    def _check(self, answer: dict[str, Any]) -> None:
        if "refusal" not in answer:
            return
        cause, _, reason = answer["refusal"].partition(": ")
        # Keras runs on the CPU here, so it can take a later batch that the GPU's budget cannot.
        if cause in ("unsupported", "user_error") or (cause == "device_oom" and self._has_trained):
            raise Unsupported(reason)
        print(f"trainshed-trainer: {answer['refusal']}", file=sys.stderr, flush=True)
        raise TrainshedError("the built-in trainer could not start")

    def _write_state(self) -> None:
        optimizer = self._model.optimizer
        self._iteration = int(keras.ops.convert_to_numpy(optimizer.iterations))
        self._rate = None
        self._process.send(
            {"do": "write", "iteration": self._iteration},
            (
                numpy.ascontiguousarray(keras.ops.convert_to_numpy(variable), "float32")
                for variable in self._variables
            ),
        )
        self._model_is_ahead = False

    def _learning_rate(self) -> float:
        optimizer = self._model.optimizer
        if not isinstance(optimizer._learning_rate, keras.Variable):
            optimizer.iterations.assign(self._iteration)
            self._rate = None
        if self._rate is None:
            self._rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
        return self._rate

    def _parts(self, batch: Batch, examples: int) -> Iterator[Any]:
        """For each micro-batch, its part of each array."""
        assert self._plan is not None
        size = self._plan["micro_batch"]
        feeds = list(zip(batch.arrays(), self._plan["feeds"], strict=True))
        for first in range(0, examples, size):
            for array, kind in feeds:
                yield _as_staged(array[first : first + size], kind)


def _as_staged(array: Any, kind: str) -> Any:
    if kind == "indices" and array.dtype != "int32":
        # What int32 cannot hold must stay out of range, for the trainer to report.
        array = numpy.clip(
            numpy.nan_to_num(array.astype("float64"), nan=2**31), -(2**31), 2**31 - 1
        )
    elif kind == "whole_numbers" and array.dtype.kind == "f":
        array = numpy.trunc(array)
    elif kind == "truths":
        array = array != 0
    return numpy.ascontiguousarray(array, "int32" if kind == "indices" else "float32")
