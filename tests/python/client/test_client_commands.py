"""Command jobs on a local server."""

import math
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import trainshed
from harness import TIMEOUT, wait_until
from scripts import python_command
from trainshed.records import LogPosition

SHELL = ["sh", "-c"]


def test_a_job_runs_in_place_with_the_callers_environment(client, user, monkeypatch):
    monkeypatch.setenv("INHERITED", "caf\udce9")
    monkeypatch.setenv("TRAINSHED_TOKEN", "private")
    script = 'echo "$INHERITED $NAMED ${TRAINSHED_TOKEN-none} $(umask) $1 $2" > seen; echo said >&2'
    before = os.umask(0o027)
    try:
        job = client.submit([*SHELL, script, "sh", b"\xff", 7], env={"NAMED": 3})
    finally:
        os.umask(before)
    assert job.result() is None
    assert (user.workdir / "seen").read_bytes() == b"caf\xe9 3 none 0027 \xff 7\n"
    assert (job.logs(), job.logs("stdout")) == ("said\n", "")


def test_options_reach_the_server_as_the_clis_flags_do(client, user):
    first = client.submit(["true"])
    flags = (
        f"--name n --memory 200M --cpus 1 --retries 0 --timeout 1.5h --hang-timeout 0 --after "
        f"{first.id} --stop-grace 0 --checkpoint-dir c --microbatch 8 --priority -1 --env A=b "
        f"--settle-time 250ms --python {sys.executable} --workdir ./"
    ).split()
    ours = client.submit(["true"], **trainshed.options.parse_flags(flags))
    theirs = user.submit(*flags, "--", "true")
    # The copy of the code follows PYTHONPATH, which the two do not share.
    own = {"inputs": "", "code": ""}
    assert user.status(ours.id)["spec"] | own == user.status(theirs)["spec"] | {"code": ""}


def test_a_failure_has_its_diagnosis(client, user):
    job = client.submit(python_command("import ctypes; ctypes.string_at(0)"), retries=0)
    with pytest.raises(trainshed.JobFailed) as raised:
        job.result()
    told = user.status(job.id)
    failure, attempt = raised.value, job.status().attempts[0]
    assert (failure.cause, failure.summary) == ("native_crash", told["summary"])
    assert failure.advice == told["attempts"][0]["advice"] != ""
    assert failure.__cause__ is None
    assert (attempt.signal, attempt.exit_code, failure.status.exit_status) == (11, None, 139)
    assert attempt.start_time < attempt.end_time


def test_waiting_cancelling_and_the_rest_of_a_jobs_life(client, gate):
    first = client.submit(["cat", gate], name="first")
    second = client.submit(["true"], after=first)
    with pytest.raises(TimeoutError, match=f"still queued: .*job {first.id}"):
        second.result(timeout=0.05)
    gate.wait_for_job()
    assert [job.id for job in client.jobs("queued")] == [second.id]
    assert client.server().running_jobs == 1
    assert client.devices()[0].budgeted_bytes > 0

    client.job(int(first.id)).cancel()
    for job in (first, second):
        with pytest.raises(trainshed.JobFailed, match="was cancelled") as raised:
            job.result()
        assert (raised.value.cause, raised.value.status.exit_status) == ("cancelled", 143)
    again = second.rerun()
    assert again.wait().state == "succeeded"
    second.remove()
    with pytest.raises(trainshed.NotFound):
        client.job(second.id)
    assert [job.id for job in client.jobs()] == [again.id, first.id]


def test_what_cannot_run_is_refused_at_once(client):
    with pytest.raises(trainshed.InvalidOption, match="no shell will split it"):
        client.submit("python train.py")
    with pytest.raises(trainshed.InvalidOption, match="'NO_SUCH' is not set here"):
        client.submit(["true"], env=["NO_SUCH"])
    with pytest.raises(trainshed.InvalidOption, match="the limit is 4 MiB"):
        client.submit(["echo", "x" * (5 << 20)])
    with pytest.raises(trainshed.ServerError, match="500 TiB"):
        client.submit(["true"], memory="500T")
    assert list(client.jobs()) == []


