"""GPU budgets, through the real server, probe and guard on the stand-in drivers."""

import pytest

from gpu_jobs import (
    BOTH_VENDORS,
    SETTLE_SOON,
    device,
    gpu_of,
    make,
    output,
    paused,
    queued_for,
    start_holding,
    steps,
)
from harness import GIB, MIB, causes, python, wait_until
from standins import HERE


@BOTH_VENDORS
def test_twelve_undeclared_jobs_come_to_run_four_at_a_time(shed, gpus, vendor):
    card = gpus.add(vendor, 16 * GIB)
    gpus.serve(shed)
    # No job ends before four hold their memory together.
    command = steps("alloc=3G", "wait=end")
    ids = [shed.submit(SETTLE_SOON, *command) for _ in range(12)]
    wait_until(lambda: card.used() >= 4 * 3 * GIB)
    make(shed, "end")
    jobs = [shed.wait(job_id) for job_id in ids]
    assert {job["state"] for job in jobs} == {"succeeded"}
    assert sum(len(job["attempts"]) - 1 for job in jobs) <= 2
    assert card.refusals() == 0
    assert gpu_of(jobs[0])["budget_source"] == "first_run"
    assert gpu_of(jobs[-1])["budget_source"] == "learned"
    assert 3 * GIB < gpu_of(jobs[-1])["budget_bytes"] < 4 * GIB


def test_a_budget_settles_only_once_the_gpu_is_touched_and_then_grows(shed, gpus):
    gpus.add()
    gpus.serve(shed)
    job_id = shed.submit(
        SETTLE_SOON, *steps("print=loading", "wait=go", "alloc=1G", "wait=grow", "alloc=10G")
    )
    shed.wait_for_output(job_id, "loading")
    first = shed.status(job_id)["attempts"][0]
    # Its host budget settles by the same clock.
    shed.wait_for(job_id, lambda job: job["attempts"][0]["host_budget_bytes"] < 100 * MIB)
    assert gpu_of(shed.status(job_id))["budget_bytes"] == first["devices"][0]["budget_bytes"]
    make(shed, "go")
    shed.wait_for(job_id, lambda job: gpu_of(job)["budget_bytes"] < 2 * GIB)
    make(shed, "grow")
    job = shed.wait(job_id)
    assert causes(job) == ["none"]
    assert gpu_of(job)["budget_bytes"] >= gpu_of(job)["peak_bytes"] >= 11 * GIB


@BOTH_VENDORS
def test_a_job_that_grows_late_waits_for_its_neighbour(shed, gpus, vendor):
    card = gpus.add(vendor, 16 * GIB)
    gpus.serve(shed)
    grower = start_holding(shed, "1G", SETTLE_SOON, until="grow", then=["alloc=9G"])
    late = ["alloc=6G", "print=all", "wait=end"]
    neighbour = start_holding(shed, "1G", "--gpu-memory=8G", until="late", then=late)
    make(shed, "grow")
    # The card has the room, but it was promised to the neighbour.
    assert f"job {neighbour}" in paused(shed, grower)
    make(shed, "late")
    shed.wait_for_output(neighbour, "all")
    make(shed, "end")
    assert causes(shed.wait(neighbour)) == causes(shed.wait(grower)) == ["none"]
    assert card.refusals() == 0


def test_a_job_that_grows_piece_by_piece_waits_too(shed, gpus):
    gpus.add()
    gpus.serve(shed)
    # As PyTorch's expandable segments do: up to a refusal, all of it back, and the same again.
    ask, back = "try=3G:virtual", "free"
    then = [ask, ask, ask, back, back, ask, ask, ask]
    grower = start_holding(shed, "1G", SETTLE_SOON, until="grow", then=then)
    start_holding(shed, "1G", "--gpu-memory=8G")
    make(shed, "grow")
    paused(shed, grower)
    make(shed, "end")
    shed.wait(grower)
    answers = shed.logs(grower).stdout.decode().split()[1:]
    assert answers == ["allocated", "allocated", "refused", *["allocated"] * 3]


@BOTH_VENDORS
def test_a_leak_never_fails_a_neighbour(shed, gpus, vendor):
    card = gpus.add(vendor, 16 * GIB)
    gpus.serve(shed)
    leaker = start_holding(shed, "1G", SETTLE_SOON, until="leak", then=["leak=512M"])
    neighbour = start_holding(shed, "1G", "--gpu-memory=6G", then=["alloc=4G"])
    make(shed, "leak")
    paused(shed, leaker)
    make(shed, "end")
    assert causes(shed.wait(neighbour)) == ["none"]
    job = shed.wait(leaker)
    assert causes(job) == ["device_oom"]
    assert gpu_of(job)["peak_bytes"] > 14 * GIB
    assert "at most" in job["attempts"][0]["recovery"]
    assert card.refusals() == 0


