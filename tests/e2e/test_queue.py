"""The queue always moves: pauses end, requeues give notice, and a drain can be undone."""

import signal
import sys
from pathlib import Path

import pytest

from harness import MIB, TIMEOUT, Gate, causes, python, wait_until

LEAK = """
import time
held = []
for _ in range(100):
    held.append(b"x" * (16 << 20))
    time.sleep(0.01)
"""
# Its first attempt grows until it is stopped, and answers SIGTERM by saving and exiting with 0.
SAVES_WHEN_ASKED = """
import os, signal, sys, time
saved = os.environ["TRAINSHED_CHECKPOINT_DIR"] + "/saved"
if os.path.exists(saved):
    sys.exit(print("went on"))
def save(*_):
    open(saved, "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
held = []
for _ in range(100):
    held.append(b"x" * (16 << 20))
    time.sleep(0.02)
"""
QUIET_THEN_LARGE = """
import sys, time
open(sys.argv[1]).read()
held = []
for _ in range(20):
    held.append(b"x" * (16 << 20))
    time.sleep(0.02)
"""


def is_paused(job):
    return job["wait_reason"].startswith("paused")


def test_a_leak_beside_an_idle_job_fails_naming_it_and_the_queue_moves(shed, gate):
    shed.start("--host-memory=600M", "--pause-limit=2s")
    idle = shed.submit("--memory=32M", *gate.command)
    gate.wait_for_job()
    leak = shed.wait(shed.submit(*python(LEAK)))
    assert (leak["state"], causes(leak)) == ("failed", ["host_oom"])
    assert f"job {idle} holds 32 MiB" in leak["summary"]
    assert shed.cli("run", "--memory=16M", "--", "echo", "hello").stdout == b"hello\n"
    assert shed.status(idle)["state"] == "running"


def test_a_requeue_lets_the_job_save_and_its_exit_is_no_success(shed, gate):
    shed.start("--host-memory=600M", "--pause-limit=1s")
    shed.submit("--memory=300M", *gate.command)
    job_id = shed.submit(*python(SAVES_WHEN_ASKED))
    queued = shed.wait_for(job_id, lambda job: job["state"] == "queued" and job["attempts"])
    [attempt] = queued["attempts"]
    assert (attempt["cause"], attempt["exit_code"]) == ("host_oom", 0)
    assert "job 1 holds 300 MiB" in attempt["summary"]
    gate.open()
    assert causes(shed.wait(job_id)) == ["host_oom", "none"]
    log = shed.logs(job_id)
    assert log.stdout == b"went on\n"
    assert b"Stopping the job, as host memory ran short. It gets SIGTERM" in log.stderr


@pytest.mark.parametrize("retries", [0, 3])
def test_similar_jobs_that_start_quietly_and_then_all_grow_run_once_each(shed, gate, retries):
    shed.start("--host-memory=600M")
    flags = ["--settle-time=200ms", f"--retries={retries}"]
    jobs = [shed.submit(*flags, *python(QUIET_THEN_LARGE, gate)) for _ in range(3)]
    for job_id in jobs:
        shed.wait_for(
            job_id,
            lambda job: job["attempts"] and job["attempts"][0]["host_budget_bytes"] < 99 * MIB,
        )
    gate.open()
    ended = [shed.wait(job_id) for job_id in jobs]
    assert [causes(job) for job in ended] == [["none"]] * 3, [job["attempts"] for job in ended]


def test_no_job_grows_past_its_owners_quota(team):
    team.listen("--host-memory=1G")
    ann = team.user("ann", "--max-memory=200M")
    job = ann.wait(ann.submit("--", "sh", "-c", "head -c 1G /dev/zero | tail"))
    assert "its owner's quota is 200 MiB" in job["summary"]
    assert job["attempts"][0]["host_budget_bytes"] == 200 * MIB


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_drain_is_undone(shed, gate, ending):
    shed.submit(*gate.command)
    drain = shed.spawn(
        "server", "drain", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: shed.json("server", "status")["draining"])
    waiting = shed.submit("--", "true")
    assert "draining" in shed.status(waiting)["wait_reason"]
    drain.send_signal(ending)
    drain.wait(TIMEOUT)
    assert shed.wait(waiting)["state"] == "succeeded"
    assert not shed.json("server", "status")["draining"]


def test_an_attempt_shows_its_phase(shed, gate, tmp_path):
    shed.start("--host-memory=300M")
    first = Gate(tmp_path / "first")
    shed.submit("--memory=100M", *gate.command)
    job_id = shed.submit(*python(QUIET_THEN_LARGE, first))
    shed.wait_for(job_id, lambda job: job["attempts"][0]["phase"] == "running")
    first.open()
    shed.wait_for(job_id, lambda job: is_paused(job) and job["attempts"][0]["phase"] == "suspended")


@pytest.mark.parametrize("where", ["--upload", "--in-place"])
def test_a_budget_survives_edits_to_all_but_the_sources(shed, where):
    def source_of_budget():
        job = shed.wait(shed.submit(where, "--", "sh", "train.sh"))
        return job["attempts"][0]["host_budget_source"]

    script = shed.workdir / "train.sh"
    script.write_text('echo "print(1)" >"$TRAINSHED_OUTPUT_DIR/best.py"')
    assert source_of_budget() == "first_run"
    (shed.workdir / "NOTES.md").write_text("a note")
    (shed.workdir / "config.yaml").write_text("lr: 0.1")
    shed.cli("fetch", "1")
    assert source_of_budget() == "learned"
    script.write_text("echo edited")
    assert source_of_budget() == "first_run"


def test_unpacking_reads_each_manifest_once_however_many_are_under_way(shed, tmp_path):
    for number in range(300):
        (shed.workdir / f"sample-{number}.txt").write_text("same")
    shed.start("--host-memory=1G")
    counters = Path(f"/proc/{shed.server_pid()}/io")

    def read_for_each_job(uploads):
        gate = Gate(tmp_path / f"gate-{uploads}")
        flags = ["--upload", "--memory=16M", "--after", shed.submit("--memory=16M", *gate.command)]
        jobs = []
        for number in range(uploads):
            (shed.workdir / "config.yaml").write_text(f"lr: {uploads}.{number}")
            jobs.append(shed.submit(*flags, "--", "true"))
        before = int(counters.read_text().split()[1])
        gate.open()
        shed.cli("wait", *jobs)
        return (int(counters.read_text().split()[1]) - before) / uploads

    assert read_for_each_job(12) < 3 * read_for_each_job(2)


def test_any_python_can_report_and_save_and_its_own_package_comes_first(shed, tmp_path):
    env = {name: value for name, value in shed.env.items() if name != "PYTHONPATH"}
    bare = ["--", sys.executable, "-S", "-c"]
    uses = (
        "import trainshed; trainshed.report(step=1); "
        "trainshed.checkpoint.save({'f': lambda: 7}); print(trainshed.checkpoint.load()['f']())"
    )
    assert shed.cli("run", *bare, uses, env=env).stdout == b"7\n"
    assert shed.logs("1", "--metrics").stdout == b'{"step":1}\n'

    (tmp_path / "trainshed.py").write_text("own = True")
    installed = f"import sys; sys.path.append({str(tmp_path)!r}); from trainshed import own"
    shed.cli("run", *bare, installed, env=env)
