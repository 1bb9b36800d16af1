"""The guard inside a job, and the reading from outside that backs it up."""

import os
import signal
import time

from gpu_check.machine import same_gpu
from gpu_check.outcome import GIB, MIB, BrokenError, NotApplicableError, require, size
from gpu_check.puppet import Puppet
from gpu_check.rig import Rig

# Long enough for the driver's readings to have had their effect.
_READINGS_SECONDS = 4


def training(rig: Rig) -> str:
    """PyTorch trains a network under the guard, with nothing declared."""
    job = rig.job()

    def train(program: Puppet) -> list[float]:
        losses: list[float] = program.ask("train")
        require(losses[1] < losses[0] / 2, f"the loss went from {losses[0]:.3g} to {losses[1]:.3g}")
        return losses

    first, last = rig.unless_it_fails_alone(job, train)
    job.finish()
    peak = job.gpu()["peak_bytes"]
    require(peak > 0, "the job was never seen to use the GPU")
    return f"the loss fell from {first:.3g} to {last:.3g}, at a peak of {size(peak)}"


def visibility(rig: Rig) -> str:
    """A job sees only its own GPU, a CPU job sees none, and no framework grabs the whole card."""
    on_gpu = rig.job("--gpus=1", "--env=XLA_PYTHON_CLIENT_PREALLOCATE=true", first=["describe"])
    on_cpu = rig.job("--device=cpu", first=["describe"])
    require(not on_cpu.ask("describe")["gpus"], "a CPU job sees a GPU")
    seen = on_gpu.ask("describe")["gpus"]
    require(len(seen) == 1, f"a job with one GPU sees {len(seen)}")
    if any(same_gpu(gpu["uuid"], rig.gpu_id) for gpu in rig.torch.gpus):
        require(same_gpu(seen[0]["uuid"], rig.gpu_id), f"it sees {seen[0]['uuid']} instead")
    wanted = {
        "TRAINSHED_DEVICE": rig.kind,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
    }
    found = on_gpu.ask("variables", *wanted)
    require(found == wanted, f"its variables are {found}, not {wanted}")
    return f"of the {len(rig.torch.gpus)} that PyTorch has here, they saw 1 and 0"


def _hold_to_cap(rig: Rig, allocator: str, rest: float = 0) -> str:
    name = "PYTORCH_HIP_ALLOC_CONF" if rig.kind == "hip" else "PYTORCH_CUDA_ALLOC_CONF"
    cap = rig.share(0.5)
    job = rig.job(rig.cap(0.5), "--retries=0", f"--env={name}={allocator}")

    def begin(program: Puppet) -> None:
        require(program.take(0.4 * cap), f"{size(0.4 * cap)} of a {size(cap)} cap were refused")

    rig.unless_it_fails_alone(job, begin, **{name: allocator})
    # The GPU has room for this, so only the guard can refuse it.
    require(not job.take(0.7 * cap), f"it was given {size(1.1 * cap)} under a cap of {size(cap)}")
    free, _ = job.ask("free_and_total")
    require(free <= 0.6 * cap + MIB, f"it was told of {size(free)} free under a cap of {size(cap)}")
    job.ask("give_back")
    require(job.take(0.65 * cap), "memory that it had freed still counted")
    job.ask("drop")
    time.sleep(rest)
    require(job.take(0.65 * cap), "memory that the allocator had kept was counted twice")
    job.finish()
    return f"refused at a cap of {size(cap)}, told of {size(free)} free, and it went on"


def cap(rig: Rig) -> str:
    """Past --gpu-memory PyTorch gets its usual OutOfMemoryError, and is told only of its share."""
    return _hold_to_cap(rig, "backend:native")


def cap_virtual_memory(rig: Rig) -> str:
    """The same holds for PyTorch's expandable segments."""
    return _hold_to_cap(rig, "expandable_segments:True")


def cap_pools(rig: Rig) -> str:
    """The same holds for the driver's stream-ordered pools, whose memory is counted once."""
    return _hold_to_cap(rig, "backend:cudaMallocAsync", rest=_READINGS_SECONDS)


def context(rig: Rig) -> str:
    """A job that has filled its cap is not killed when its context then grows."""
    if rig.kind != "cuda":
        raise NotApplicableError("only NVIDIA's driver lets a context grow at once")
    cap = rig.share(0.5)
    job = rig.job(rig.cap(0.5), "--retries=0", first=[f"take:{MIB}"])
    step = cap // 2
    while step >= 16 * MIB:
        if not job.take(step):
            step //= 2
    job.ask("grow_context", 3 * 1024)
    time.sleep(_READINGS_SECONDS)
    used = job.gpu()["used_bytes"]
    job.finish()
    return f"it held {size(used)} under a cap of {size(cap)}"


def processes(rig: Rig) -> str:
    """One budget covers all of a job's processes, and one that is killed leaves no count behind."""
    part = rig.share(0.4)
    parent = rig.job(rig.cap(0.75), "--retries=0")
    child = rig.child_of(parent)
    parent.send("take", MIB)
    require(child.take(part), f"the first process was refused {size(part)}")
    parent.answer()
    require(not parent.take(part), f"two processes got {size(part)} each, which is over the cap")
    os.kill(child.ask("pid"), signal.SIGKILL)
    rig.server.until("the killed process's share to come back", lambda: parent.take(part), 15)
    parent.finish()
    return f"{size(part)} were refused while a sibling held as much, and given once it was killed"


def bypass(rig: Rig) -> str:
    """A job that gets around the guard is caught by the reading from outside."""
    cap, taken = rig.share(0.1), rig.share(0.75)
    if taken - cap < max(GIB, rig.device()["total_bytes"] / 8):
        raise NotApplicableError("the GPU is too small to tell this from a context")
    job = rig.job(rig.cap(0.1), first=[f"take:{taken}"], through=["env", "-u", "LD_PRELOAD"])
    rig.server.wait_for(job.job_id, "the start", lambda now: now["summary"] or job.has_called())
    try:
        attempt = rig.server.wait(job.job_id, patience=8)["attempts"][-1]
    except BrokenError:
        if not rig.hides_processes() or rig.device()["others_bytes"] < taken - cap:
            raise
        raise NotApplicableError(
            "the driver does not say whose the memory is, so the job was not stopped; "
            "it counted as another program's, and was not handed out"
        ) from None
    require(attempt["cause"] == "device_oom", f"it ended as {attempt['cause']}")
    peak = job.gpu()["peak_bytes"]
    require(peak > cap, f"it failed for another reason, at a peak of {size(peak)}")
    return str(attempt["summary"])


POINTS = (training, visibility, cap, cap_virtual_memory, cap_pools, context, processes, bypass)
