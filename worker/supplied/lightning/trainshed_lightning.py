"""Tells the worker how far a Lightning run has got. Lightning finds this by its entry point.

Lightning's default bar draws nothing into a pipe, and its event files do not say how many steps
there will be.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import time
from typing import Any

# Reading a loss waits for the GPU, so it is done seldom.
_INTERVAL = 1.0
_PACKAGES = {"ForLightning": "lightning.pytorch", "ForPyTorchLightning": "pytorch_lightning"}


class _ShowProgress:
    _due = 0.0

    def on_train_batch_end(self, trainer: Any, _module: Any, outputs: Any, *_: Any) -> None:
        if not trainer.is_global_zero or (time.monotonic() < self._due and not _is_last(trainer)):
            return
        self._due = time.monotonic() + _INTERVAL
        # Training is worth more than its progress, whatever a module has returned or logged.
        with (
            contextlib.suppress(Exception),
            open(os.environ["TRAINSHED_METRICS"] + ".observed", "ab", buffering=0) as file,
        ):
            file.write(json.dumps(_describe(trainer, outputs)).encode() + b"\n")


def _is_last(trainer: Any) -> bool:
    ends_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch
    return bool(ends_last_epoch or trainer.global_step == trainer.max_steps)


def _describe(trainer: Any, outputs: Any) -> dict[str, float]:
    report = {name: float(value) for name, value in trainer.callback_metrics.items()}
    if isinstance(outputs, dict) and outputs.get("loss") is not None and "loss" not in report:
        # Lightning has divided it by that.
        report["loss"] = float(outputs["loss"].detach()) * trainer.accumulate_grad_batches
    # Batches, since `global_step` counts the steps of each optimizer. But a limit is set in those.
    batches = trainer.num_training_batches * max(trainer.max_epochs or 0, 0)
    steps = batches / trainer.accumulate_grad_batches
    if trainer.max_steps > 0 and not 0 < steps < trainer.max_steps:
        return report | {"step": trainer.global_step, "total_steps": trainer.max_steps}
    report |= {"step": trainer.fit_loop.total_batch_idx + 1, "epoch": trainer.current_epoch + 1}
    if (trainer.max_epochs or 0) > 0:
        report["total_epochs"] = trainer.max_epochs
    if 0 < batches < math.inf:
        report["total_steps"] = batches
    return report


def __getattr__(name: str) -> type:
    """A class for each of Lightning's two packages, which pickle must find by its name."""
    if name not in _PACKAGES:
        raise AttributeError(name)
    callback = importlib.import_module(_PACKAGES[name]).Callback
    globals()[name] = made = type(name, (_ShowProgress, callback), {})
    return made
