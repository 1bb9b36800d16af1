"""The built-in trainer on the GPU: its answers, its memory plan and its speed."""

import functools
import json
import math
import statistics
import subprocess
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_check.outcome import BrokenError, NotApplicableError, require, size
from gpu_check.rig import Rig
from gpu_check.server import PATIENCE, Json, describe

_PACKAGE = Path(__file__).parents[1]
_JOB = _PACKAGE / "jobs/trainer_job.py"
_CHECKER = "trainshed-trainer-check"
# PyTorch calls AMD's GPUs this too.
_TORCH_DEVICE = "cuda"
_ROUNDS = 32
_EPOCHS = 4
# Rounding differences grow as training goes on, so this is for a few steps alone.
_LOSS_TOLERANCE = 1e-3
# bfloat16 keeps 8 bits of each operand, and the backends do not round the same products.
_BFLOAT16_TOLERANCE = 2e-2
# Small models of the layers that those below lack.
_LAYER_MODELS = ("picture_layers", "sequence_layers")
# The batch size, and the steps in an epoch.
_MODELS = {
    "augmented_cnn": (128, 100),
    "wide_kernel_cnn": (256, 4),
    "masked_bigru": (16, 24),
    "tiny_mlp": (1, 2000),
    "adagrad_embedding": (64, 300),
}


@dataclass(frozen=True)
class Fit:
    attempt: Json
    history: Json
    # The most that the driver showed in use on the GPU, beyond what it did before.
    driver_peak: int


def _output(rig: Rig, *flags_and_command: object) -> str:
    job = rig.server.wait(rig.server.submit("--retries=0", *flags_and_command))
    log = rig.server.cli("logs", job["id"])
    require(job["state"] == "succeeded", f"{describe(job)}\n{log.stderr[-500:]}".strip())
    return log.stdout.splitlines()[-1] if log.stdout else ""


def _ask(rig: Rig, flags: list[str], *words: object) -> Any:
    return json.loads(_output(rig, *flags, "--", rig.python, "-B", _JOB, *words))


def _on_gpu(rig: Rig) -> list[str]:
    """The flags of a job that uses the plug-in."""
    plugin = f"libtrainshed-{rig.kind}.so"
    folder = rig.server.env.get("TRAINSHED_PLUGINS") or rig.server.programs / "../lib/trainshed"
    if not Path(folder, plugin).exists():
        raise NotApplicableError(f"{plugin} is not installed; `./dev plugins` builds it")
    return [f"--device={rig.kind}"]


def _make_model(rig: Rig, name: str, policy: str) -> None:
    def with_policy(entry: Json) -> Json:
        is_policy = entry.get("class_name") == "DTypePolicy"
        return entry | {"config": {"name": policy}} if is_policy else entry

    config = json.loads((_PACKAGE / f"models/{name}.json").read_text(), object_hook=with_policy)
    with zipfile.ZipFile(rig.server.folder / "empty.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("model.weights.h5", "")
    checker = rig.server.programs / _CHECKER
    model = f"{name}-{policy}.keras"
    _output(rig, "--device=cpu", "--", checker, "randomize", "empty.keras", model)


def _in_use(device: Json) -> int:
    return int(device["used_bytes"] + device["others_bytes"])


def _fit(rig: Rig, name: str, *flags: str, policy: str = "float32") -> Fit:
    server = rig.server
    model = f"{name}-{policy}.keras"
    if not (server.folder / model).exists():
        _make_model(rig, name, policy)
    command = [str(server.programs / "trainshed"), "fit", model, f"--x={name}-x.npy"]
    command += [f"--y={name}-y.npy", "--seed=1", "--retries=0", "--quiet", *flags]
    command += ["--history=history.json", "--output=trained.keras"]
    before = _in_use(rig.device())
    readings = [before]
    log = server.folder / "fit.log"
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=server.folder, env=server.env, stdout=out, stderr=out) as fit,
    ):

        def has_ended() -> bool:
            # Between a job's end and the next reading, its whole budget stands as other programs'.
            if (device := rig.device())["budgeted_bytes"]:
                readings.append(_in_use(device))
            return fit.poll() is not None

        try:
            server.until(f"{name} to train", has_ended, PATIENCE)
        finally:
            fit.kill()
    if fit.returncode != 0:
        raise BrokenError(f"{name}: {log.read_text(errors='replace')[-600:].strip()}")
    newest = max(server.json("list"), key=lambda job: int(job["id"]))
    history = json.loads((server.folder / "history.json").read_text())
    return Fit(server.status(newest["id"])["attempts"][-1], history, max(readings) - before)


