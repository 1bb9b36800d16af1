"""DistributedDataParallel over gloo, as torchrun starts it. On attempt 1, FAULT strikes rank 1."""

import ctypes
import hashlib
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, STEP_OF_FAULT = 12, 6
saves = Path(os.environ["TRAINSHED_CHECKPOINT_DIR"])


def strike(fault):
    print(f"{fault} strikes at {time.time()}", flush=True)
    if fault == "segfault":
        ctypes.string_at(0)  # the segfault
    elif fault == "hang":
        threading.Event().wait()  # the hang
    elif fault == "raise":
        raise ValueError("a bad batch")  # the raise
    elif fault == "wait":
        print("waiting", flush=True)
        while not (saves / "go.lock").exists():
            time.sleep(0.05)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
start = 0
if (saves / "last.pt").exists():
    saved = torch.load(saves / "last.pt")
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
print(f"rank {rank} of {dist.get_world_size()} starts at step {start}", flush=True)
# Buckets are otherwise laid out anew after a process's first step, which changes the order of sums.
model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
for step in range(start, STEPS):
    if step == STEP_OF_FAULT and os.environ["TRAINSHED_ATTEMPT"] == "1":
        strike(os.environ.get("FAULT") if rank == int(os.environ.get("VICTIM", "1")) else None)
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(100 * step + rank))
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, saves / "last.tmp")
        (saves / "last.tmp").replace(saves / "last.pt")
    dist.barrier()
weights = torch.cat([parameter.detach().flatten() for parameter in net.parameters()])
print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
dist.destroy_process_group()
