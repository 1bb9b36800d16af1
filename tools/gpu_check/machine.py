"""Finds the GPUs that both PyTorch and the server can use."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gpu_check.outcome import BrokenError, require
from gpu_check.server import PATIENCE, Json

TORCH_JOB = Path(__file__).parent / "jobs/torch_job.py"
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class NoGpuError(Exception):
    """Nothing can be checked here, and that is no fault of Trainshed's."""


@dataclass(frozen=True)
class Torch:
    """What PyTorch sees with no Trainshed in the way."""

    version: str
    kind: str
    # Each has `name`, `uuid` (empty in older versions) and `total`.
    gpus: list[Json]


def ask_torch(python: str, env: dict[str, str]) -> Torch:
    command = [python, str(TORCH_JOB), "--describe"]
    try:
        result = subprocess.run(
            command, env=env, capture_output=True, timeout=2 * PATIENCE, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoGpuError(f"{python} cannot run PyTorch: {error}") from None
    if result.returncode != 0:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        why = lines[-1] if lines else f"exit status {result.returncode}"
        raise NoGpuError(f"{python} cannot run PyTorch ({why}); name another with --python")
    torch = Torch(**json.loads(result.stdout.splitlines()[-1]))
    if not torch.kind:
        raise NoGpuError(f"PyTorch {torch.version} in {python} was built without GPU support")
    if not torch.gpus:
        raise NoGpuError(f"PyTorch {torch.version} finds no GPU")
    return torch


def same_gpu(torch_uuid: str, device_id: str) -> bool:
    """AMD's ID is 16 hex digits, which PyTorch shows as the UUID of their ASCII codes."""
    digits = torch_uuid.removeprefix("GPU-").replace("-", "").lower()
    wanted = device_id.removeprefix("GPU-").replace("-", "").lower()
    return bool(digits) and digits in (wanted, wanted.encode().hex())


def choose_gpus(torch: Torch, devices: list[Json], named: list[str]) -> list[Json]:
    """The GPUs that the check may fill, the roomiest first."""
    usable = [gpu for gpu in devices if gpu["kind"] == torch.kind and not gpu["out_of_service"]]
    troubles = "".join(f"; {gpu['id']}: {gpu['out_of_service']}" for gpu in devices)
    require(usable, f"PyTorch finds a {torch.kind} GPU, but the server has none in use{troubles}")
    ids = [gpu["id"] for gpu in usable]
    if unknown := [name for name in named if name not in ids]:
        raise NoGpuError(f"there is no GPU {unknown[0]}, only {', '.join(ids)}")
    seen = [gpu for gpu in usable if any(same_gpu(own["uuid"], gpu["id"]) for own in torch.gpus)]
    if named:
        seen = [gpu for gpu in usable if gpu["id"] in named]
    elif not seen and len(usable) > len(torch.gpus) and any(map(os.environ.get, VISIBILITY)):
        # On a shared machine, the GPUs that are hidden from the user are someone else's.
        raise BrokenError(f"cannot tell which GPUs are yours; give --gpu one of {', '.join(ids)}")
    return sorted(seen or usable, key=lambda gpu: -gpu["offered_bytes"])
