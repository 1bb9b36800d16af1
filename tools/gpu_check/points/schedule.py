"""Who starts, and how budgets are learned, shrink and grow."""

import time

from gpu_check.outcome import MIB, NotApplicableError, require, size
from gpu_check.puppet import Puppet
from gpu_check.rig import Rig
from gpu_check.server import Json, describe, is_live

_SETTLE_SOON = "--settle-time=2s"
_JOBS = 12
_AT_ONCE = 4


def _queued(rig: Rig, job: Puppet, seconds: float = 2) -> str:
    """Requires that the job stays in the queue for a while, and returns its reason."""
    rig.server.wait_for(job.job_id, "a decision", lambda now: now["wait_reason"] or now["attempts"])
    time.sleep(seconds)
    status = job.status()
    require(not status["attempts"], f"job {job.job_id} started, and should have waited")
    return str(status["wait_reason"])


def _paused(rig: Rig, job: Puppet) -> str:
    def is_paused(status: Json) -> bool:
        require(not job.has_answered(), f"the allocation of job {job.job_id} did not wait")
        return bool(status["state"] == "running" and status["wait_reason"])

    return str(rig.server.wait_for(job.job_id, "the job to pause", is_paused)["wait_reason"])


def _settle(rig: Rig, job: Puppet) -> None:
    """Until then a job is refused memory, where later it waits."""
    job.ready()
    rig.server.until("the job to settle", lambda: job.gpu()["budget_bytes"] < rig.share(0.45), 30)


def settle_and_grow(rig: Rig) -> str:
    """A first budget shrinks only once the GPU was touched, and grows again when there is room."""
    job = rig.job("--gpus=1", "--settle-time=1s")
    job.ready()
    generous = job.gpu()["budget_bytes"]
    time.sleep(3)
    require(job.gpu()["budget_bytes"] == generous, "it settled before it had touched the GPU")
    require(job.take(16 * MIB), "16 MiB were refused")
    rig.server.until("the budget to shrink", lambda: job.gpu()["budget_bytes"] < generous, 15)
    settled = job.gpu()["budget_bytes"]
    require(job.take(rig.share(0.7)), f"it was refused {size(rig.share(0.7))} on an idle GPU")
    job.finish()
    grown = job.gpu()["budget_bytes"]
    return f"its budget went from {size(generous)} to {size(settled)}, and then to {size(grown)}"


def twelve_jobs(rig: Rig) -> str:
    """Twelve undeclared jobs that fit five at a time come to run four or more at a time."""
    scout = rig.job("--gpus=1", first=[f"take:{MIB}"])
    scout.ready()
    time.sleep(1)  # For the reading to include its context.
    scout.finish()
    # With its context, each takes the share that 3 GiB are of a 16 GiB card.
    tensor = rig.share(3 / 16) - scout.gpu()["peak_bytes"]
    if tensor < 64 * MIB:
        raise NotApplicableError("PyTorch's context alone is more than a fifth of this GPU")
    jobs = [rig.job(_SETTLE_SOON, first=[f"take:{tensor}"], like=["twelve"]) for _ in range(_JOBS)]
    most, last_change, holding = 0, time.monotonic(), 0

    def all_have_ended() -> list[Json] | None:
        nonlocal most, last_change, holding
        called = [job for job in jobs if job.has_called()]
        if len(called) != holding:
            holding, last_change = len(called), time.monotonic()
        most = max(most, holding)
        if most >= _AT_ONCE or time.monotonic() > last_change + 30:
            for job in called:
                job.dismiss()
        statuses = [status for status in rig.server.json("list") if status["id"] != scout.job_id]
        return None if any(map(is_live, statuses)) else statuses

    ended = rig.server.until("the twelve jobs to end", all_have_ended, 150)
    for status in ended:
        require(status["state"] == "succeeded", describe(status))
    requeues = sum(len(status["attempts"]) for status in ended) - _JOBS
    found = f"{most} held {size(tensor)} each at once, with {requeues} requeues"
    require(most >= _AT_ONCE and requeues <= 2, found)
    return found


