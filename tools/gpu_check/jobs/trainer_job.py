"""What the trainer's points need NumPy and PyTorch for. Prints its answer as JSON.

usage: trainer_job.py data MODEL EXAMPLES
       trainer_job.py time DEVICE MODEL=BATCH_SIZE...

A model's arrays are MODEL-x.npy and MODEL-y.npy in the current folder.
"""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

_EPOCHS = 4


def make_data(name: str, examples: str) -> None:
    numpy = importlib.import_module("numpy")
    count, random = int(examples), numpy.random.default_rng(0)
    if name == "picture_layers":
        arrays = random.standard_normal((count, 16, 16, 3)), random.integers(4, size=count)
    elif name == "sequence_layers":
        # Some tokens are 0, which the model masks.
        arrays = random.integers(20, size=(count, 64)), random.integers(4, size=count)
    else:
        arrays = importlib.import_module("benchmarks.models").WORKLOADS[name].examples(count)
    for letter, array in zip("xy", arrays, strict=True):
        numpy.save(f"{name}-{letter}.npy", array)


def _time_step(torch: Any, device: str, name: str, batch_size: int) -> float:
    numpy = importlib.import_module("numpy")
    with torch.device(device):
        model = importlib.import_module("benchmarks.torch_models").MODELS[name]()
    arrays = (torch.from_numpy(numpy.load(f"{name}-{letter}.npy")) for letter in "xy")
    batches = list(zip(*(array.split(batch_size) for array in arrays), strict=True))
    epochs = []
    for _ in range(_EPOCHS):
        start = time.perf_counter()
        for inputs, targets in batches:
            model.step(inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True))
        # Reading a number waits for all the steps.
        torch.zeros(1, device=device).item()
        epochs.append(time.perf_counter() - start)
    return statistics.median(epochs[1:]) / len(batches)


def time_steps(device: str, *models: str) -> dict[str, float]:
    """In seconds. As for the trainer, batches start on the host and the first epoch is left out."""
    torch = importlib.import_module("torch")
    torch.backends.cudnn.benchmark = True
    sizes = dict(model.split("=") for model in models)
    return {name: _time_step(torch, device, name, int(size)) for name, size in sizes.items()}


if __name__ == "__main__":
    # Installed, `benchmarks` lies beside `gpu_check`.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    commands: dict[str, Any] = {"data": make_data, "time": time_steps}
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))
