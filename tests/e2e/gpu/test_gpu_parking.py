"""Parking on the stand-ins, which keep the driver's states and failures but move no memory."""

import os
import signal

import pytest

from gpu_jobs import make, start_holding, steps
from harness import GIB, MIB, causes, parent_of, python, wait_until
from kernel_driver import Notebook, install_kernel

CAP = "--gpu-memory=1200M"
LOW = (CAP, "--preemptible", "--retries=0")
URGENT = (CAP, "--priority=1")
TRAINING = """
    import os, time, torch
    model = torch.nn.Linear(4096, 4096, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())
    step = 0
    while not os.path.exists("end"):
        model(torch.ones(64, 4096, device="cuda")).sum().backward()
        optimizer.step()
        torch.cuda.synchronize()
        print(step := step + 1, flush=True)
        time.sleep(0.02)
"""


def parking(shed):
    protections = shed.json("server", "status")["protections"]
    return next((one for one in protections if one["name"] == "GPU parking"), None)


def serve(shed, gpus, *flags, vendor="nvidia", mode="works"):
    """Returns the card once the server has judged its parking."""
    card = gpus.add(vendor, 2 * GIB + 256 * MIB, context=200 * MIB, parking=mode)
    gpus.serve(shed, *flags)
    wait_until(lambda: (found := parking(shed)) and " tried" not in found["detail"])
    return card


@pytest.fixture
def card(shed, gpus):
    card = serve(shed, gpus, "--park-timeout=4s")
    assert parking(shed)["active"]
    yield card
    assert card.refusals() == 0


def wait_for_reason(shed, job_id, words):
    return shed.wait_for(job_id, lambda job: words in job["wait_reason"])


@pytest.mark.release_only
def test_cuda_pytorch_is_parked_for_an_urgent_job_and_ends_in_one_attempt(shed, gpus):
    gpus.install_torch()
    card = serve(shed, gpus)
    low = shed.submit(*LOW, *python(TRAINING))
    shed.wait_for_output(low, "3\n")
    assert card.used() > 400 * MIB
    urgent = start_holding(shed, "900M", *URGENT, until="done")
    job = wait_for_reason(shed, low, "parked to make way")
    assert job["attempts"][0]["parked_bytes"] > 400 * MIB
    assert card.used() == 1100 * MIB
    reached = len(shed.logs(low).stdout.split())
    make(shed, "done")
    assert causes(shed.wait(urgent)) == ["none"]
    shed.wait_for_output(low, f"\n{reached + 3}\n")
    make(shed, "end")
    assert causes(shed.wait(low)) == ["none"]
    taken = [int(step) for step in shed.logs(low).stdout.split()]
    assert taken == list(range(1, len(taken) + 1))
    assert card.refusals() == 0


@pytest.mark.parametrize(
    ("mode", "told"),
    [
        ("busy", "parking it failed"),
        ("refuses", "parking it failed"),
        ("hangs", "the driver did not answer in 4"),
        ("breaks", "could not be restored"),
    ],
)
def test_a_preemption_whose_park_fails_or_hangs_becomes_a_requeue(shed, card, mode, told):
    low = start_holding(shed, "900M", *LOW)
    card.set(parking=mode)
    assert causes(shed.wait(shed.submit(*URGENT, *steps("alloc=900M")))) == ["none"]
    make(shed, "end")
    job = shed.wait(low)
    assert causes(job) == ["worker_lost" if mode == "breaks" else "preempted", "none"]
    assert told in job["attempts"][0]["summary"]
    assert "at no cost in retries" in job["attempts"][0]["recovery"]


def test_a_restarted_server_finishes_each_step(shed, card):
    low = start_holding(shed, "900M", *LOW, then=["free", "alloc=800M"])
    card.set(parking="hangs")
    urgent = shed.submit(*URGENT, *steps("alloc=900M", "print=held", "wait=done"))
    wait_for_reason(shed, low, "being parked")
    shed.kill_server()
    card.set(parking="works")
    shed.wait_for_output(urgent, "held")
    shed.kill_server()
    wait_for_reason(shed, low, "parked to make way")
    make(shed, "end")
    make(shed, "done")
    assert causes(shed.wait(low)) == causes(shed.wait(urgent)) == ["none"]


def test_a_suspended_job_frees_its_gpu_and_waits_for_it_once_continued(shed, card):
    job_id = start_holding(shed, "900M", CAP, then=["free"])
    shed.cli("suspend", job_id)
    wait_for_reason(shed, job_id, "suspended, with its GPU memory parked")
    assert card.used() == 0
    other = start_holding(shed, "900M", CAP, until="done")
    make(shed, "end")
    shed.cli("continue", job_id)
    wait_for_reason(shed, job_id, "parked, and waiting")
    make(shed, "done")
    assert causes(shed.wait(job_id)) == causes(shed.wait(other)) == ["none"]


