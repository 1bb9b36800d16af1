"""`update`, `suspend`, `continue` and `--preemptible`, without a GPU."""

import time
from pathlib import Path

from harness import causes, python, wait_until

# It has a child, and prints both PIDs.
FAMILY = ["--", "sh", "-c", 'cat "$0" & echo $$ $!; wait']


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def start_family(shed, gate, *flags):
    job_id = shed.submit(*flags, *FAMILY, gate.path)
    return job_id, [int(word) for word in shed.wait_for_output(job_id, "\n").split()]


def test_suspend_stops_every_process_and_the_clock_even_across_a_server_kill(shed, gate):
    job_id, pids = start_family(shed, gate, "--timeout=4s", "--hang-timeout=4s")
    shed.cli("suspend", job_id)
    wait_until(lambda: all(map(is_stopped, pids)))
    shed.kill_server()
    # Another job's timeout shows that more than this one's has passed.
    assert causes(shed.wait(shed.submit("--timeout=4.5s", "--", "sleep", "60"))) == ["timeout"]
    job = shed.status(job_id)
    assert (job["wait_reason"], job["attempts"][0]["phase"]) == ("suspended", "suspended")
    assert all(map(is_stopped, pids))
    assert b"suspended" in shed.cli("exec", job_id, "--", "true", check=False).stderr
    gate.open()
    shed.cli("continue", job_id)
    assert causes(shed.wait(job_id)) == ["none"]


def test_a_suspended_job_still_gets_to_save_when_it_is_cancelled(shed):
    source = """
        import signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        print("ready", flush=True)
        signal.pause()
    """
    job_id = shed.submit(*python(source))
    shed.wait_for_output(job_id, "ready")
    shed.cli("suspend", job_id)
    shed.wait_for_remark(job_id, "is suspended")
    shed.cli("cancel", job_id)
    assert shed.wait(job_id)["state"] == "cancelled"
    assert shed.logs(job_id).stdout == b"ready\nsaved\n"


def test_update_moves_a_running_jobs_timeout_either_way(shed, gate):
    longer, _ = start_family(shed, gate, "--timeout=3s")
    began = time.monotonic()
    shed.cli("update", longer, "--timeout=0")
    shorter, _ = start_family(shed, gate)
    shed.cli("update", shorter, "--timeout=3.5s")
    job = shed.wait(shorter)
    assert (causes(job), "3.5" in job["summary"]) == (["timeout"], True)
    assert time.monotonic() - began > 3
    gate.open()
    assert causes(shed.wait(longer)) == ["none"]
    assert b"has ended" in shed.cli("update", longer, "--priority=1", check=False).stderr


def test_update_moves_a_job_up_the_queue_for_good(shed, gate):
    shed.start("--max-running=1")
    shed.submit(*gate.command)
    ids = [shed.submit("--", "sh", "-c", f"echo {name} >> order") for name in "abc"]
    shed.cli("update", ids[2], "--priority=5")
    shed.cli("suspend", ids[0])
    shed.kill_server()
    gate.open()
    shed.wait(ids[1])
    shed.cli("continue", ids[0])
    shed.wait(ids[0])
    assert (shed.workdir / "order").read_text().split() == ["c", "b", "a"]


def test_a_preemptible_job_saves_makes_way_and_goes_on_with_no_retries_to_spend(shed):
    shed.start("--host-memory=1G")
    source = """
        import os, pathlib, signal, sys
        saved = pathlib.Path(os.environ["TRAINSHED_CHECKPOINT_DIR"], "step")
        if saved.exists():
            sys.exit(print("went on from", saved.read_text()))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(saved.write_text("7") and 0))
        print("ready", flush=True)
        signal.pause()
    """
    low = shed.submit("--preemptible", "--retries=0", "--memory=700M", *python(source))
    shed.wait_for_output(low, "ready")
    equal = shed.submit("--memory=700M", "--", "true")
    assert "waiting for" in shed.status(equal)["wait_reason"]
    shed.cli("update", equal, "--priority=1")
    assert causes(shed.wait(equal)) == ["none"]
    job = shed.wait(low)
    assert causes(job) == ["preempted", "none"]
    assert job["attempts"][0]["summary"] == f"Made way, because job {equal} has a higher priority."
    assert shed.logs(low).stdout == b"ready\nwent on from 7\n"
