"""One budget over many processes, which may end in any way."""

import fcntl
import os
import random
import signal
import subprocess
import time

import pytest
from guarded_job import Job

from harness import GIB, MIB, is_alive, wait_until

PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


def test_one_budget_covers_every_process(job):
    job.limit(100 * MIB)
    first, second = job.process(), job.process("lookup_v2")
    held = first.alloc(60 * MIB)
    assert second.alloc(60 * MIB) is None
    assert second.alloc(40 * MIB)
    assert (job.read().counted, job.read().processes) == (100 * MIB, 2)
    first.free(held)
    assert second.alloc(60 * MIB)


def test_a_dead_siblings_memory_is_free_before_the_worker_looks(job):
    job.limit(100 * MIB)
    first, second, third = job.process(), job.process(), job.process()
    for process in (first, second, third):
        assert process.alloc(30 * MIB)
    first.end()
    assert third("gpu.info()")[0] == 40 * MIB
    second.end()
    assert third.alloc(70 * MIB)


def test_a_forked_child_has_a_count_of_its_own(job):
    job.limit(100 * MIB)
    process = job.process()
    parents = process.alloc(60 * MIB)
    assert process("hand_over_to_child()") != process.pid
    assert process.alloc(60 * MIB) is None
    assert process.alloc(10 * MIB)
    process(f"gpu.free({parents})")
    assert (job.read().counted, job.read().processes) == (70 * MIB, 2)
    assert process("os._exit(0)") == 0
    assert (job.read().counted, job.read().processes) == (60 * MIB, 1)


def test_an_orphan_does_not_keep_its_parents_count_alive(job):
    job.limit(100 * MIB)
    process = job.process()
    assert process.alloc(60 * MIB)
    child = process("hand_over_to_child()")
    process.end()
    assert is_alive(child)
    assert job.read().counted == 0
    assert process.alloc(100 * MIB)


def test_exec_drops_the_count(job):
    job.limit(100 * MIB)
    process = job.process()
    assert process.alloc(60 * MIB)
    process.send("print(0, flush=True) or os.execv(sys.executable, sys.orig_argv)")
    process.answer()
    assert process.alloc(100 * MIB)
    assert (job.read().counted, job.read().processes) == (100 * MIB, 1)


def test_a_process_may_read_the_tally_and_clear_its_environment(job):
    job.limit(100 * MIB)
    process = job.process()
    process("os.environ.clear()")
    assert process.alloc(60 * MIB)
    process(f"open({str(job.file)!r}, 'rb').close()")
    assert job.read().counted == 60 * MIB


def test_processes_with_the_same_pid_are_told_apart(job):
    if subprocess.run([*PID_NAMESPACE, "true"], check=False, capture_output=True).returncode != 0:
        pytest.skip("this machine does not let users make PID namespaces")
    job.limit(100 * MIB)
    first, second = job.process(prefix=PID_NAMESPACE), job.process(prefix=PID_NAMESPACE)
    assert first("os.getpid()") == second("os.getpid()") == 1
    assert first.alloc(60 * MIB)
    assert second.alloc(30 * MIB)
    assert job.read().counted == 90 * MIB
    first.communicate()
    assert job.read().counted == 30 * MIB


def test_racing_threads_and_processes_never_pass_the_budget(gpus, make_job):
    card = gpus.add(context=0)
    job = make_job(card)
    job.limit(250 * MIB)
    refusals = []

    def collided():
        racers = [job.churn(3, 100 * MIB, 10_000) for _ in range(3)]
        while any(racer.poll() is None for racer in racers):
            assert job.read().high_water <= 250 * MIB
            time.sleep(0.002)
        assert [racer.returncode for racer in racers] == [0] * 3
        refusals.extend(int(racer.hear().split()[1]) for racer in racers)
        return any(refusals) and card.peak() > 100 * MIB

    wait_until(collided)
    assert card.peak() == 200 * MIB
    assert job.read().refusals == sum(refusals)


