"""python -m trainshed"""

import re
import signal
import subprocess
import sys

import pytest

from harness import TIMEOUT


@pytest.fixture
def start(user):
    started = []

    def spawn(*words):
        process = subprocess.Popen(
            [sys.executable, "-m", "trainshed", *words],
            env=user.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        started.append(process)
        return process

    # The tests may have been started with it ignored, which a child would inherit.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield spawn
    signal.signal(signal.SIGINT, before)
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run(start):
    def run_to_end(*words):
        process = start(*words)
        stdout, stderr = process.communicate(timeout=TIMEOUT)
        return process.returncode, stdout, stderr

    return run_to_end


def test_output_passes_byte_for_byte(run):
    script = r"printf 'a\377\r\0'; printf '%s' $1 >&2"
    assert run("run", "--cpus", "1", "sh", "-c", script, "sh", "--help") == (
        0,
        b"a\xff\r\0",
        b"--help",
    )


@pytest.mark.parametrize(
    "words",
    [
        ["--", "sh", "-c", "printf half >&2; exit 3"],
        ["--", "sh", "-c", "kill -SEGV $$"],
        ["--", "no-such-program"],
    ],
)
def test_a_failure_is_told_as_the_cli_tells_it(run, user, words):
    status, _, said = run("run", *words)
    theirs = user.cli("run", *words, check=False)
    assert status == theirs.returncode != 0
    numbers = re.compile(rb"[0-9.]+( [KMG]?i?B)?")
    assert numbers.sub(b"N", said) == numbers.sub(b"N", theirs.stderr)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run --memory 4 -- true", b"--memory: '4' has no unit"),
        ("run --name x", b"the command is missing"),
        ("run --server nowhere true", b"not a server's address"),
        ("walk", b"'walk' is not a command"),
        ("logs", b"logs [-f] [--tail N] [--rank R] ID"),
    ],
)
def test_our_own_failure_is_125(run, user, words, complaint):
    status, stdout, stderr = run(*words.split())
    assert (status, stdout) == (125, b"")
    assert stderr.startswith(b"trainshed: ")
    assert complaint in stderr
    assert not user.home.exists()


def test_ctrl_c_cancels_and_a_second_one_kills(start, user):
    script = "trap 'echo saving' TERM; echo ready; while :; do sleep 0.05; done"
    process = start("run", "--stop-grace", "1h", "--", "sh", "-c", script)
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == b"saving\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(TIMEOUT) == 130
    assert user.status("1")["state"] == "cancelled"


def test_a_closed_pipe_leaves_the_job_to_the_other_commands(start, run, user, gate):
    script = f'echo 1; cat {gate}; echo 2 | tee "$TRAINSHED_OUTPUT_DIR/r"; sleep 1000'
    process = start("run", "--", "sh", "-c", script)
    assert process.stdout.readline() == b"1\n"
    process.stdout.close()
    gate.open()
    assert process.wait(TIMEOUT) == 141
    assert b"job 1 goes on" in process.stderr.read()

    assert run("logs", "1")[:2] == (0, b"1\n2\n")
    assert run("submit", "--after", "1", "true")[:2] == (0, b"2\n")
    assert run("cancel", "--force", "1")[0] == 0
    assert run("--server", user.home / "server.sock", "wait", "1")[0] == 137
    assert run("fetch", "1", "here")[0] == 0
    assert (user.workdir / "here/r").read_text() == "2\n"
