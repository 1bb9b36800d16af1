"""Lightning and Hugging Face scripts are killed at random moments, on a server across a network."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import TIMEOUT, causes
from work_jobs import output

pytestmark = [pytest.mark.full, pytest.mark.release_only]
SCRIPTS = Path(__file__).with_name("scripts")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
SEED = int(os.environ.get("KILL_SEED", "1"))


@pytest.fixture(scope="module", params=["lightning_train.py", "transformers_train.py"])
def undisturbed(request, tmp_path_factory):
    """The folder of a run without Trainshed."""
    folder = tmp_path_factory.mktemp("undisturbed")
    shutil.copy(SCRIPTS / request.param, folder / "train.py")
    subprocess.run(
        [sys.executable, "train.py"],
        cwd=folder,
        env=os.environ | ONE_THREAD,
        check=True,
        capture_output=True,
    )
    return folder


@pytest.fixture
def ann(team, undisturbed):
    team.listen()
    user = team.user("ann")
    shutil.copy(undisturbed / "train.py", user.workdir)
    return user


def submit(user, *flags, arguments=()):
    variables = [f"--env={name}={value}" for name, value in ONE_THREAD.items()]
    return user.submit(*variables, *flags, "--", sys.executable, "train.py", *arguments)


def assert_same_weights(user, job_id, undisturbed):
    import torch

    user.cli("fetch", job_id, "../got")
    got, wanted = (
        torch.load(folder / "model.pt") for folder in (user.workdir / "../got", undisturbed)
    )
    assert got.keys() == wanted.keys()
    assert all(torch.equal(got[name], wanted[name]) for name in wanted)


def kill_after_saves(descendants, folder, saves, delay):
    """Kills the trainer `delay` after it has begun that many more saves, and waits for its end."""

    def entries():
        return set(os.listdir(folder)) if folder.exists() else set()

    seen, deadline = entries(), time.monotonic() + TIMEOUT
    wanted = len(seen) + saves
    while len(seen) < wanted:
        assert time.monotonic() < deadline
        seen |= entries()
        time.sleep(0.001)  # A save takes a few milliseconds.
    time.sleep(delay)
    for pid, command in descendants.alive().items():
        if command.startswith(f"{sys.executable} train.py"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


# With the second, the first kill comes as the first save begins.
@pytest.mark.parametrize(
    ("flags", "seed"), [([], SEED), (["--checkpoint-dir=checkpoints"], SEED + 2)]
)
def test_a_script_that_resumes_ends_with_the_same_weights(
    team, ann, descendants, undisturbed, flags, seed
):
    dice = random.Random(seed)
    job_id = submit(ann, *flags, arguments=["--resume"])
    for delay in dice.sample([0, dice.uniform(0, 0.01), dice.uniform(0, 0.15)], 3):
        kill_after_saves(
            descendants, team.home / "jobs" / job_id / "work/checkpoints", dice.randint(1, 2), delay
        )
    job = ann.wait(job_id, timeout=400)
    print(causes(job), [attempt["recovery"] for attempt in job["attempts"]])
    assert (job["state"], causes(job).count("killed")) == ("succeeded", 3), job
    assert job["attempts"][-1]["resumed"]
    assert_same_weights(ann, job_id, undisturbed)


def test_a_script_that_starts_over_loses_no_file(team, ann, descendants):
    job_id = submit(ann)
    folder = team.home / "jobs" / job_id / "work/checkpoints"
    kill_after_saves(descendants, folder, 5, random.Random(SEED).uniform(0, 0.1))
    ann.wait_for(job_id, lambda job: len(job["attempts"]) == 2)
    # The retry is still importing its framework.
    left = {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
    job = ann.wait(job_id)
    assert causes(job) == ["killed", "none"]
    assert not job["attempts"][1]["resumed"]
    ann.cli("fetch", "--attempt=1", job_id, "first")
    assert len(left) >= 4
    assert {name: (ann.workdir / "first/checkpoints" / name).read_bytes() for name in left} == left


def test_a_job_is_timed_out_mended_and_resumed(ann, undisturbed):
    script = ann.workdir / "train.py"
    mended = script.read_text()
    stall = """
import torch
step, steps = torch.optim.Adam.step, iter(range(10**9))
def stalling(self, *args, **keywords):
    if next(steps) == 40:
        print("stalled")
        __import__("signal").pause()
    return step(self, *args, **keywords)
torch.optim.Adam.step = torch.optim.AdamW.step = stalling
"""
    script.write_text(stall + mended)
    first = submit(ann, "--timeout=45s", "--stop-grace=1s", arguments=["--resume"])
    assert causes(ann.wait(first)) == ["timeout"]
    assert "stalled" in output(ann, first)
    script.write_text(mended)
    second = ann.cli("resume", first, "--timeout=10m").stdout.decode().strip()
    job = ann.wait(second)
    assert (causes(job), job["attempts"][0]["resumed"]) == (["none"], True)
    assert_same_weights(ann, second, undisturbed)