def test_a_doomed_request_never_gets_a_sibling_refused(job):
    job.limit(250 * MIB)
    job.churn(2, 300 * MIB, 10**12)
    wait_until(lambda: job.read().refusals)
    fitting = [job.churn(1, 100 * MIB, 100_000) for _ in range(2)]
    assert [program.hear().split()[1] for program in fitting] == ["0", "0"]


@pytest.mark.parametrize("room", [250 * MIB, GIB], ids=["refusing", "waiting"])
def test_a_process_killed_at_any_instant_leaves_nothing_behind(job, room):
    rng = random.Random(room)
    job.limit(250 * MIB, room)
    survivor = job.process()
    assert survivor.alloc(10 * MIB)
    for round_ in range(60):
        victims = [job.churn(rng.randint(1, 3), 100 * MIB, 10**12) for _ in range(2)]
        if round_ % 3 == 1:
            wait_until(lambda: job.read().processes == 3)
        for victim in victims:
            time.sleep(rng.choice([0, rng.uniform(0, 0.003)]))
            victim.kill()
        for victim in victims:
            assert victim.wait() == -signal.SIGKILL
        # In turn the worker, the survivor and the next victims are the first to find the dead.
        if round_ % 3 == 0:
            reading = job.read()
            assert (reading.counted, reading.wanted, reading.processes) == (10 * MIB, 0, 1), round_
        if round_ % 3 != 2:
            survivor.free(survivor.alloc(240 * MIB))


def test_a_process_frozen_at_any_instant_holds_up_no_one(job):
    job.limit(GIB)
    other = job.process()
    # The stand-in has a lock of its own. After a first call, a refused one no longer needs it.
    assert other.alloc(2 * GIB) is None
    frozen = job.churn(2, 100 * MIB, 10**12)
    wait_until(lambda: job.read().high_water)
    for _ in range(50):
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
        assert other.alloc(2 * GIB) is None
        assert job.read().counted in (0, 100 * MIB, 200 * MIB)
        frozen.send_signal(signal.SIGCONT)
        time.sleep(0.001)


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "random", "removed"])
def test_the_worker_survives_what_a_job_does_to_the_file(job, damage):
    job.limit(100 * MIB)
    size = job.file.stat().st_size
    if damage == "removed":
        job.file.unlink()
    else:
        content = {"truncated": b"", "zeroed": bytes(size)}
        job.file.write_bytes(content.get(damage, random.Random(1).randbytes(size)))
    assert all(0 <= figure <= 2**52 for figure in job.read())
    if damage != "removed":
        process = job.process()
        assert process.alloc(101 * MIB) is None
        assert process.alloc(100 * MIB)


def test_a_survivor_of_an_earlier_attempt_is_not_in_the_new_account(gpus, make_job):
    card = gpus.add()
    earlier = make_job(card)
    earlier.limit(100 * MIB)
    survivor = earlier.process()
    assert survivor.alloc(60 * MIB)
    later = make_job(card)
    later.limit(100 * MIB)
    assert later.process().alloc(100 * MIB)
    assert survivor.alloc(60 * MIB) is None
    assert (later.read().counted, later.read().refusals) == (100 * MIB, 0)


def test_seats_are_used_again(job):
    job.limit(GIB)
    process = job.process()
    child = "os._exit(gpu.alloc(1)[0]) if (pid := os.fork()) == 0 else os.waitpid(pid, 0)[1]"
    assert process(f"[{child} for _ in range(300)]") == [0] * 300
    assert job.read()[:2] == (0, 1)


def test_a_process_with_no_seat_is_refused_with_a_reason(job):
    job.limit(GIB)
    process = job.process(stderr=subprocess.PIPE)
    with job.file.open("r+b") as account:
        fcntl.lockf(account, fcntl.LOCK_EX)
        assert process.alloc(1) is None
    assert process.alloc(1)
    assert "cannot join its job's tally" in process.communicate()[1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([], "1 to 16 GPUs, not 0"), (["a"] * 17, "not 17"), (["x" * 64], "1 to 63 characters")],
)
def test_an_account_says_what_it_cannot_hold(tmp_path, ids, message):
    with pytest.raises(ValueError, match=message):
        Job(tmp_path, ids, {})
