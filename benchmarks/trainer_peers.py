"""The parts of the trainer's benchmark that each need a process to themselves.

  save FOLDER MODEL POLICY              writes FOLDER/{model.keras,x.npy,y.npy}
  FRAMEWORK FOLDER MODEL POLICY OPTION...
                                        trains on FOLDER's arrays until it is stopped, and prints
                                        the seconds of each epoch

POLICY is one of Keras's dtype policies. If Keras does not allow an OPTION for the model, nothing
is printed.
"""

import dataclasses
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.trainer_goals import BFLOAT16, GOALS, STEPS_PER_EXECUTION

KERAS_OPTIONS = {"steps_per_execution": STEPS_PER_EXECUTION, "jit_compile": True}
MOST_EPOCHS = 100


def _keras_model(name: str, policy: str) -> Any:
    import keras

    keras.config.set_dtype_policy(policy)
    return GOALS[name].workload.build()


def _train_in_keras(name: str, policy: str, options: list[str], x: Any, y: Any) -> None:
    import keras

    model = _keras_model(name, policy)
    for option in options:
        setattr(model, option, KERAS_OPTIONS[option])
        if getattr(model, option) != KERAS_OPTIONS[option]:
            return
    starts: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: starts.append(time.perf_counter()),
        on_epoch_end=lambda *_: print(time.perf_counter() - starts[-1], flush=True),
    )
    model.fit(x, y, GOALS[name].workload.batch_size, MOST_EPOCHS, verbose=0, callbacks=[clock])


def _train_in_torch(name: str, policy: str, options: list[str], x: Any, y: Any) -> None:
    import torch

    from benchmarks.stock_torch_models import STOCK_MODELS
    from benchmarks.torch_models import MODELS

    model = (MODELS | STOCK_MODELS)[name]()
    loss = torch.compile(model.loss) if "torch.compile" in options else model.loss
    if policy == BFLOAT16:
        loss = torch.autocast("cpu", torch.bfloat16)(loss)
    model = dataclasses.replace(model, loss=loss)
    size = GOALS[name].workload.batch_size
    # The batches are cut beforehand, so no data loader is timed.
    batches = list(zip(*(torch.from_numpy(array).split(size) for array in (x, y)), strict=True))
    for _ in range(MOST_EPOCHS):
        start = time.perf_counter()
        for inputs, targets in batches:
            model.step(inputs, targets)
        print(time.perf_counter() - start, flush=True)


def _save(name: str, policy: str, folder: Path) -> None:
    goal = GOALS[name]
    _keras_model(name, policy).save(folder / "model.keras")
    arrays = goal.workload.examples(goal.steps * goal.workload.batch_size)
    for file, array in zip("xy", arrays, strict=True):
        np.save(folder / f"{file}.npy", array)


def main() -> None:
    task, folder, name, policy, *options = sys.argv[1:]
    os.environ["KERAS_BACKEND"] = "jax" if task == "jax" else "tensorflow"
    if task == "save":
        _save(name, policy, Path(folder))
    else:
        train = _train_in_torch if task == "torch" else _train_in_keras
        train(name, policy, options, *(np.load(Path(folder, f"{file}.npy")) for file in "xy"))


if __name__ == "__main__":
    main()
