"""How an attempt ended is judged rightly."""

import contextlib
import secrets
import socket
import sys
import threading
from pathlib import Path

import pytest

from harness import causes, python
from work_jobs import output, run, shell, write

LEFTOVER_THREAD = "import threading; threading.Thread(target=threading.Event().wait).start()\n"


@pytest.mark.parametrize(
    ("ending", "cause", "words"),
    [
        ("", "none", "succeeded"),
        ("raise SystemExit(3)", "user_error", "status 3"),
        ("{}['label']", "user_error", "KeyError"),
    ],
)
def test_a_script_that_only_waits_for_a_thread_ends_as_it_meant_to(shed, ending, cause, words):
    job = run(shed, "--hang-timeout=1s", *python(LEFTOVER_THREAD + ending))
    assert causes(job) == [cause]
    assert words in job["summary"]
    assert job["attempts"][0]["warnings"] == []


def test_the_steps_after_such_a_script_still_run(shed):
    job = run(
        shed,
        "--hang-timeout=1s",
        *shell('"$1" -c "$2" && echo evaluated', sys.executable, LEFTOVER_THREAD),
    )
    assert (causes(job), output(shed, job["id"])) == (["none"], "evaluated\n")


def test_a_script_that_waits_before_its_end_is_hung(shed):
    job = run(
        shed,
        "--hang-timeout=1s",
        "--retries=0",
        *python(LEFTOVER_THREAD + "threading.Event().wait()"),
    )
    assert causes(job) == ["hang"]


@pytest.mark.parametrize(("piece", "cause"), [(50_000, "none"), (20, "hang")])
def test_a_download_is_life_and_a_heartbeat_is_not(shed, piece, cause):
    # The job asks for each piece, and keeps none.
    script = """
        import socket, sys, time
        link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        for _ in range(120):
            link.send(b"?"); link.recv(int(sys.argv[2]), socket.MSG_WAITALL); time.sleep(0.05)
    """
    with socket.create_server(("127.0.0.1", 0)) as source:

        def serve():
            with source.accept()[0] as link, contextlib.suppress(ConnectionError):
                while link.recv(1):
                    link.sendall(bytes(piece))

        server = threading.Thread(target=serve)
        server.start()
        job = run(
            shed,
            "--hang-timeout=3s",
            "--retries=0",
            *python(script, source.getsockname()[1], piece),
        )
        server.join()
    assert causes(job) == [cause]


def test_a_log_in_the_checkpoint_folder_is_no_life(shed):
    script = 'while :; do echo alive >> "$TRAINSHED_CHECKPOINT_DIR/debug.log"; sleep 0.1; done'
    assert causes(run(shed, "--hang-timeout=1s", "--retries=0", *shell(script))) == ["hang"]


def test_waiting_for_another_job_is_life(shed):
    job = run(shed, "--hang-timeout=3s", *shell("trainshed wait $(trainshed submit -- sleep 7)"))
    assert causes(job) == ["none"]


BUSY = "import time\nwhile time.process_time() < 4: pass\n"


@pytest.mark.parametrize(
    ("ending", "cause"), [("open('model', 'w')", "none"), ("1 / 0", "user_error")]
)
def test_a_trainer_in_the_background_is_waited_for(shed, ending, cause):
    script = 'nohup "$1" -c "$2" & while :; do date >> poll.log; sleep 0.5; done &'
    job = run(shed, *shell(script, sys.executable, BUSY + ending))
    assert causes(job) == [cause]
    assert (shed.workdir / "model").exists() == (cause == "none")


def test_idle_leftovers_are_ended_and_named(shed):
    result = shed.cli(
        "run", *shell("tail -f /dev/null & while :; do date >> poll.log; sleep 0.2; done &")
    )
    assert b"'tail'" in result.stderr


SAVES_WHEN_ASKED = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("ready")
    signal.sigwait([signal.SIGTERM])
    sum(range(10**7))
    print("saved")