@BOTH_VENDORS
@pytest.mark.parametrize("lists_dead", [True, False])
def test_a_paused_job_waits_on_while_the_memory_of_an_ended_process_is_freed(
    shed, gpus, vendor, lists_dead
):
    card = gpus.add(vendor, 16 * GIB, free_delay_ms=10**9, lists_dead=lists_dead)
    gpus.serve(shed)
    grower = start_holding(shed, "1G", SETTLE_SOON, until="grow", then=["alloc=11G"])
    # One of its two processes ends, and the job goes on.
    both = ['"$@" alloc=4G wait=leave & "$@" context wait=end', "sh", *steps()[1:]]
    neighbour = shed.submit("--gpu-memory=6G", "--", "sh", "-c", *both)

    def wait_until_measured(size):
        shed.wait_for(neighbour, lambda job: job["attempts"] and gpu_of(job)["used_bytes"] == size)

    wait_until_measured(4 * GIB + 2 * card.context)
    make(shed, "grow")
    paused(shed, grower)
    make(shed, "leave")
    wait_until_measured(card.context)
    assert device(shed, card)["others_bytes"] == 0
    make(shed, "end")
    assert causes(shed.wait(neighbour)) == ["none"]
    card.set(free_delay_ms=0)
    assert causes(shed.wait(grower)) == ["none"]
    assert card.refusals() == 0


def test_of_two_jobs_that_wait_for_each_other_the_younger_yields(shed, gpus):
    gpus.add()
    gpus.serve(shed)
    older, younger = (
        start_holding(shed, "6G", SETTLE_SOON, until="grow", then=["alloc=6G"]) for _ in range(2)
    )
    make(shed, "grow")
    assert causes(shed.wait(older)) == ["none"]
    job = shed.wait(younger)
    assert causes(job) == ["device_oom", "none"]
    assert "at no cost in retries" in job["attempts"][0]["recovery"]


def test_a_job_that_dies_of_one_refusal_comes_back_with_more(shed, gpus):
    gpus.add()
    gpus.serve(shed, "--pause-limit=1s")
    grower = start_holding(shed, "1G", SETTLE_SOON, "--retries=1", until="go", then=["alloc=9G"])
    neighbour = start_holding(shed, "1G", "--gpu-memory=8G")
    make(shed, "go")
    shed.wait_for(grower, lambda job: job["state"] == "queued")
    make(shed, "end")
    job = shed.wait(grower)
    assert causes(job) == ["device_oom", "none"]
    assert job["attempts"][1]["devices"][0]["budget_bytes"] >= 10 * GIB
    assert causes(shed.wait(neighbour)) == ["none"]


@BOTH_VENDORS
def test_a_declared_budget_is_a_hard_cap(shed, gpus, vendor):
    gpus.add(vendor)
    gpus.serve(shed)
    job_id = shed.submit("--gpu-memory=2G", *steps("alloc=1G", "info", "try=2G", "alloc=2G"))
    job = shed.wait(job_id)
    info, answer = shed.logs(job_id).stdout.decode().splitlines()
    assert int(info.split()[1]) <= GIB
    assert answer == "refused"
    assert causes(job) == ["device_oom"]
    assert "--gpu-memory" in job["attempts"][0]["advice"]
    assert gpu_of(job)["budget_source"] == "declared"
    assert "budget 2 GiB (declared)" in shed.cli("status", job_id).stdout.decode()


@BOTH_VENDORS
@pytest.mark.parametrize("way", ["unseen", "unloaded"])
def test_a_job_that_bypasses_the_guard_is_caught_from_outside(shed, gpus, vendor, way):
    gpus.add(vendor)
    gpus.serve(shed)
    command = steps("alloc=5G:unseen" if way == "unseen" else "alloc=5G", "wait=never")
    if way == "unloaded":
        command[1:1] = ["env", "-u", "LD_PRELOAD"]
    job = shed.wait(shed.submit("--gpu-memory=2G", *command))
    assert causes(job) == ["device_oom"]
    assert "2 GiB" in job["summary"]
    assert gpu_of(job)["peak_bytes"] >= 5 * GIB


def test_a_large_cards_context_and_kernels_may_pass_a_full_cap(shed, gpus):
    card = gpus.add(total=80 * GIB)
    gpus.serve(shed)
    job_id = start_holding(shed, "3400M", "--gpu-memory=4G", then=["alloc=1G:unseen", "wait=more"])
    make(shed, "end")
    held = 3400 * MIB + GIB + card.context
    shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] == held)
    make(shed, "more")
    job = shed.wait(job_id)
    assert (causes(job), gpu_of(job)["peak_bytes"]) == (["none"], held)