def learning(rig: Rig) -> str:
    """A sweep learns from its first run, across a restart, but not for another batch size."""

    def run(rate: str, batch: str) -> Puppet:
        return rig.job("--gpus=1", like=["sweep", "--lr", rate, "--batch-size", batch])

    first = run("0.1", "32")
    require(first.take(rig.share(0.1)), "the first run was refused its memory")
    rig.server.start(*rig.server.flags or ())
    require(first.take(rig.share(0.1)), "a job that outlived its server was refused memory")
    first.finish()
    budgets = []
    for job in (run("0.003", "32"), run("0.1", "256")):
        job.finish()
        budgets.append(job.gpu())
    learned, other = budgets
    peak = first.gpu()["peak_bytes"]
    require(learned["budget_source"] == "learned", f"the sweep's next run got {learned}")
    require(learned["budget_bytes"] >= peak, f"a peak of {size(peak)} taught it {learned}")
    require(other["budget_source"] == "first_run", f"another batch size got {other}")
    return f"a peak of {size(peak)} became a budget of {size(learned['budget_bytes'])}"


def late_growth(rig: Rig) -> str:
    """A job that grows on a full GPU waits for its neighbour to end, and both succeed."""
    grower = rig.job("--gpus=1", _SETTLE_SOON, first=[f"take:{rig.share(0.05)}"])
    neighbour = rig.job(rig.cap(0.5), first=[f"take:{rig.share(0.1)}"])
    neighbour.ready()
    _settle(rig, grower)
    grower.send("try_to_take", rig.share(0.55))
    reason = _paused(rig, grower)
    require(neighbour.take(rig.share(0.2)), "the neighbour was refused memory inside its budget")
    require(not grower.has_answered(), "the allocation did not wait")
    neighbour.finish()
    require(grower.answer(), "the allocation was refused once there was room")
    grower.finish()
    return f"it said: {reason}"


def trials(rig: Rig) -> str:
    """A new job is told what it could get now, is refused more at once, and learns no trial."""
    neighbour = rig.job(rig.cap(0.5))
    neighbour.ready()
    job = rig.job("--gpus=1", "--retries=0", first=[f"take:{MIB}"])
    job.ready()
    start = time.monotonic()
    for count in (rig.share(0.7), 3 * rig.device()["total_bytes"]):
        require(not job.take(count), f"it was given {size(count)}")
    seconds = time.monotonic() - start
    require(seconds < 10, f"two refusals took {seconds:.0f} s")
    for _ in range(2):
        require(job.take(32 * MIB), "it could not go on with less")
    # This is what cudnn.benchmark does.
    free, _ = job.ask("free_and_total")
    require(free <= rig.share(0.51), f"it was told of {size(free)} free")
    require(job.take(0.8 * free), f"of the {size(free)} said to be free, four fifths were refused")
    job.ask("give_back")
    job.take(32 * MIB)
    job.finish()
    peak = job.gpu()["peak_bytes"]
    require(peak < rig.share(0.5) - 0.6 * free, f"a trial made its peak {size(peak)}")
    return f"refused in {seconds:.1f} s, told of {size(free)} free, and its peak is {size(peak)}"


def recovery(rig: Rig) -> str:
    """A new job that dies for lack of room starts again by itself once there is enough."""
    neighbour = rig.job(rig.cap(0.5))
    neighbour.ready()
    job = rig.job("--gpus=1", first=[f"take:{rig.share(0.6)}"])
    status = rig.server.wait_for(
        job.job_id, "its return to the queue", lambda j: j["attempts"] and j["state"] == "queued"
    )
    neighbour.finish()
    job.dismiss()
    causes = [attempt["cause"] for attempt in rig.server.wait(job.job_id)["attempts"]]
    require(causes == ["device_oom", "none"], f"its attempts ended as {causes}")
    return str(status["attempts"][0]["recovery"])