"""


@pytest.mark.parametrize(
    "line",
    [
        "$1 train.py 2>&1 | tee train.log",
        "exec > >(tee train.log); $1 train.py",
        "$1 train.py | $1 -c 'import sys; [print(line, end=\"\") for line in sys.stdin]'",
        "yes | $1 train.py | tee train.log",
    ],
)
def test_a_stop_reaches_the_trainer_before_what_it_writes_to(shed, line):
    write(shed.workdir, {"train.py": SAVES_WHEN_ASKED})
    job_id = shed.submit("--stop-grace=1m", "--", "bash", "-c", line, "bash", sys.executable)
    shed.wait_for_output(job_id, "ready")
    shed.cli("cancel", job_id)
    shed.wait(job_id, timeout=30)
    assert output(shed, job_id) == "ready\nsaved\n"


@pytest.mark.parametrize(
    ("script", "words"),
    [("$1 -c '1 / 0' | cat", b"ZeroDivisionError"), ("echo loss: 0.5; echo loss: nan", b"NaN")],
)
def test_a_doubtful_success_is_pointed_out_everywhere(shed, script, words):
    said = shed.cli("run", *shell(script, sys.executable)).stderr
    assert any(line.startswith(b"trainshed: ") and words in line for line in said.splitlines())
    assert words in shed.cli("status", "1").stdout
    assert words in shed.cli("list").stdout
    assert words in shed.cli("wait", "1").stderr


def test_a_nan_loss_shows_while_the_job_runs(shed, gate):
    script = (
        'for step in 1 2 3; do echo "{\\"loss\\": NaN}" >> "$TRAINSHED_METRICS"; done; cat "$1"'
    )
    shed.wait_for(
        shed.submit(*shell(script, gate)),
        lambda job: job["attempts"] and job["attempts"][0]["warnings"],
    )


def test_a_traceback_that_the_job_outlived_is_no_warning(shed):
    job = run(
        shed, *shell("$1 -c '1 / 0' 2>&1; for n in 1 2 3 4; do echo going on; done", sys.executable)
    )
    assert job["attempts"][0]["warnings"] == []


def test_a_killed_job_leaves_nothing_in_dev_shm_but_checkpoints_and_what_others_use(shed, gate):
    name = f"test-{secrets.token_hex(8)}"
    script = """
        import _multiprocessing, _posixshmem, os, sys
        name = sys.argv[1]
        os.close(_posixshmem.shm_open(f"/{name}-segment", os.O_CREAT | os.O_RDWR))
        lock = _multiprocessing.SemLock(1, 1, 1, f"/{name}-lock", False)
        os.mkdir(f"/dev/shm/{name}-folder")
        for file in ("folder/array", "older", "shared", "model.pt"):
            open(f"/dev/shm/{name}-{file}", "a").close()
        open(sys.argv[2]).read()
    """
    shm, spared = Path("/dev/shm"), ("older", "shared", "model.pt")
    (shm / f"{name}-older").touch()
    try:
        job_id = shed.submit(*python(script, name, gate))
        gate.wait_for_job()
        with (shm / f"{name}-shared").open():
            shed.cli("cancel", "--force", job_id)
            shed.wait(job_id)
        assert {path.name for path in shm.glob(f"*{name}*")} == {f"{name}-{one}" for one in spared}
    finally:
        for left in spared:
            (shm / f"{name}-{left}").unlink(missing_ok=True)


@pytest.mark.parametrize("command", [["./train.sh"], ["bash", "train.sh"]])
def test_a_script_with_windows_line_ends_is_named_as_such(shed, command):
    script = shed.workdir / "train.sh"
    script.write_bytes(b"#!/bin/bash\r\n\r\nls missing\r\n")
    script.chmod(0o755)
    job = run(shed, "--", *command)
    assert "CRLF" in job["summary"]
    assert "dos2unix" in job["attempts"][0]["advice"]
