"""One table of command lines, which the `trainshed` program and this package must read alike."""

import re
import shlex
import subprocess
import sys

import pytest

from harness import TIMEOUT
from trainshed.options import describe_flags
from webhook import Hook

ACCEPTED = [
    "",
    "--name 'a run' --priority -2 --cpus 1 --preemptible",
    "--name=caf\u00e9 --priority=+3",
    "--memory 1.5gb --microbatch 8",
    "--memory '64 MiB' --memory 32m",
    "--device CPU",
    "--device auto --nodes 1",
    "--gpus 0",
    "--device rocm --gpus 2 --gpu-memory 2G --exclusive --fallback-cpu",
    "--gpu-memory 1G --fallback-cpu",
    "--retries 0 --timeout 1h30m --stop-grace 0.5s",
    "--hang-timeout 0 --settle-time '2 min'",
    "--checkpoint-dir saves/run",
    "--env A=1 --env B= --env HOME",
    "--env B=2 --env A=1 --env B=3",
    "--after 1",
    "--python python3",
    "--python /usr/bin/../bin/",
    "--python ./data/",
    "--in-place --live-code",
    "--workdir data",
    "--workdir ./data/../data/",
    "--workdir=~/",
    "--upload",
    "--mount ./data:./inputs/",
    "--mount /usr:a --mount /usr/bin:b/c",
    "--input 1:./earlier/ --mount /usr:a --input 1:b/c",
    "--pip 'absent>=1' --pip=other --env UV_OFFLINE=1",
    "--requirements ./data/../train.py --env UV_OFFLINE=1",
    "--notify HOOK/path",
]
REFUSED = [
    "--memory 0",
    "--memory 4X",
    "--nodes 0",
    "--nodes 2",
    "--memory -1G",
    "--memory 1,5G",
    "--gpu-memory lots",
    "--device cuda:0",
    "--device gpu",
    "--gpus 0,1",
    "--gpus 0 --exclusive",
    "--device cpu --gpu-memory 1G",
    "--cpus 1.5",
    "--cpus 1_0",
    "--cpus -1",
    "--retries 99999999999",
    "--microbatch 0",
    "--timeout soon",
    "--stop-grace 0.5",
    "--timeout -5s",
    "--env =1",
    "--env NOT_SET_ANYWHERE",
    "--after 99",
    "--image python:3",
    "--upload --in-place",
    "--mount data",
    "--mount ./data:../up",
    "--mount ./data:d --workdir data",
    "--workdir nowhere",
    "--memroy 1G",
    "--name --upload",
    "--input 1",
    "--input 99:data",
    "--pip ''",
    "--requirements nowhere.txt",
    "--notify localhost/hook",
]


@pytest.fixture
def submit_with_both(user):
    """Gives the same words to each, and returns how the two ended."""
    (user.workdir / "data").mkdir()
    (user.workdir / "train.py").write_text("print(1)")
    user.cli("run", "--", "true")

    def submit(flags):
        flags = flags.replace("HOOK", hook.url)
        words = ["submit", f"--idempotency-key=for {flags}", *shlex.split(flags), "--", "true"]
        options = {"cwd": user.workdir, "env": user.env, "capture_output": True, "timeout": TIMEOUT}
        ours = subprocess.run([sys.executable, "-m", "trainshed", *words], check=False, **options)
        return user.cli(*words, check=False), ours

    with Hook() as hook:
        yield submit


def test_the_table_has_every_flag():
    tried = set(re.findall(r"--[a-z-]+", " ".join(ACCEPTED + REFUSED))) | {"--idempotency-key"}
    assert set(re.findall(r"^ +(--[a-z-]+)", describe_flags(), re.MULTILINE)) <= tried


def test_the_same_words_make_the_same_job(submit_with_both):
    # The server gives a key's job again only for the very same request.
    seen = {flags: submit_with_both(flags) for flags in ACCEPTED}
    differing = {
        flags: (theirs.stderr, ours.stderr)
        for flags, (theirs, ours) in seen.items()
        if theirs.returncode or ours.returncode or theirs.stdout != ours.stdout
    }
    assert not differing


def test_the_same_words_are_refused_and_make_no_job(submit_with_both, user):
    seen = {flags: submit_with_both(flags) for flags in REFUSED}
    statuses = {flags: [ended.returncode for ended in both] for flags, both in seen.items()}
    assert statuses == {flags: [125, 125] for flags in REFUSED}
    assert len(user.json("list")) == 1
