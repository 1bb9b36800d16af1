"""Saves a training as a notebook's kernel does, and restores it in another process."""

import importlib
import json
import os
import subprocess
import sys
from typing import Any

# Fused Adam and BatchNorm change tensors without raising their versions.
_BUILD = """
import torch
torch.manual_seed(0)
device = torch.device("cuda")
layers = [torch.nn.Linear(2048, 4096), torch.nn.Dropout(), torch.nn.BatchNorm1d(4096)]
model = torch.nn.Sequential(*layers).to(device); del layers
optimizer = torch.optim.Adam(model.parameters(), fused=True)
source = torch.Generator(device).manual_seed(1)
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 2048, device=device, generator=source)).abs().mean().backward()
    optimizer.step()
def held():
    moments = (each for state in optimizer.state.values() for each in state.values())
    return [*model.state_dict().values(), *moments]
def sums():
    return [each.cpu().double().abs().sum().item() for each in held()]
"""


def _snapshots(namespace: dict[str, Any]) -> Any:
    folder = os.path.join(os.environ["TRAINSHED_CHECKPOINT_DIR"], "snapshots")
    return importlib.import_module("trainshed.state").Snapshots(folder, namespace)


def save_and_restore() -> dict[str, Any]:
    """Both processes then take one more step."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    snapshots = _snapshots(namespace)
    for cell in (_BUILD, "step()", "step()", "1 + 1"):
        exec(cell, namespace)
        snapshots.save(cell, [cell])
        snapshots.wait()
    if snapshots.error:
        return {"error": snapshots.error}
    saved = namespace["sums"]()
    namespace["step"]()
    restored = json.loads(subprocess.check_output([sys.executable, __file__]).splitlines()[-1])
    return {"error": "", "saved": saved, "stepped": namespace["sums"](), "restored": restored}


def _restore() -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    if differences := _snapshots(namespace).restore().differences():
        return {"differences": differences}
    places = [each.device for each in (*namespace["held"](), namespace["source"])]
    saved = namespace["sums"]()
    namespace["step"]()
    kinds = sorted({each.type for each in (*places, namespace["device"])})
    return {"differences": [], "devices": kinds, "saved": saved, "stepped": namespace["sums"]()}


if __name__ == "__main__":
    print(json.dumps(_restore()))