def test_each_process_with_a_context_has_its_own_allowance(shed, gpus):
    card = gpus.add(total=8 * GIB)
    gpus.serve(shed)
    ranks = 'for _ in 1 2 3; do "$@" & done; wait'
    command = ["--", "sh", "-c", ranks, "sh", *steps("context", "wait=end")[1:]]
    job_id = shed.submit("--gpu-memory=1G", *command)
    shed.wait_for(job_id, lambda job: job["attempts"] and gpu_of(job)["used_bytes"] > GIB * 1.5)
    make(shed, "end")
    job = shed.wait(job_id)
    assert (causes(job), gpu_of(job)["peak_bytes"]) == (["none"], 3 * card.context)


@BOTH_VENDORS
def test_managed_memory_is_counted_once(shed, gpus, vendor):
    card = gpus.add(vendor, 80 * GIB)
    gpus.serve(shed)
    job_id = start_holding(shed, "40G:managed", "--retries=0", then=["alloc=35G:managed"])
    shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] >= 40 * GIB)
    # Once it shows a newcomer, the server has read the GPU again.
    card.hold(GIB)
    wait_until(lambda: device(shed, card)["holders"])
    wait_until(lambda: GIB <= device(shed, card)["others_bytes"] <= GIB + card.context)
    make(shed, "end")
    job = shed.wait(job_id)
    assert causes(job) == ["none"]
    assert 75 * GIB <= gpu_of(job)["peak_bytes"] <= 75 * GIB + card.context


@BOTH_VENDORS
def test_managed_memory_does_not_hide_a_context(shed, gpus, vendor):
    card = gpus.add(vendor, 16 * GIB)
    gpus.serve(shed)
    then = ["free", "alloc=2G", "wait=end"]
    job_id = start_holding(shed, "4G:managed", until="swap", then=then)
    shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] == 4 * GIB + card.context)
    make(shed, "swap")
    shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] == 2 * GIB + card.context)
    make(shed, "end")
    assert gpu_of(shed.wait(job_id))["peak_bytes"] == 4 * GIB + card.context


def test_managed_memory_does_not_hide_what_bypasses_the_guard(shed, gpus):
    gpus.add("nvidia", 16 * GIB)
    gpus.serve(shed)
    command = steps("alloc=5G:managed", "alloc=4G:unseen", "wait=end")
    job = shed.wait(shed.submit("--gpu-memory=6G", "--retries=0", *command))
    assert causes(job) == ["device_oom"]


def test_managed_memory_that_comes_and_goes_is_not_counted_twice(shed, gpus):
    card = gpus.add("nvidia", 16 * GIB)
    gpus.serve(shed)
    turn = ["alloc=4G:managed", "sleep=0.15", "free", "alloc=4G", "sleep=0.05", "free"]
    job = shed.wait(shed.submit("--gpu-memory=5G", "--retries=0", *steps(*turn * 25)))
    assert causes(job) == ["none"]
    assert gpu_of(job)["peak_bytes"] <= 4 * GIB + card.context


@BOTH_VENDORS
def test_a_new_job_that_can_do_with_less_does_not_wait_for_a_neighbour(shed, gpus, vendor):
    gpus.add(vendor, 16 * GIB)
    gpus.serve(shed)
    start_holding(shed, "1G", "--gpu-memory=8G")
    search = steps("alloc=1G", "info", "fit=12G", "free", "alloc=1G", "alloc=1G")
    info, fitted = output(shed, *search)
    assert 6 * GIB < int(info.split()[1]) < 7 * GIB
    assert fitted == f"fitted {6 * GIB}"
    assert gpu_of(shed.wait(shed.submit(*search)))["peak_bytes"] < 4 * GIB


def test_a_new_job_waits_for_what_a_neighbour_was_given_and_does_not_need(shed, gpus):
    gpus.add()
    gpus.serve(shed)
    start_holding(shed, "1G", "--settle-time=3s")
    assert causes(shed.wait(shed.submit("--retries=0", *steps("alloc=10G")))) == ["none"]


