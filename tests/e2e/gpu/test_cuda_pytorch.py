"""PyTorch's unchanged CUDA wheel through the real server, probe and guard, on the stand-ins.

Its allocators are real, but its kernels compute nothing: this shows memory, and never a result.
"""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from gpu_jobs import gpu_of, make, output, queued_for, start_holding
from harness import GIB, MIB, ROOT, causes, python, wait_until

pytestmark = pytest.mark.release_only

SCRIPTS = Path(__file__).parent / "scripts"
TRAIN = ["--", sys.executable, SCRIPTS / "train.py"]
ALLOCATORS = pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
)
PRELUDE = """
import os, time, torch
GIB = 1 << 30
def take(gibibytes):
    try:
        return torch.empty(int(gibibytes * GIB), dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return None
def wait(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


@pytest.fixture
def card(shed, gpus):
    card = gpus.add("nvidia", 80 * GIB)
    gpus.install_torch()
    gpus.serve(shed)
    yield card
    assert card.refusals() == 0


def script(source):
    return python(PRELUDE + textwrap.dedent(source))


def using(allocator):
    return f"--env=PYTORCH_CUDA_ALLOC_CONF={allocator}"


def train(shed, *flags_and_command):
    """The job's use of its GPU, and the most and the last that PyTorch had reserved."""
    device, most, last = output(shed, *flags_and_command)[0].split()
    assert device == "cuda"
    return gpu_of(shed.json("list")[0]), int(most), int(last)


def test_a_training_script_is_admitted_and_learns_its_budget(shed, card):
    first, reserved, _ = train(shed, *TRAIN, "--lr=0.01")
    assert first["budget_source"] == "first_run"
    assert reserved > 2 * GIB
    assert first["peak_bytes"] == card.peak() == reserved + card.context
    second, again, _ = train(shed, *TRAIN, "--lr=0.003")
    assert (second["budget_source"], again) == ("learned", reserved)
    assert card.peak() < second["budget_bytes"] < 1.05 * card.peak()


@ALLOCATORS
def test_each_allocator_is_capped_and_can_use_its_memory_again(shed, card, allocator):
    job_id = shed.submit(
        "--gpu-memory=6G",
        using(allocator),
        *script("""
            block = take(4)
            print(block is not None, take(3) is not None, torch.cuda.mem_get_info()[1] / GIB)
            del block
            print("freed")
            wait("again")
            print(take(4) is not None, take(5) is not None)
        """),
    )
    shed.wait_for_output(job_id, "freed")
    shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] >= 4 * GIB + card.context)
    make(shed, "again")
    assert causes(shed.wait(job_id)) == ["none"]
    assert shed.logs(job_id).stdout == b"True False 6.0\nfreed\nTrue True\n"
    assert card.peak() <= 6 * GIB


@ALLOCATORS
def test_a_script_that_finds_too_little_room_comes_back_with_more(shed, card, allocator):
    start_holding(shed, "1G", "--gpu-memory=56G")
    job_id = shed.submit(using(allocator), *TRAIN, "--batch-size=2048")
    job = shed.wait_for(job_id, lambda job: job["attempts"] and job["state"] == "queued")
    assert "at no cost in retries" in job["attempts"][0]["recovery"]
    make(shed, "end")
    assert causes(shed.wait(job_id)) == ["device_oom", "none"]


def test_a_script_that_outgrows_its_cap_is_told_so_with_its_line(shed, card):
    job = shed.wait(shed.submit("--gpu-memory=2G", *TRAIN))
    assert causes(job) == ["device_oom"]
    assert job["summary"].startswith("The job outgrew its cap of 2 GiB")
    assert "train.py:" in job["summary"]


def test_a_tensor_is_shared_with_a_spawned_process_while_pidfd_getfd_is_refused(shed, card):
    shed.env["PYTHONPATH"] += f":{ROOT}/tools"
    share = ["--retries=0", "--", sys.executable, SCRIPTS / "share.py"]
    assert output(shed, *share) == ["received cuda:0 (1024, 1024)"]
    refused = shed.cli("run", using("expandable_segments:True"), *share, check=False)
    assert b"pidfd_getfd: Operation not permitted" in refused.stderr


