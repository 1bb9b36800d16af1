"""Too much of everything: a clear error, and nothing lost."""

import os
import subprocess
from pathlib import Path

import pytest

from harness import GIB, MIB, causes, python

SMALL_HOME = 'mount -t tmpfs -o size=96m,mode=700 tmpfs "$TRAINSHED_HOME"'


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def fill(path):
    with open(path, "ab") as file:
        writer = subprocess.run(
            ["cat", "/dev/zero"], stdout=file, stderr=subprocess.PIPE, check=False
        )
    assert b"No space" in writer.stderr


@pytest.mark.release_only
def test_a_1_gb_line_arrives_whole_through_bounded_memory(shed):
    script = f"head -c {GIB} /dev/zero | tr '\\0' x; grep VmHWM /proc/$PPID/status >&2; exit 3"
    run = shed.spawn("run", "--", "sh", "-c", script)
    size = 0
    while chunk := run.stdout.read(MIB):
        assert chunk.count(b"x") == len(chunk)
        size += len(chunk)
    assert (size, run.wait()) == (GIB, 3)
    worker_peak = int(run.stderr.read().split()[1]) << 10
    assert max(worker_peak, peak_memory(shed.server_pid())) < 128 * MIB
    assert len(shed.cli("status", "--json", "1").stdout) < 10_000


def test_a_slow_follower_holds_up_nobody_and_misses_nothing(shed, gate):
    job = shed.submit("--", "sh", "-c", 'echo go; cat "$0"; seq 20000000', gate.path)
    slow = shed.spawn("logs", "-f", job)
    assert slow.stdout.readline() == b"go\n"
    before = peak_memory(shed.server_pid())
    gate.open()
    assert shed.wait(job)["state"] == "succeeded"
    assert shed.cli("run", "--", "echo", "next").stdout == b"next\n"
    if "asan" not in str(shed.program):  # A sanitizer holds freed memory back.
        assert peak_memory(shed.server_pid()) - before < 48 * MIB
    assert slow.stdout.read() == subprocess.check_output(["seq", "20000000"])


def test_followers_cost_the_server_no_thread_each(shed, gate):
    job = shed.submit("--", "sh", "-c", 'echo go; cat "$0"; echo done', gate.path)
    threads = Path(f"/proc/{shed.server_pid()}/task")
    before = len(os.listdir(threads))
    followers = []
    for _ in range(60):
        followers.append(shed.spawn("logs", "-f", job))
        assert followers[-1].stdout.readline() == b"go\n"
    assert len(os.listdir(threads)) < before + 15
    gate.open()
    assert {follower.stdout.read() for follower in followers} == {b"done\n"}


def test_a_log_over_its_limit_keeps_its_start_and_its_end(shed):
    shed.start("--max-log", "2MiB")
    run = shed.cli("run", *python("for i in range(10**6): print(i)\n1 / 0"), check=False)
    assert run.stdout.startswith(b"0\n1\n")
    assert run.stdout.endswith(b"\n999999\n")
    assert b"output was dropped here" in run.stderr
    assert "ZeroDivisionError" in shed.status("1")["summary"]
    assert (shed.home / "logs/1/1").stat().st_size <= 2 * MIB


def test_a_full_queue_refuses_a_job_and_keeps_the_others(shed, gate):
    shed.start("--max-running", 1, "--max-queued", 2)
    jobs = [shed.submit(*gate.command) for _ in range(3)]
    refused = shed.cli("submit", "--", "true", check=False)
    assert (refused.returncode, refused.stdout) == (125, b"")
    assert b"the queue is full: its limit is 2 jobs" in refused.stderr
    gate.open()
    shed.cli("wait", *jobs)


def test_a_full_disk_refuses_new_jobs_and_loses_no_output_of_old_ones(mounted_shed, gate):
    shed = mounted_shed(SMALL_HOME)
    job = shed.submit("--", "sh", "-c", 'echo 0; cat "$0"; seq 4000000', gate.path)
    queued = shed.submit("--after", job, "--", "echo", "later")
    gate.wait_for_job()
    filler = shed.outside(shed.home / "filler")
    fill(filler)

    refused = shed.cli("submit", "--", "true", check=False)
    assert refused.returncode == 125
    assert b"is full" in refused.stderr
    gate.open()
    shed.wait_for(job, lambda job: "disk is full" in job["wait_reason"])
    filler.unlink()

    shed.cli("wait", job, queued)
    assert shed.logs(job).stdout == subprocess.check_output(["seq", "0", "4000000"])
    assert len(shed.json("list")) == 2


def test_queued_jobs_do_not_start_in_the_last_scraps_of_the_disk(mounted_shed, gate):
    shed = mounted_shed(SMALL_HOME)
    (shed.workdir / "data").write_bytes(os.urandom(4 * MIB))
    running = shed.submit(*gate.command)
    queued = shed.submit("--upload", "--after", running, "--", "test", "-s", "data")
    gate.wait_for_job()
    filler = shed.outside(shed.home / "filler")
    fill(filler)
    os.truncate(filler, filler.stat().st_size - MIB)

    gate.open()
    shed.wait_for(queued, lambda job: "waiting to start: the disk" in job["wait_reason"])
    filler.unlink()
    assert causes(shed.wait(queued)) == ["none"]


def test_a_job_that_fills_the_disk_is_told_so_and_can_be_removed(mounted_shed):
    shed = mounted_shed(SMALL_HOME)
    script = 'cat /dev/zero >"$TRAINSHED_OUTPUT_DIR/model"'
    job = shed.wait(shed.submit("--", "sh", "-c", script))
    assert causes(job) == ["disk_full"]
    assert job["results"]["unstored_count"] == 1
    shed.cli("fetch", job["id"], "got")
    assert (shed.workdir / "got/model").stat().st_size > 64 * MIB

    shed.cli("remove", "--force", job["id"])
    assert shed.cli("run", "--", "echo", "again").stdout == b"again\n"


def test_a_server_restarts_on_a_full_disk_and_queued_jobs_wait_for_space(mounted_shed, gate):
    shed = mounted_shed(SMALL_HOME)
    shed.start("--max-running", 1)
    running = shed.submit(*gate.command)
    queued = shed.submit("--", "echo", "later")
    gate.wait_for_job()
    shed.kill_server()
    filler = shed.outside(shed.home / "filler")
    fill(filler)
    assert shed.status(running)["state"] == "running"

    fill(filler)
    gate.open()
    assert shed.wait(running)["state"] == "succeeded"
    filler.unlink()
    assert causes(shed.wait(queued)) == ["none"]
    shed.cli("run", "--", "true")


@pytest.mark.parametrize(
    "allocation",
    [{"SLURM_MEM_PER_NODE": "2048"}, {"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}],
)
def test_under_slurm_jobs_get_only_the_allocations_memory(shed, allocation):
    shed.env |= allocation
    assert shed.json("devices")[0]["offered_bytes"] == 2 << 30
    refusal = shed.cli("submit", "--memory=3G", "--", "true", check=False)
    assert b"at most 2 GiB (the server's --host-memory, or its Slurm allocation)" in refusal.stderr
