"""Input that is piped to `run`."""

import hashlib
import random
import shlex
import subprocess

import pytest

from harness import MIB, TIMEOUT, causes, python
from work_jobs import CRASH, FIRST, shell


def in_bash(user, script):
    """There `shed` is the user's client."""
    define = f'shed() {{ {shlex.join(user._command(()))} "$@"; }}\n'
    options = {"cwd": user.workdir, "env": user.env, "timeout": TIMEOUT, "text": True}
    return subprocess.check_output(["bash", "-ec", define + script], **options)


def test_it_arrives_whole_and_ends(me):
    data = random.Random(0).randbytes(5 * MIB + 1)
    assert me.cli("run", "sha256sum", input=data).stdout[:64].decode() == (
        hashlib.sha256(data).hexdigest()
    )
    assert me.cli("run", "cat", input=b"").stdout == b""
    assert me.cli("run", "python", "-", input=b"exit(3)", check=False).returncode == 3


@pytest.mark.parametrize("source", ["printf 'a\\nb\\nc\\n' | %s", "%s < lines"])
def test_what_the_job_does_not_read_is_left_for_the_next_command(me, source):
    (me.workdir / "lines").write_text("a\nb\nc\n")
    loop = source.replace("%s", 'while read -r line; do shed run echo "job $line"; done')
    assert in_bash(me, loop) == "job a\njob b\njob c\n"
    reader = source.replace("%s", """{ shed run sh -c 'read -r line; echo "job $line"'; cat; }""")
    assert in_bash(me, reader) == "job a\nb\nc\n"


def test_submit_reads_none(shed, me):
    assert in_bash(me, "echo line | { shed submit cat; cat; }") == "1\nline\n"
    assert causes(shed.wait("1")) == ["none"]
    assert shed.logs("1").stdout == b""


def test_a_job_answers_each_line_before_the_next_is_written(me):
    client = me.spawn("run", *python("for line in open(0): print(int(line) * 2)"), stdin=-1)
    for number in (1, 2, 3):
        client.stdin.write(b"%d\n" % number)
        client.stdin.flush()
        assert int(client.stdout.readline()) == number * 2
    client.stdin.close()
    assert client.wait(TIMEOUT) == 0


def test_a_pipe_that_stays_open_holds_up_no_job(me):
    assert me.spawn("run", "true", stdin=-1).wait(TIMEOUT) == 0


def test_a_retry_gets_it_again_from_the_start(me):
    data = random.Random(1).randbytes(3 * MIB)
    script = f"if {FIRST}; then head -c 2000000 >/dev/null; {CRASH}; fi; cat"
    assert me.cli("run", *shell(script), input=data).stdout == data


def test_input_too_large_to_keep_arrives_but_allows_no_retry(shed):
    result = shed.cli("run", *shell(f"wc -c; {CRASH}"), input=bytes(65 * MIB), check=False)
    assert int(result.stdout) == 65 * MIB
    assert b"piped input could not be kept" in result.stderr
    assert causes(shed.status("1")) == ["native_crash"]


def test_it_outlasts_a_lost_server(shed):
    client = shed.spawn("run", "cat", stdin=-1)
    client.stdin.write(b"before\n")
    client.stdin.flush()
    assert client.stdout.readline() == b"before\n"
    shed.kill_server()
    assert client.communicate(b"after\n", TIMEOUT)[0] == b"after\n"


def test_a_job_that_read_some_is_not_run_again_without_it(shed):
    shed.cli("run", "cat", input=b"the work")
    shed.cli("run", "true", input=b"never read")
    for command in ("rerun", "resume"):
        assert b"pipe it to a new run" in shed.cli(command, "1", check=False).stderr
        assert causes(shed.wait(shed.cli(command, "2").stdout.decode().strip())) == ["none"]
