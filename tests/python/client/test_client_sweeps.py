"""Sweeps and changes to live jobs, from Python and from `python -m trainshed`."""

import subprocess
import sys

import pytest

import trainshed
from harness import TIMEOUT, wait_until

SCORE = """
import json, os, sys
if sys.argv[2] == "bad" and not os.environ.get("MENDED"):
    sys.exit(3)
with open(os.environ["TRAINSHED_METRICS"], "a") as metrics:
    print(json.dumps({"score": float(sys.argv[1])}), file=metrics)
open("made", "w").write(sys.argv[2])
"""


def twin(user, *words):
    command = [sys.executable, "-m", "trainshed", *map(str, words)]
    return subprocess.run(
        command, env=user.env, capture_output=True, text=True, timeout=TIMEOUT, check=False
    )


def test_a_sweep_is_ranked_resumed_fetched_and_removed(remote, user):
    command = [sys.executable, "-c", SCORE, "{lr}", "{kind}"]
    group = remote.sweep(command, {"lr": [0.5, 1e-3]}, from_=[{"kind": "a,b"}, {"kind": "bad"}])
    assert remote.group(group.id).wait().summary == "4 runs: 2 succeeded, 2 failed."
    ranked = [run.parameters for run in group.runs(sort="score")]
    assert ranked[:2] == [{"kind": "a,b", "lr": "0.001"}, {"kind": "a,b", "lr": "0.5"}]
    assert next(remote.jobs(group=group.id, sort="-score")).metric("score") == 0.5
    with pytest.raises(trainshed.NotFound, match="has a metric named 'scroe'"):
        group.runs(sort="scroe")

    assert group.resume(env={"MENDED": 1}).wait().state == "succeeded"
    made = {path.parent.name: path.read_text() for path in group.fetch("all")}
    assert made == {run.id: run.parameters["kind"] for run in group.runs()}
    group.remove()
    assert list(remote.jobs()) == []


def test_a_wait_times_out_and_outlasts_a_server_kill(client, user, gate):
    group = client.sweep(["cat", gate.path], "a=1,2", env={"A": "{a}"})
    with pytest.raises(TimeoutError, match="2 runs"):
        group.wait(0.2)
    user.kill_server()
    gate.open()
    assert group.wait().succeeded == 2


def test_slips_are_named(client):
    with pytest.raises(trainshed.InvalidOption, match="must be a list"):
        client.sweep(["echo", "{a}"], {"a": "abc"})
    with pytest.raises(trainshed.InvalidOption, match="from 1 up"):
        client.sweep(["echo", "{a}"], {"a": [1]}, max_parallel=0)
    with pytest.raises(trainshed.InvalidOption, match="cannot read nowhere"):
        client.sweep(["echo", "{a}"], from_="nowhere")
    with pytest.raises(trainshed.ServerError, match="needs --grid or --from"):
        client.sweep(["echo", "{a}"])


def test_a_job_is_updated_suspended_and_continued(client, gate):
    job = client.submit(["cat", gate.path], preemptible=True)
    gate.wait_for_job()
    job.suspend()
    wait_until(lambda: job.status().last_attempt.phase == "suspended")
    job.update(timeout="1ms")
    job.continue_()
    assert job.wait().cause == "timeout"


def test_the_module_has_the_programs_commands(user, gate):
    (user.workdir / "rows.csv").write_text("code\n0\n4\n")
    script = ["sh", "-c", 'cat "$0"; exit "$1"', gate.path, "{code}", "{a}"]
    flags = ["--grid", "a=1,2", "--retries=0", "--from=rows.csv", "--max-parallel", "1"]
    assert twin(user, "sweep", *flags, "--", *script).stdout == "g1\n"
    for words in (["suspend"], ["update", "--priority", "3"], ["continue"]):
        assert twin(user, words[0], "g1", *words[1:]).returncode == 0
    runs = user.json("list", "--group=g1")
    assert [(run["spec"]["priority"], run["suspended"]) for run in runs] == [(3, False)] * 4
    gate.open()
    waited = twin(user, "wait", "g1")
    assert (waited.returncode, "2 succeeded, 2 failed" in waited.stderr) == (4, True)
    assert twin(user, "resume", "g1").stdout == "g1\n"
    assert twin(user, "update", "g1", "--memory=1G").returncode == 125