def test_a_job_with_collectives_is_requeued_instead_of_staying_paused(shed, gpus):
    gpus.add()
    gpus.serve(shed, "--pause-limit=2s")
    source = """
        import runpy, sys, torch.distributed as dist
        dist.init_process_group("gloo", "env://", rank=0, world_size=1)
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    growing = [HERE / "gpu_job.py", "alloc=1G", "print=held", "wait=grow", "alloc=9G"]
    job_id = shed.submit(SETTLE_SOON, "--env=MASTER_ADDR=127.0.0.1", *python(source, *growing))
    shed.wait_for_output(job_id, "held")
    start_holding(shed, "1G", "--gpu-memory=8G")
    make(shed, "grow")
    job = shed.wait_for(job_id, lambda job: job["state"] == "queued")
    assert "after a pause of 2s" in job["attempts"][0]["summary"]
    make(shed, "end")
    assert causes(shed.wait(job_id)) == ["device_oom", "none"]


def test_a_bypass_into_a_neighbours_budget_is_stopped_and_requeued(shed, gpus):
    card = gpus.add()
    gpus.serve(shed)
    then = ["alloc=9G:unseen", "1@wait=never"]
    sneak = start_holding(shed, "1G", SETTLE_SOON, until="go", then=then)
    neighbour = start_holding(shed, "1G", "--gpu-memory=8G", then=["alloc=6G"])
    make(shed, "go")
    shed.wait_for(sneak, lambda job: job["state"] == "queued")
    make(shed, "end")
    assert causes(shed.wait(neighbour)) == ["none"]
    assert causes(shed.wait(sneak)) == ["device_oom", "none"]
    assert card.refusals() == 0


@BOTH_VENDORS
def test_a_job_waits_for_the_holder_and_names_it(shed, gpus, vendor):
    card = gpus.add(vendor, 8 * GIB)
    holder = card.hold(7680 * MIB, "old-kernel")
    gpus.serve(shed)
    job_id = shed.submit(*steps("alloc=2G"))
    assert "7.5 GiB" in queued_for(shed, job_id, f"old-kernel (pid {holder.pid}")
    shown = device(shed, card)
    assert shown["others_bytes"] == 7680 * MIB
    assert shown["holders"] == [{"pid": holder.pid, "name": "old-kernel", "held_bytes": 7680 * MIB}]
    assert f"old-kernel (pid {holder.pid})  7.5 GiB" in shed.cli("devices").stdout.decode()
    holder.kill()
    job = shed.wait(job_id)
    assert causes(job) == ["none"]
    assert gpu_of(job)["id"] == card.id


@BOTH_VENDORS
def test_memory_that_is_slow_to_be_freed_is_not_handed_out_early(shed, gpus, vendor):
    card = gpus.add(vendor, 8 * GIB, free_delay_ms=10**9)
    gpus.serve(shed)
    # Too brief for any reading to have seen it.
    ids = [shed.submit("--gpu-memory=6G", "--retries=0", *steps("alloc=5G")) for _ in range(2)]
    queued_for(shed, ids[1], "not free yet")
    card.set(free_delay_ms=0)
    assert [causes(shed.wait(job_id)) for job_id in ids] == [["none"], ["none"]]
    assert card.refusals() == 0


def test_a_sweep_learns_from_its_first_run_even_across_a_restart(shed, gpus):
    gpus.add()
    gpus.serve(shed)

    def run(*arguments):
        return gpu_of(shed.wait(shed.submit(*steps("alloc=2G", *arguments))))

    assert run("--lr=0.1", "--batch-size=32")["budget_source"] == "first_run"
    shed.kill_server()
    learned = run("--lr=3e-4", "--batch-size=32")
    assert learned["budget_source"] == "learned"
    assert 2 * GIB < learned["budget_bytes"] < 3 * GIB
    assert run("--lr=0.1", "--batch-size=256")["budget_source"] == "first_run"


def test_a_running_job_keeps_its_gpu_and_budget_over_a_restart(shed, gpus):
    card = gpus.add()
    gpus.serve(shed)
    job_id = start_holding(shed, "9G", SETTLE_SOON, until="grow", then=["alloc=4G"])
    shed.wait_for(job_id, lambda job: gpu_of(job)["budget_bytes"] < 10 * GIB)
    shed.kill_server()
    large = shed.submit("--gpu-memory=8G", *steps("alloc=7G"))
    queued_for(shed, large, f"job {job_id} holds")
    wait_until(lambda: device(shed, card)["used_bytes"] >= 9 * GIB)
    wait_until(lambda: device(shed, card)["others_bytes"] == 0)
    make(shed, "grow")
    assert causes(shed.wait(job_id)) == causes(shed.wait(large)) == ["none"]


def test_a_job_that_grows_while_the_server_is_down_waits_for_it(shed, gpus):
    card = gpus.add()
    gpus.serve(shed)
    then = ["touch=asking", "alloc=4G"]
    job_id = start_holding(shed, "1G", SETTLE_SOON, until="grow", then=then)
    shed.wait_for(job_id, lambda job: gpu_of(job)["budget_bytes"] < 2 * GIB)
    shed.kill_server()
    make(shed, "grow")
    wait_until((shed.workdir / "asking").exists)
    assert card.used() < 2 * GIB
    assert causes(shed.wait(job_id)) == ["none"]


def test_a_gpu_oom_halves_the_microbatch_once_no_budget_can_help(shed, gpus):
    gpus.add()
    gpus.serve(shed)
    command = steps("env=TRAINSHED_MICROBATCH", "1@alloc=20G", "2@alloc=10G")
    assert output(shed, "--microbatch=8", *command) == [
        "TRAINSHED_MICROBATCH=8",
        "TRAINSHED_MICROBATCH=4",
    ]