def test_a_key_gives_the_same_job(client):
    job = client.submit(["true"], idempotency_key="once")
    assert client.submit(["true"], idempotency_key="once").id == job.id
    with pytest.raises(trainshed.ServerError) as raised:
        client.submit(["false"], idempotency_key="once")
    assert raised.value.code == "ALREADY_EXISTS"


def test_a_script_reports_and_resumes_with_nothing_installed(client):
    job = client.submit(
        python_command("""
            import os, trainshed
            state = trainshed.checkpoint.load() or {"step": 0}
            for step in range(state["step"], 4):
                trainshed.report(step=step, loss=1 / step if step else float("nan"))
                print(step)
                trainshed.checkpoint.save({"step": step + 1})
                if step == 1:
                    os.abort()
        """)
    )
    job.result()
    assert [job.logs("stdout", attempt=n) for n in (1, 2)] == ["0\n1\n", "2\n3\n"]
    assert [line["step"] for line in job.metrics()] == [0, 1, 2, 3]
    assert math.isnan(job.metrics(attempt=1)[0]["loss"])
    assert [attempt.made_progress for attempt in job.status().attempts] == [False, True]


def test_a_follower_outlives_a_crash_and_a_stop_of_the_server(client, user, gate, said):
    job = client.submit([*SHELL, f"seq 30000; cat {gate}; seq 30001 60000"])
    gate.wait_for_job()
    received = []

    def follow():
        for update in job.follow(["stdout"]):
            received.extend(chunk.data for chunk in update.chunks)
        return update

    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow)
        try:
            wait_until(lambda: received)
            user.kill_server()
            wait_until(lambda: user.cli("server", "status", check=False).returncode == 0)
            user.cli("server", "stop")
            wait_until(lambda: any("the server was stopped" in line for line in said))
            assert not (user.home / "server.sock").exists()
        finally:
            gate.open()
            user.start()
        last = following.result(TIMEOUT)
    assert b"".join(received).split() == [b"%d" % n for n in range(1, 60001)]
    assert last.status.state == "succeeded"
    assert not any(update.chunks for update in job.follow(["stdout"], last.next))
    assert any(update.chunks for update in job.follow(["stdout"], LogPosition(1)))


def test_another_thread_closes_a_follower(client, gate):
    job = client.submit(["cat", gate])
    gate.wait_for_job()
    with job.follow() as updates:
        assert next(updates).changed
        threading.Timer(0.05, updates.close).start()
        assert not any(update.status.ended for update in updates)
    assert job.status().state == "running"


def test_a_call_starts_the_private_server_again(client, user):
    first = client.server().pid
    user.kill_server()
    assert client.server().pid != first
    client.close()
    with pytest.raises(trainshed.ServerUnavailable, match="has been closed"):
        client.server()


@pytest.mark.parametrize("name", ["long-" * 40, "odd %41?#\udce9"])
def test_clients_that_start_together_share_one_server(user, monkeypatch, name):
    user.home = user.home / name
    user.env["TRAINSHED_HOME"] = str(user.home)
    monkeypatch.setenv("TRAINSHED_HOME", str(user.home))

    def server_pid(_):
        with trainshed.connect() as client:
            return client.server().pid

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(server_pid, range(4))) == {user.server_pid()}


def test_why_no_server_can_be_reached(user, monkeypatch, tmp_path):
    with pytest.raises(trainshed.ServerUnavailable, match="no server is running at"):
        trainshed.connect(tmp_path / "named.sock")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(trainshed.ServerUnavailable, match="nothing listens there"):
            trainshed.connect(f"127.0.0.1:{unused.getsockname()[1]}", "token")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(trainshed.ServerUnavailable, match="trainshed-server is not on PATH"):
        trainshed.connect()
    broken = tmp_path / "trainshed-server"
    broken.write_text("#!/bin/sh\necho 'trainshed-server: the disk is full' >&2; exit 1\n")
    broken.chmod(0o755)
    with pytest.raises(trainshed.ServerUnavailable, match="start the server: the disk is full"):
        trainshed.connect()
