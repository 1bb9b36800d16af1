"""What the server reads from the driver, against what PyTorch does."""

import itertools
import time

from gpu_check.machine import same_gpu
from gpu_check.outcome import GIB, MIB, NotApplicableError, require, size
from gpu_check.rig import Rig

# The most that a context and PyTorch's own kernels are expected to take.
_LARGEST_CONTEXT = 3 * GIB // 2
_READING_PATIENCE = 15.0


def card(rig: Rig) -> str:
    """`devices` gives the GPU's size as PyTorch does, and `doctor` the protections as active."""
    device = rig.device()
    own = [gpu for gpu in rig.torch.gpus if same_gpu(gpu["uuid"], rig.gpu_id)] or rig.torch.gpus
    total = device["total_bytes"]
    # Drivers differ in whether they count what they reserve for themselves.
    require(
        any(abs(gpu["total"] - total) <= max(0.07 * total, 512 * MIB) for gpu in own),
        f"the server reads {size(total)}, and PyTorch {size(own[0]['total'])}",
    )
    protections = rig.server.json("server", "status")["protections"]
    guards = [one for one in protections if "guard" in one["name"].lower()]
    require(guards and all(one["active"] for one in guards), f"the guard is not active: {guards}")
    names = ", ".join(one["name"] for one in protections if one["active"])
    return f"{size(total)} in all; active: {names}"


def job_use(rig: Rig) -> str:
    """A job's memory is measured, is not counted again as another program's, and is given back."""
    taken = rig.share(0.5)
    others = rig.device()["others_bytes"]
    job = rig.job("--gpus=1")
    require(job.take(taken), f"{size(taken)} were refused on an idle GPU")
    server = rig.server
    server.until("the reading", lambda: job.gpu()["used_bytes"] >= taken, _READING_PATIENCE)
    server.until(
        "`devices` to show the memory as the job's, and not as another program's",
        lambda: (now := rig.device())["used_bytes"] >= taken > 2 * (now["others_bytes"] - others),
        _READING_PATIENCE,
    )
    used = job.gpu()["used_bytes"]
    require(used <= taken + _LARGEST_CONTEXT, f"{size(taken)} were read as {size(used)}")
    job.ask("give_back")
    server.until("the fall", lambda: job.gpu()["used_bytes"] <= used - taken / 2, _READING_PATIENCE)
    job.finish()
    peak = job.gpu()["peak_bytes"]
    require(peak >= taken, f"the peak is given as {size(peak)}, after {size(taken)} were held")
    server.until("the release", lambda: not rig.device()["budgeted_bytes"], _READING_PATIENCE)
    return f"a tensor of {size(taken)} was read as {size(used)}"


def managed(rig: Rig) -> str:
    """Managed memory counts as the job's, beside its context, and not as another program's."""
    if rig.kind != "cuda":
        raise NotApplicableError("only NVIDIA's driver leaves it out of a process's figure")
    taken = min(rig.share(0.5), 4 * GIB)
    others = rig.device()["others_bytes"]
    job = rig.job("--gpus=1", "--retries=0", first=[f"take:{MIB}"])
    job.ready()
    time.sleep(1)  # For the reading to include its context.
    before = job.gpu()["used_bytes"]
    job.ask("take_managed", taken)
    time.sleep(4)  # Until no reading from before it has any effect.
    used, more = job.gpu()["used_bytes"], rig.device()["others_bytes"] - others
    found = f"{size(taken)} took the job from {size(before)} to {size(used)}"
    require(before + taken <= used <= taken + _LARGEST_CONTEXT, found)
    require(more < taken / 2, f"{size(more)} of it also counted as other programs'")
    job.finish()
    return found


def host_use(rig: Rig) -> str:
    """A job's host memory is measured, in a sandbox too."""
    taken = 256 * MIB
    job = rig.job("--gpus=1", "--memory=1GiB", first=[f"take_on_host:{taken}"])
    job.ready()
    time.sleep(1)  # For the reading to include it.
    peak = job.finish()["attempts"][0]["peak_host_bytes"]
    require(taken <= peak < 2 * taken, f"{size(taken)} were read as {size(peak)}")
    return f"{size(taken)} were read as {size(peak)}"


def first_job(rig: Rig) -> str:
    """A job that comes while the driver is still starting waits for it, and gets the GPU."""
    rig.server.stop()
    start = time.monotonic()
    rig.server.start(*rig.server_flags(1), wait=False)
    job = rig.job()
    job.ready()
    seconds = time.monotonic() - start
    return f"it had {job.gpu()['id']} {seconds:.1f} s after the server's start"


def saturation(rig: Rig) -> str:
    """A busy GPU reads as busy, and takes no second job."""
    if "utilization_percent" not in rig.device():
        raise NotApplicableError("the driver does not give this GPU's utilisation")
    busy = rig.job(rig.cap(0.4), first=["keep_busy"])
    busy.ready()
    server = rig.server
    server.until("a reading of 90%", lambda: rig.device().get("utilization_percent", 0) >= 90, 20)
    numbers = itertools.count()

    def kept_out() -> str | None:
        """The server goes by an average, so the first few jobs may still be let in."""
        job_id = server.submit(rig.cap(0.1), "--", "true", f"unlike{next(numbers)}")
        job = server.wait_for(job_id, "a decision", lambda j: j["wait_reason"] or j["summary"])
        return job_id if job["state"] == "queued" and "busy" in job["wait_reason"] else None

    waiting = server.until("a job to be kept off the busy GPU", kept_out, 30)
    reason = server.status(waiting)["wait_reason"]
    busy.finish()
    require(server.wait(waiting)["state"] == "succeeded", "the second job did not run afterwards")
    return f"it said: {reason}"


POINTS = (card, job_use, managed, host_use, first_job, saturation)
