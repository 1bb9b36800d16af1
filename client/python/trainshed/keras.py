"""A Keras 3 callback that reports progress, and resumes `fit` after a crash."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Sequence
from typing import Any

import keras

from trainshed import callback_state, checkpoint
from trainshed.metrics import report
from trainshed.state import settings
from trainshed.units import Duration, parse_duration

_REPORT_INTERVAL = 0.2
# On PyTorch, dropout draws from the global one.
GENERATORS = ("random", "numpy.random", "torch", "PyTorch's GPU generators")
# A retry runs the script from its start, so its fits come in the same order.
_fit_numbers = itertools.count(1)

Logs = dict[str, Any] | None


def _is_notebook_kernel() -> bool:
    """Such a job is not run from its start again, so nothing says which fit came before."""
    return "trainshed.kernel" in sys.modules


def _scalars(logs: Logs) -> dict[str, float]:
    values = (logs or {}).items()
    return {name: float(v) for name, v in values if getattr(v, "shape", ()) == () and _is_real(v)}


def _is_real(value: Any) -> bool:
    return hasattr(value, "__float__")


def model_variables(model: Any) -> list[Any]:
    """Unlike the weights, these have the state of dropout's random numbers too."""
    return [*model.trainable_variables, *model.non_trainable_variables]


def values_of(variables: list[Any]) -> list[Any]:
    return [keras.ops.convert_to_numpy(variable) for variable in variables]


def assign_values(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _assign(variables: list[Any], values: list[Any], owner: str) -> None:
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise ValueError(
            f"the checkpoint in {checkpoint.folder()} is of another {owner}; "
            "remove it, or give this callback another name"
        )
    assign_values(variables, values)


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """`model.fit(x, y, epochs=10, callbacks=[trainshed.keras.Callback()])`

    After each epoch it saves the weights, the optimizer and the history, but no more often than
    `save_interval`. A retry goes on from there, and skips a fit that had finished. `name` tells
    fits apart, where their order in the script does not. Outside a job it does nothing.
    """

    def __init__(self, *, save_interval: Duration = 0, name: str | None = None) -> None:
        super().__init__()
        self._save_interval = parse_duration(save_interval)
        self._given_name = name
        self.keep([])

    def keep(self, callbacks: Sequence[Any], containers: Sequence[Any] = ()) -> Callback:
        """Also saves the attributes of `callbacks`, which must come before this one in the list.

        `containers` are lists, dicts or sets that they write to. It returns this callback.
        """
        self._kept = (callbacks, containers)
        return self

    def on_train_begin(self, logs: Logs = None) -> None:
        self._name = None
        if checkpoint.folder() and (self._given_name or not _is_notebook_kernel()):
            self._name = f"keras-{self._given_name or next(_fit_numbers)}"
        self._epoch = 0
        self._steps_before = 0
        self._steps_in_epoch = 0
        self._history: dict[int, dict[str, Any]] = {}
        self._saved_at = time.monotonic()
        self._reported_at = 0.0
        self._others = callback_state.CallbackState(*self._kept)
        self._others_state: dict[str, Any] = {}
        if self._name and (saved := checkpoint.load(self._name)):
            self._resume(saved)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._steps_in_epoch = 0
        if self.params.get("steps"):
            self._steps_before = epoch * self.params["steps"]

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._steps_in_epoch = batch + 1
        if time.monotonic() - self._reported_at >= _REPORT_INTERVAL:
            self._report(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._report(logs)
        self._steps_before += self._steps_in_epoch
        self._history[epoch] = _scalars(logs)
        if self._name:
            self._others_state = {
                "callbacks": self._others.changes(),
                "tables": callback_state.read_tables(self._kept[0]),
            }
        if time.monotonic() - self._saved_at >= self._save_interval:
            self._save(stopped=bool(self.model.stop_training))

    def on_train_end(self, logs: Logs = None) -> None:
        if self._history:
            self._save(stopped=bool(self.model.stop_training))
        if self._name:
            # Keras would start the model's next fit from there too.
            self.model._initial_epoch = None
            self.model.history.epoch = list(self._history)

    def _report(self, logs: Logs) -> None:
        self._reported_at = time.monotonic()
        epochs, steps = self.params.get("epochs"), self.params.get("steps")
        progress = {"step": self._steps_before + self._steps_in_epoch, "epoch": self._epoch + 1}
        totals = {"total_steps": steps and epochs * steps, "total_epochs": epochs}
        report(**_scalars(logs) | progress | {k: total for k, total in totals.items() if total})

    def _save(self, *, stopped: bool) -> None:
        if self._name is None:
            return
        model = self.model
        state = {
            "build_config": model.get_build_config(),
            "model": values_of(model_variables(model)),
            "optimizer": values_of(model.optimizer.variables),
            "generators": settings.capture(only=GENERATORS)[0],
            "history": self._history,
            "steps": self._steps_before,
            "stopped": stopped,
        }
        checkpoint.save(state | self._others_state, self._name)
        self._saved_at = time.monotonic()

    def _resume(self, saved: dict[str, Any]) -> None:
        model = self.model
        if not model.built:
            model.build_from_config(saved["build_config"])
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        _assign(model_variables(model), saved["model"], "model")
        _assign(model.optimizer.variables, saved["optimizer"], "optimizer")
        settings.apply(saved["generators"])
        self._others_state = {key: saved[key] for key in ("callbacks", "tables") if key in saved}
        callback_state.apply(saved.get("callbacks", ()), *self._kept)
        callback_state.restore_tables(saved.get("tables", {}), self._kept[0])
        self._history, self._steps_before = saved["history"], saved["steps"]
        for logs in self._history.values():
            for name, value in logs.items():
                model.history.history.setdefault(name, []).append(value)
        done = max(self._history) + 1
        model.stop_training = saved["stopped"]
        # What Keras's own BackupAndRestore sets.
        model._initial_epoch = self.params["epochs"] if saved["stopped"] else done
        print(f"trainshed: resuming after epoch {done}", file=sys.stderr)
