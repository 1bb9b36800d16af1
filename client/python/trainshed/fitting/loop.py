"""The loop of `model.fit`, with Keras's data adapters and callbacks around the trainer's steps."""

from __future__ import annotations

import enum
import inspect
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.epoch_iterator import EpochIterator

from trainshed.errors import Unsupported
from trainshed.fitting.sources import is_stream, map_parts
from trainshed.fitting.steps import KerasSteps, Logs, TrainerSteps
from trainshed.keras import GENERATORS
from trainshed.state import settings

# A resumed job gives up finding its place in the data after so many seconds.
_LONGEST_REPLAY = 60
_TRAIN_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")
_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class _Need(enum.IntEnum):
    """What must be up to date for a callback at each batch."""

    NOTHING = 0
    LOGS = 1
    MODEL = 2


def _need_of(callback: Any, hook: str) -> _Need:
    method = getattr(callback, hook)
    if not str(getattr(method, "__module__", "")).startswith(("keras.", "trainshed.")):
        return _Need.MODEL
    owner = method.__qualname__.partition(".")[0]
    if owner in ("Callback", "ProgbarLogger"):
        return _Need.NOTHING
    if owner in ("ModelCheckpoint", "BackupAndRestore") and callback.save_freq == "epoch":
        return _Need.NOTHING
    if owner == "TensorBoard":
        is_idle = callback.update_freq == "epoch" and not callback.write_steps_per_second
        return _Need.NOTHING if is_idle else _Need.LOGS
    return _Need.LOGS if owner == "TerminateOnNaN" else _Need.MODEL


def _need(callbacks: Sequence[Any], hooks: Sequence[str]) -> _Need:
    return max(_need_of(callback, hook) for callback in callbacks for hook in hooks)


def _say(sentence: str) -> None:
    print(f"trainshed: {sentence}", file=sys.stderr, flush=True)


class _Batches(EpochIterator):  # type: ignore[misc]
    def _get_iterator(self) -> Iterator[Any]:
        adapter = self.data_adapter
        if keras.backend.backend() != "tensorflow" or not hasattr(adapter, "_dataset"):
            return iter(adapter.get_numpy_iterator())
        # Each iterator that is made, used or not, moves a seeded shuffle on to its next order.
        return (map_parts(lambda tensor: tensor.numpy(), batch) for batch in adapter._dataset)


def _within_budget(data: Any, budget: int) -> Any:
    """tf.data would let its buffers grow to half of the machine's memory."""
    if not budget or not data_adapters.is_tf_dataset(data) or data.options().autotune.ram_budget:
        return data
    options = type(data.options())()
    options.autotune.ram_budget = budget // 32
    return data.with_options(options)


