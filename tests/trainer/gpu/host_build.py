"""Runs the trainer on the host build of its plug-ins, which says nothing of a real GPU."""

import io
import json
import os
import subprocess
import zipfile

import h5py
import numpy as np

from benchmarks.models import WORKLOADS
from harness import BIN, ROOT, TIMEOUT

FOLDER = BIN.parent / "tests/host-gpu"
CONFIGS = ROOT / "tools/gpu_check/models"
FILES = ("model.keras", "--x=x.npy", "--y=y.npy", "--seed=1")


def variables(folder):
    return {
        "TRAINSHED_PLUGINS": str(FOLDER),
        "TRAINSHED_BLAS_LIBRARY": str(FOLDER / "libhost_gpu.so"),
        "XDG_CACHE_HOME": str(folder / "cache"),
        # The stand-in's products are many and small, and threads would only wait for each other.
        "OMP_NUM_THREADS": "1",
    }


def prepare(folder, name, examples, policy="float32"):
    """Leaves FILES in the folder."""
    config = (CONFIGS / f"{name}.json").read_text()
    with zipfile.ZipFile(folder / "empty.keras", "w") as archive:
        archive.writestr("config.json", config.replace('"name":"float32"', f'"name":"{policy}"'))
        archive.writestr("model.weights.h5", "")
    randomize = [BIN / "trainshed-trainer-check", "randomize", "empty.keras", "model.keras"]
    subprocess.run(randomize, cwd=folder, check=True)
    for letter, array in zip("xy", WORKLOADS[name].examples(examples), strict=True):
        np.save(folder / f"{letter}.npy", array)


def train(folder, device, *flags, succeeds=True, **more):
    """Without a server. Saves DEVICE.keras and DEVICE.json, and returns what the trainer said."""
    results = (f"--output={device}.keras", f"--history={device}.json")
    result = subprocess.run(
        [BIN / "trainshed-trainer", *FILES, *flags, "--no-bar", *results],
        cwd=folder,
        env=os.environ | variables(folder) | {"TRAINSHED_DEVICE": device} | more,
        capture_output=True,
        text=True,
        timeout=4 * TIMEOUT,
        check=False,
    )
    assert result.returncode == (0 if succeeds else 1), result.stderr
    return result.stderr


def history(path):
    return json.loads(path.read_text())


def weights(path):
    """Those of the layers, all in one array."""
    arrays = []
    with zipfile.ZipFile(path) as archive:
        content = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(content) as file:
        file["layers"].visititems(
            lambda _, item: arrays.append(item[()].ravel()) if hasattr(item, "shape") else None
        )
    return np.concatenate(arrays)


def assert_same_training(folder, one, other):
    losses = [history(folder / f"{name}.json")["history"]["loss"] for name in (one, other)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    start, found, wanted = (weights(folder / f"{name}.keras") for name in ("model", one, other))
    # Adam turns the rounding of a gradient that is nearly 0 into a whole step, so not one by one.
    assert np.abs(found - wanted).sum() < 1e-3 * np.abs(wanted - start).sum()