def test_a_scripts_own_allocator_setting_holds(shed, card):
    source = """
        import os
        os.environ["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:123"
        import torch
        torch.ones(1, device="cuda")
        print(torch.cuda.memory_stats()["max_split_size"] >> 20)
    """
    assert output(shed, *python(source)) == ["123"]


@ALLOCATORS
def test_an_impossible_tensor_is_refused_at_once_and_not_learned(shed, card, allocator):
    start_holding(shed, "18G", "--gpu-memory=20G")
    source = "held = take(1); print(take(200), take(2) is not None)"
    job = shed.wait(shed.submit(using(allocator), *script(source)))
    assert causes(job) == ["none"]
    assert shed.logs(job["id"]).stdout == b"None True\n"
    assert 3 * GIB <= gpu_of(job)["peak_bytes"] < 4 * GIB


@ALLOCATORS
def test_cudnn_benchmark_tries_what_is_free_and_that_is_not_learned(shed, card, allocator):
    start_holding(shed, "1G", "--gpu-memory=56G")
    use, _, last = train(shed, using(allocator), *TRAIN, "--benchmark")
    # The stand-in has one algorithm that needs 12 GiB, and one that needs 60.
    assert 12 * GIB < card.peak() - GIB < 24 * GIB
    assert last <= use["peak_bytes"] < 8 * GIB


@pytest.mark.parametrize("context_is_read", [True, False])
def test_a_search_for_a_batch_size_is_refused_promptly_and_learns_the_size_it_chose(
    shed, card, descendants, context_is_read
):
    # The headroom covers a context until the driver's figures show it. This neighbour leaves
    # 27.75 GiB, where 27 blocks fit with the context and 28 do not fit without it.
    start_holding(shed, "1G", "--gpu-memory=51.25G")
    search = script("""
        from accelerate.utils import find_executable_batch_size

        @find_executable_batch_size(starting_batch_size=64)
        def run(size):
            blocks = [torch.empty(GIB, dtype=torch.uint8, device="cuda") for _ in range(size)]
            print(size)

        print("imported")
        wait("touch")
        take(1 / 1024)
        torch.cuda.empty_cache()
        wait("search")
        run()
    """)
    job_id = shed.submit(*search)
    shed.wait_for_output(job_id, "imported")
    if not context_is_read:
        # Not the driver itself, which PyTorch also asks when it runs out of memory.
        (probe,) = (pid for pid, line in descendants.alive().items() if "gpu-probe" in line)
        os.kill(probe, signal.SIGSTOP)
    make(shed, "touch")
    if context_is_read:
        shed.wait_for(job_id, lambda job: gpu_of(job)["used_bytes"] >= card.context)
    make(shed, "search")
    job = shed.wait(job_id)
    assert causes(job) == ["none"]
    assert shed.logs(job_id).stdout == b"imported\n25\n"
    assert card.peak() > 27 * GIB
    assert 25 * GIB <= gpu_of(job)["peak_bytes"] < 26 * GIB


def test_a_script_that_picks_gpu_zero_gets_its_own(shed, gpus, card):
    own = gpus.add("nvidia", 80 * GIB)
    shed.cli("server", "stop")
    gpus.serve(shed, "--gpus", own.id)
    source = """
        given = os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        print(given, take(1).device, torch.cuda.get_device_properties(0).uuid)
    """
    assert output(shed, *script(source)) == [f"1 cuda:0 {own.id.removeprefix('GPU-')}"]
    assert card.peak() == 0


@pytest.mark.full
def test_twelve_undeclared_scripts_come_to_run_four_at_a_time(shed, card):
    command = script("held = take(15); wait('end')")
    ids = [shed.submit("--settle-time=2s", *command) for _ in range(12)]
    wait_until(lambda: card.used() >= 4 * 15 * GIB)
    queued_for(shed, ids[-1], "waiting")
    make(shed, "end")
    jobs = [shed.wait(job_id) for job_id in ids]
    assert [causes(job) for job in jobs] == [["none"]] * 12
    assert 15 * GIB < gpu_of(jobs[-1])["budget_bytes"] < 16 * GIB + 100 * MIB
