"""Five failures that end real training runs, as near as PyTorch comes to each."""

from gpu_check.outcome import MIB, require, size
from gpu_check.rig import Rig
from gpu_check.server import Json


def _ends_as(rig: Rig, job_id: str, *causes: str) -> list[Json]:
    attempts: list[Json] = rig.server.wait(job_id)["attempts"]
    found = tuple(attempt["cause"] for attempt in attempts)
    require(found == causes, f"its attempts ended as {found}, not {causes}")
    return attempts


def crash(rig: Rig) -> str:
    """A native crash names its Python line, and is retried only once."""
    job = rig.job("--gpus=1", first=[f"take:{MIB}", "abort"])
    last = _ends_as(rig, job.job_id, "native_crash", "native_crash")[-1]
    require("torch_job.py:" in last["summary"], f"no line is named in: {last['summary']}")
    return str(last["summary"])


def hang(rig: Rig) -> str:
    """A silent job that keeps the GPU busy is caught and killed."""
    job = rig.job("--gpus=1", "--hang-timeout=12s", "--retries=0", first=["chatter", "keep_busy"])
    job.ask("fall_silent")
    return str(_ends_as(rig, job.job_id, "hang")[0]["summary"])


def oversized(rig: Rig) -> str:
    """One allocation larger than the GPU fails at once, and the report says so."""
    job = rig.job("--gpus=1", first=[f"take:{rig.device()['total_bytes'] * 5 // 4}"])
    summary: str = _ends_as(rig, job.job_id, "device_oom")[0]["summary"]
    require("cannot fit" in summary, f"the report is: {summary}")
    return summary


def orphan(rig: Rig) -> str:
    """A detached process dies with its attempt, and the next job gets all that it held."""
    held = rig.share(0.7)
    parent = rig.job(rig.cap(0.9), "--retries=0")
    require(rig.child_of(parent).take(held), f"{size(held)} were refused")
    following = rig.job(rig.cap(0.9), "--retries=0", first=[f"take:{held}"])
    parent.finish()
    following.finish()
    return f"{size(held)} passed from one job to the next"


def placement(rig: Rig) -> str:
    """A misplaced tensor is device_placement, and --fallback-cpu then runs the job on the CPU."""
    job = rig.job("--fallback-cpu", first=["mix_devices"])
    job.dismiss()
    on_gpu, on_cpu = _ends_as(rig, job.job_id, "device_placement", "none")
    require(on_gpu["devices"] and not on_cpu["devices"], "it did not move from the GPU to the CPU")
    return str(on_gpu["summary"])


POINTS = (crash, hang, oversized, orphan, placement)