def _make_data(rig: Rig, name: str, examples: int) -> None:
    _ask(rig, ["--device=cpu"], "data", name, examples)


@functools.cache
def _full_runs(rig: Rig) -> dict[str, Fit]:
    """Leaves each model's arrays in the folder."""
    flags = _on_gpu(rig)
    runs = {}
    for name, (batch_size, steps) in _MODELS.items():
        _make_data(rig, name, batch_size * steps)
        rig.prepare()
        runs[name] = _fit(rig, name, *flags, f"--batch-size={batch_size}", f"--epochs={_EPOCHS}")
    return runs


def parity(rig: Rig) -> str:
    """Each of the trainer's operations gives the CPU's answers, and the same bits each time."""
    checker = rig.server.programs / _CHECKER
    return _output(rig, *_on_gpu(rig), "--", checker, "parity", rig.kind, _ROUNDS)


def _compare_losses(rig: Rig, names: Iterable[str], policy: str, tolerance: float) -> float:
    """The greatest relative difference from the CPU's loss, which is always in float32."""
    flags = _on_gpu(rig)
    worst = 0.0
    for name in names:
        _make_data(rig, name, 5)
        on_gpu, on_cpu = (
            _fit(rig, name, *device, "--batch-size=3", "--epochs=2", policy=its_policy).history[
                "history"
            ]["loss"]
            for device, its_policy in ((flags, policy), (["--device=cpu"], "float32"))
        )
        for found, wanted in zip(on_gpu, on_cpu, strict=True):
            close = math.isclose(found, wanted, rel_tol=tolerance)
            require(close, f"the losses of {name} are {on_gpu}, and on the CPU {on_cpu}")
            worst = max(worst, abs(found / wanted - 1))
    return worst


def models(rig: Rig) -> str:
    """Five real models have the same loss as on the CPU, over their first steps."""
    worst = _compare_losses(rig, _MODELS, "float32", _LOSS_TOLERANCE)
    return f"they differ by at most {worst:.1e} of it"


def layers(rig: Rig) -> str:
    """Models of every kind of convolution, and of attention, have the same loss as on the CPU."""
    worst = _compare_losses(rig, _LAYER_MODELS, "float32", _LOSS_TOLERANCE)
    return f"they differ by at most {worst:.1e} of it"


def bfloat16(rig: Rig) -> str:
    """Under mixed_bfloat16 they have nearly the loss that the CPU has in float32."""
    worst = _compare_losses(rig, _LAYER_MODELS, "mixed_bfloat16", _BFLOAT16_TOLERANCE)
    return f"they differ by at most {worst:.1e} of it"


def plan(rig: Rig) -> str:
    """By the driver's own reading, each model stays within its plan, on the GPU and on the host."""
    lines, within = [], True
    for name, run in _full_runs(rig).items():
        [gpu] = run.attempt["devices"]
        peak = max(gpu["peak_bytes"], run.driver_peak)
        require(peak > 0, f"{name} was never seen to use the GPU")
        host, host_plan = run.attempt["peak_host_bytes"], run.history["planned_host_bytes"]
        within &= peak <= gpu["budget_bytes"] and host <= host_plan
        lines.append(
            f"{name}: {size(peak)} of {size(gpu['budget_bytes'])} on the GPU, "
            f"{size(host)} of {size(host_plan)} on the host"
        )
    require(within, "; ".join(lines))
    return "; ".join(lines)


def speed(rig: Rig) -> str:
    """A step of each model is timed beside plain PyTorch. This is a figure, with no target."""
    runs = _full_runs(rig)
    sizes = (f"{name}={batch_size}" for name, (batch_size, _) in _MODELS.items())
    theirs = _ask(rig, [f"--device={rig.kind}", "--exclusive"], "time", _TORCH_DEVICE, *sizes)
    ours = {
        name: statistics.median(run.history["epoch_seconds"][1:]) / run.history["steps"]
        for name, run in runs.items()
    }
    return "; ".join(
        f"{name}: {1000 * ours[name]:.3g} ms against {1000 * theirs[name]:.3g} ms, "
        f"{theirs[name] / ours[name]:.3g} times as fast"
        for name in ours
    )


POINTS = (parity, models, layers, bfloat16, plan, speed)