def test_a_job_that_grows_before_its_worker_acts_is_parked_with_room_for_all_of_it(shed, card):
    words = steps("alloc=100M", "print=held", "wait=grow", "alloc=800M", "wait=end")[1:]
    job_id = shed.submit(CAP, "--", "sh", "-c", 'echo $$; exec "$@"', "sh", *words)
    worker = parent_of(int(shed.wait_for_output(job_id, "held").split()[0]))
    shed.wait_for(job_id, lambda job: not job["attempts"][0]["park_obstacle"])
    os.kill(worker, signal.SIGSTOP)
    try:
        shed.cli("suspend", job_id)
        early = wait_for_reason(shed, job_id, "being parked")
        assert early["attempts"][0]["parked_bytes"] < 500 * MIB
        make(shed, "grow")
        wait_until(lambda: card.used() == 1100 * MIB)
    finally:
        os.kill(worker, signal.SIGCONT)
    job = wait_for_reason(shed, job_id, "suspended, with its GPU memory parked")
    assert job["attempts"][0]["parked_bytes"] >= 1100 * MIB


def test_a_parked_job_can_be_cancelled_and_leaves_nothing(shed, card):
    low = start_holding(shed, "900M", *LOW)
    start_holding(shed, "900M", *URGENT)
    shed.cli("cancel", low)
    assert causes(shed.wait(low)) == ["cancelled"]
    make(shed, "end")
    wait_until(lambda: not any(device["budgeted_bytes"] for device in shed.json("devices")))


def test_a_job_is_parked_and_not_killed_while_another_program_fills_its_gpu(shed, card):
    job_id = start_holding(shed, "900M", CAP, then=["free"])
    with card.hold(card.total - card.used() - 16 * MIB) as hog:
        wait_for_reason(shed, job_id, "parked as GPU memory ran short")
        hog.kill()
    make(shed, "end")
    assert causes(shed.wait(job_id)) == ["none"]


@pytest.mark.parametrize(("step", "why"), [("alloc=1M:managed", "managed"), ("share", "shar")])
def test_a_job_with_managed_or_shared_memory_is_never_parked(shed, card, step, why):
    job_id = shed.submit(*LOW, *steps("alloc=800M", step, "print=held", "wait=end", "free"))
    shed.wait_for_output(job_id, "held")
    shed.cli("suspend", job_id)
    assert why in wait_for_reason(shed, job_id, "it keeps its GPU memory")["wait_reason"]
    assert card.used() >= 1000 * MIB
    make(shed, "end")
    shed.cli("continue", job_id)
    assert causes(shed.wait(job_id)) == ["none"]


@pytest.mark.parametrize(
    ("vendor", "mode", "why"),
    [
        ("amd", "absent", "AMD's driver cannot"),
        ("nvidia", "absent", "driver 570 or later"),
        ("nvidia", "refuses", "a trial of parking failed"),
        ("nvidia", "corrupts", "a trial of parking failed"),
    ],
)
def test_without_a_trial_that_passed_it_is_off_and_says_why(shed, gpus, vendor, mode, why):
    card = serve(shed, gpus, vendor=vendor, mode=mode)
    assert not parking(shed)["active"]
    assert why in shed.cli("doctor", check=False).stdout.decode()
    low = start_holding(shed, "900M", *LOW)
    assert why in shed.cli("suspend", low).stderr.decode()
    assert card.used() == 1100 * MIB
    shed.cli("continue", low)
    shed.wait(shed.submit(*URGENT, *steps("alloc=900M")))
    make(shed, "end")
    job = shed.wait(low)
    assert causes(job) == ["preempted", "none"]
    assert why in job["attempts"][0]["summary"]


@pytest.mark.release_only
@pytest.mark.parametrize("mode", ["works", "refuses"])
def test_an_idle_kernel_is_parked_and_else_sleeps(shed, gpus, mode):
    gpus.install_torch()
    card = serve(shed, gpus)
    card.set(parking=mode)
    install_kernel(shed, "--idle-timeout=1s", CAP)
    notebook = Notebook(shed)
    try:
        notebook.ok("import os, torch; x = torch.ones(1 << 20, device='cuda'); pid = os.getpid()")
        wait_until(lambda: card.used() == 0)
        if mode == "works":
            wait_for_reason(shed, notebook.job_id, "idle, with its GPU memory parked")
        after = notebook.run("(x + 1).device.type, pid == os.getpid()")
        assert after.value == f"('cuda', {mode == 'works'})"
    finally:
        notebook.close()
