"""An upgrade from the release, with its own programs, while its jobs run."""

import subprocess
import sys

import pytest

from harness import BIN, ROOT, Gate, causes, python
from tests.python.state import fresh_python

RELEASE = "0f62645"
GROWS_LATER = """
import os, sys
print("before", os.environ["KEY"], flush=True)
open(sys.argv[1]).read()
held = b"x" * (700 << 20)
print("after")
"""


@pytest.fixture(scope="module")
def released():
    """The folder of the release's programs."""
    tree = ROOT / "build" / RELEASE
    if not (tree / "dev").exists():
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=False
        )
        if archive.returncode != 0:
            pytest.skip(f"this checkout's history does not reach commit {RELEASE}")
        tree.mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    subprocess.run(
        [tree / "dev", "build", "trainshed", "trainshed-server", "trainshed-worker"], check=True
    )
    return tree / "build/release/bin"


@pytest.mark.full
@pytest.mark.release_only
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("crash", [False, True])
def test_the_releases_running_jobs_are_adopted(shed, released, gate, tmp_path, crash):
    shed.program = released / "trainshed"
    shed.start("--host-memory=2G")
    learned = ["--", "sh", "-c", "echo $KEY"]
    shed.cli("run", "--env=KEY=first-secret", *learned)
    grows = shed.submit("--env=KEY=second-secret", *python(GROWS_LATER, gate))
    follows = shed.submit("--after", grows, "--env=KEY=third-secret", *learned)
    away = Gate(tmp_path / "away")
    ends_meanwhile = shed.submit("--memory=64M", *away.command)
    deaf = "trap '' TERM; echo deaf; sleep 1000"
    stopping = shed.submit("--memory=64M", "--stop-grace=1h", "--", "sh", "-c", deaf)
    shed.wait_for_output(stopping, "deaf")
    shed.cli("cancel", stopping)
    gate.wait_for_job()
    away.wait_for_job()
    shed.kill_server() if crash else shed.cli("server", "stop")
    away.open()

    shed.program = BIN / "trainshed"
    shed.start("--host-memory=1G")
    assert causes(shed.wait(ends_meanwhile)) == ["none"]
    assert shed.status(stopping)["wait_reason"] == "stopping: it was cancelled"
    shed.cli("cancel", "--force", stopping)
    assert causes(shed.wait(stopping)) == ["cancelled"]
    assert shed.status(grows)["attempts"][0]["phase"] == "running"
    gate.open()
    assert causes(shed.wait(grows)) == ["none"]
    assert shed.logs(grows).stdout == b"before second-secret\nafter\n"
    assert shed.wait(follows)["attempts"][0]["host_budget_source"] == "learned"
    assert shed.logs(follows).stdout == b"third-secret\n"
    assert len(shed.json("list")) == 5

    shed.cli("remove", "1")
    files = [path for path in shed.home.rglob("*") if path.is_file()]
    assert not [path for path in files if b"first-secret" in path.read_bytes()]
    shed.cli("server", "stop")
    refusal = subprocess.run(
        [released / "trainshed-server"], env=shed.env, capture_output=True, check=False
    )
    assert b"has format 2" in refusal.stderr


@pytest.mark.full
@pytest.mark.release_only
@pytest.mark.timeout(3600)
def test_the_releases_snapshot_of_a_notebook_opens_whole(released, tmp_path):
    saving = """
import random, sys, keras, torch
from trainshed import state
random.seed(1); torch.manual_seed(1)
net = torch.nn.Linear(200, 200); adam = torch.optim.Adam(net.parameters())
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
def sums(): return net.weight.sum().item(), float(model.get_weights()[0].sum())
saved = sums(); torch.manual_seed(2)
snapshots = state.Snapshots(sys.argv[1]); snapshots.save(globals(), 1); snapshots.wait()
"""
    old_client = released.parents[2] / "client/python"
    subprocess.run([sys.executable, "-c", saving, tmp_path], cwd=old_client, check=True)
    check = "assert sums() == saved and adam.param_groups[0]['params'][0] is net.weight"
    check += " and torch.initial_seed() == 2"
    fresh_python.run(
        tmp_path, f"assert set(snapshots.restore().lost) <= {{'snapshots'}}; cell({check!r})"
    )