def leak(rig: Rig) -> str:
    """A job that leaks never fails a neighbour, and ends as device_oom."""
    leaker = rig.job("--gpus=1", "--retries=0", _SETTLE_SOON, first=[f"take:{MIB}"])
    neighbour = rig.job(rig.cap(0.5), first=[f"take:{MIB}"])
    neighbour.ready()
    _settle(rig, leaker)
    leaker.send("leak", rig.share(1 / 32))
    _paused(rig, leaker)
    require(neighbour.take(rig.share(0.25)), "the neighbour was refused memory inside its budget")
    neighbour.finish()
    attempt = rig.server.wait(leaker.job_id)["attempts"][-1]
    require(attempt["cause"] == "device_oom", f"it ended as {attempt['cause']}")
    return str(attempt["summary"])


def holder(rig: Rig) -> str:
    """While another program holds the GPU a job waits, names it, and starts when it exits."""
    outsider = rig.outsider()
    held = rig.share(0.8)
    require(outsider.puppet.take(held), f"PyTorch by itself cannot get {size(held)}")
    rig.server.until("the holder to be seen", lambda: rig.device()["others_bytes"] >= held, 15)
    job = rig.job(rig.cap(0.75), first=[f"take:{rig.share(0.5)}"])
    reason = _queued(rig, job)
    nameless = rig.hides_processes()
    outsider.process.kill()
    job.finish()
    if f"pid {outsider.process.pid}" not in reason:
        require(nameless, f"pid {outsider.process.pid} is not named in: {reason}")
        raise NotApplicableError(f"it waited and ran, but the driver names no holder: {reason}")
    return f"it said: {reason}"


def exclusive(rig: Rig) -> str:
    """--exclusive keeps others off; what can never fit is refused, or goes to the CPU."""
    alone = rig.job("--exclusive", rig.cap(0.2))
    alone.ready()
    other = rig.job(rig.cap(0.2))
    reason = _queued(rig, other, seconds=1)
    alone.finish()
    other.finish()
    too_much = f"--gpu-memory={2 * rig.device()['total_bytes']}B"
    refusal = rig.server.cli("submit", too_much, "--", "true", check=False)
    require(refusal.returncode != 0, "a job that asks for twice the GPU was accepted")
    fallen = rig.job(too_much, "--fallback-cpu").finish()
    require(not fallen["attempts"][0]["devices"], "a job that cannot fit was given a GPU")
    return f"it said: {reason}"


def two_gpus(rig: Rig) -> str:
    """An idle GPU is preferred, and --gpus 2 gets both at once or none."""
    if len(rig.gpus) < 2:
        raise NotApplicableError("there is only one GPU")
    rig.server.start(*rig.server_flags(2))
    one, other = rig.job("--gpu-memory=1GiB"), rig.job("--gpu-memory=1GiB")
    one.ready()
    other.ready()
    require(one.gpu()["id"] != other.gpu()["id"], "two jobs shared a GPU beside an idle one")
    both = rig.job("--gpus=2", "--exclusive")
    one.finish()
    reason = _queued(rig, both, seconds=1)
    other.finish()
    require(len(both.ask("describe")["gpus"]) == 2, "a job with two GPUs does not see two")
    for index in (0, 1):
        require(both.ask("try_to_take", (index + 1) * 256 * MIB, index), "memory was refused")
    peaks = [gpu["peak_bytes"] for gpu in both.finish()["attempts"][0]["devices"]]
    require(peaks[0] >= 256 * MIB and peaks[1] >= 512 * MIB, f"their peaks are given as {peaks}")
    return f"it said: {reason}"


def display(rig: Rig) -> str:
    """A GPU that drives a display runs one job at a time."""
    if not rig.gpus[0]["display"]:
        raise NotApplicableError("the GPU drives no display")
    rig.server.start(*rig.server_flags(1))
    first = rig.job(rig.cap(0.2))
    first.ready()
    second = rig.job(rig.cap(0.2))
    reason = _queued(rig, second, seconds=1)
    first.finish()
    second.finish()
    return f"it keeps {size(rig.device()['headroom_bytes'])} free, and said: {reason}"


POINTS = (
    settle_and_grow,
    twelve_jobs,
    learning,
    late_growth,
    trials,
    recovery,
    leak,
    holder,
    exclusive,
    two_gpus,
    display,
)