class _Fit:
    def __init__(self, model: Any, given: dict[str, Any], seed: int, may_use_keras: bool) -> None:
        self._model, self._given, self._may_use_keras = model, given, may_use_keras
        training = (given["x"], given["y"], given["sample_weight"])
        validation = given["validation_data"]
        if given["validation_split"] and validation is None:
            training, validation = array_slicing.train_validation_split(
                training, validation_split=given["validation_split"]
            )
        steps = TrainerSteps(model, seed, validates=validation is not None)
        self.steps: TrainerSteps | KerasSteps = steps
        self._training = self._batches(
            training,
            steps.budget,
            batch_size=given["batch_size"],
            steps_per_epoch=given["steps_per_epoch"],
            shuffle=given["shuffle"],
            class_weight=given["class_weight"],
        )
        self._validation = None
        if validation is not None:
            self._validation = self._batches(
                keras.utils.unpack_x_y_sample_weight(validation),
                steps.budget,
                batch_size=given["validation_batch_size"] or given["batch_size"],
                steps_per_epoch=given["validation_steps"],
            )
        self._is_built = False
        self._callbacks = keras.callbacks.CallbackList(
            given["callbacks"],
            add_history=True,
            add_progbar=given["verbose"] != 0,
            verbose=given["verbose"],
            epochs=given["epochs"],
            steps=self._training.num_batches,
            model=model,
        )
        # Batches' hooks must run in this thread, in their turn.
        vars(self._callbacks).update(_async_train=False, _async_test=False)

    def _batches(self, data: Sequence[Any], budget: int, **options: Any) -> Any:
        x, y, sample_weight = data
        return _Batches(
            _within_budget(x, budget),
            y,
            sample_weight,
            steps_per_execution=self._model.steps_per_execution,
            **options,
        )

    def run(self) -> Any:
        model, given, callbacks = self._model, self._given, self._callbacks
        # As those backends do, at the cost of one iterator.
        if keras.backend.backend() != "tensorflow":
            model._symbolic_build(iterator=self._training)
        self._training.reset()
        slow = [each for each in callbacks.callbacks if _need([each], _TRAIN_HOOKS) == _Need.MODEL]
        if slow and given["verbose"] != 0:
            _say(f"{type(slow[0]).__name__} acts at each batch, so each step copies the weights")
        model.stop_training = False
        first_generators = settings.capture(only=GENERATORS)[0]
        callbacks.on_train_begin()
        first = model._initial_epoch or given["initial_epoch"]
        # Whole epochs of arrays depend only on the random generators, which have been restored.
        has_place = is_stream(given["x"]) or given["steps_per_epoch"]
        if has_place and given["initial_epoch"] < first < given["epochs"]:
            self._replay(first - given["initial_epoch"], first_generators)
        logs = None
        for epoch in range(first, given["epochs"]):
            callbacks.on_epoch_begin(epoch)
            logs = self._run_steps(self._training, training=True)
            if self._validation is not None and model._should_eval(epoch, given["validation_freq"]):
                logs |= {f"val_{name}": value for name, value in self._validate().items()}
            self.steps.rest()
            callbacks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        callbacks.on_train_end(logs=logs)
        return model.history

    def _replay(self, epochs: int, first_generators: Any) -> None:
        """Reads past the epochs that an earlier attempt trained on: no iterator can be saved."""
        generators = settings.capture(only=GENERATORS)[0]
        settings.apply(first_generators)
        deadline = time.monotonic() + _LONGEST_REPLAY
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(epochs):
                if any(time.monotonic() > deadline for _ in self._training):
                    self._training.data_adapter.on_epoch_end()
                    _say("finding the place in the data takes too long, so some of it is repeated")
                    break
        settings.apply(generators)

    def _validate(self) -> Logs:
        assert self._validation is not None
        self._validation.reset()
        self._model.stop_evaluating = False
        self._callbacks.on_test_begin()
        logs = self._run_steps(self._validation, training=False)
        self._callbacks.on_test_end(logs)
        return logs

    def _run_steps(self, batches: Any, *, training: bool) -> Logs:
        model, callbacks = self._model, self._callbacks
        hooks = _TRAIN_HOOKS if training else _TEST_HOOKS
        begin, end = (getattr(callbacks, hook) for hook in hooks[:2])
        need = _need(callbacks.callbacks, hooks)
        self.steps.reset_metrics()
        for *numbers, group in batches:
            if not self._is_built:
                # Callbacks ask the metrics which way is better. Keras makes them in its first step.
                model._symbolic_build(data_batch=group[0])
                self._is_built = True
            begin(numbers[0])
            for batch in group:
                self._step(batch, training)
            logs = self.steps.logs(exact=need != _Need.NOTHING)
            if need == _Need.MODEL:
                self._share(logs)
            end(numbers[-1], logs)
            if model.stop_training if training else model.stop_evaluating:
                break
        logs = self.steps.logs(exact=True)
        self._share(logs)
        return logs

    def _step(self, batch: Any, training: bool) -> None:
        try:
            self.steps.run(batch, training=training)
        except Unsupported as error:
            if not self._may_use_keras:
                raise
            _say(
                "going on with Keras itself, on the CPU, and this epoch's logs count from here: "
                f"{error}"
            )
            self.steps.share_state()
            self.steps.close()
            self.steps = KerasSteps(self._model)
            self.steps.reset_metrics()
            self.steps.run(batch, training=training)

    def _share(self, logs: Logs) -> None:
        """Also gives the model's metrics that are means their results, for callbacks that ask."""
        self.steps.share_state()
        if isinstance(self.steps, KerasSteps):
            return
        for outer in self._model.metrics:
            for metric in getattr(outer, "metrics", None) or [outer]:
                if isinstance(metric, keras.metrics.Mean) and metric.name in logs:
                    metric.total.assign(logs[metric.name])
                    metric.count.assign(1.0)


def fit(model: Any, keywords: dict[str, Any], seed: int, *, may_use_keras: bool) -> Any:
    """As `model.fit(**keywords)`. Raises Unsupported at a batch that the trainer cannot take,
    unless it `may_use_keras` from there on."""
    given = inspect.signature(model.fit).bind(**keywords)
    given.apply_defaults()
    loop = _Fit(model, given.arguments, seed, may_use_keras)
    try:
        return loop.run()
    finally:
        loop.steps.close()
