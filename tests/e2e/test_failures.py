"""Real failures of real programs: the cause that is named, and what happens next."""

import shutil
import sys

import pytest

from harness import causes, python


def run_script(shed, source, *flags):
    (shed.workdir / "train.py").write_text(source)
    return shed.wait(shed.submit(*flags, "--", sys.executable, "train.py"))


def test_a_fatal_check_is_named_with_its_line_and_not_blamed_on_memory(shed):
    # It prints and aborts as a failed CHECK in a framework's plug-in does.
    source = """\
import ctypes, os
def augment():
    os.write(2, b"F0000 00:00:1.0 %d op.cc:88] Check failed: rank == 4 (3 vs. 4)\\n" % os.getpid())
    ctypes.CDLL(None).abort()
augment()
"""
    job = run_script(shed, source)
    assert (job["state"], causes(job)) == ("failed", ["native_crash", "native_crash"])
    attempt = job["attempts"][1]
    assert "rank == 4" in attempt["summary"]
    assert "train.py:4" in attempt["summary"]
    assert "memory is not the reason" in attempt["recovery"]
    assert b"may be starting over" in shed.logs(job["id"], "--attempt", 2).stderr


def test_progress_restores_the_retries(shed):
    source = """\
import ctypes, os
step = max((int(open(save).read()) for save in os.scandir("saves")), default=0)
if step < 6:
    with open(f"saves/{step}", "w") as save:
        print(step + 1, file=save)
    ctypes.string_at(0)
"""
    job = run_script(shed, source, "--retries", 1, "--checkpoint-dir", "saves")
    assert causes(job) == ["native_crash"] * 6 + ["none"]
    assert b"starting over" not in shed.logs(job["id"]).stderr


def test_a_half_written_checkpoint_is_no_progress(shed):
    source = "import ctypes\nopen('saves/model.tmp', 'w').close()\nctypes.string_at(0)\n"
    assert causes(run_script(shed, source, "--checkpoint-dir", "saves")) == ["native_crash"] * 2


@pytest.mark.parametrize(
    ("source", "cause", "words"),
    [
        ("import torch\ntorch.ones(2, 3) @ torch.ones(2, 3)", "user_error", ["2x3", "train.py:2"]),
        ("\nimport no_such_module", "missing_dependency", ["no_such_module", "train.py:2"]),
        ("import numpy\nnumpy.ones(1 << 47, 'u1')", "host_oom", ["128 TiB", "train.py:2"]),
        ("import os\nos.write(os.open('/dev/full', 1), b'x')", "disk_full", ["train.py:2"]),
    ],
)
def test_what_a_retry_cannot_help_fails_at_once(shed, source, cause, words):
    job = run_script(shed, source)
    assert (job["state"], causes(job)) == ("failed", [cause])
    assert all(word in job["summary"] for word in words), job["summary"]
    assert job["attempts"][0]["advice"]


def test_a_data_loader_that_fills_shared_memory(mounted_shed):
    shed = mounted_shed("mount -t tmpfs -o size=8m tmpfs /dev/shm")
    source = """
import torch
data = torch.utils.data.TensorDataset(torch.ones(16, 1 << 20))
list(torch.utils.data.DataLoader(data, batch_size=8, num_workers=1))
"""
    assert causes(run_script(shed, source)) == ["shm_exhausted"]


def test_exit_zero_is_success_whatever_the_log_says(shed):
    job = run_script(shed, "print('RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB')")
    assert (job["state"], causes(job)) == ("succeeded", ["none"])


def test_a_cause_buried_in_a_long_log_is_found(shed):
    source = """\
import sys
print("InvalidArgumentError: Cannot assign a device for operation update/SparseApply: Could not "
      "satisfy explicit device specification '/device:GPU:0' because no supported kernel for GPU "
      "devices is available.", file=sys.stderr)
for line in range(300_000):
    print("  node", line, "on /job:localhost/replica:0/task:0", file=sys.stderr)
sys.exit(1)
"""
    job = run_script(shed, source)
    assert causes(job) == ["device_placement"]
    assert shed.logs(job["id"]).stderr.count(b"  node ") == 300_000


def test_an_attempt_says_when_its_code_has_changed(shed, gate):
    first = shed.submit(*gate.command)
    (shed.workdir / "train.py").write_text("print('old')")
    job = shed.submit("--after", first, "--", sys.executable, "train.py")
    (shed.workdir / "train.py").write_text("print('new')")
    gate.open()
    shed.wait(job)
    log = shed.logs(job)
    assert log.stdout == b"old\n"
    assert b"has changed since the submit" in log.stderr


def test_a_folder_that_has_gone_since_the_submit_is_named(shed, gate, tmp_path):
    folder = tmp_path / "brief"
    folder.mkdir()
    first = shed.submit(*gate.command)
    job = shed.submit(
        "--after", first, "--workdir", folder, "--checkpoint-dir", folder / "c", "true"
    )
    shutil.rmtree(folder)
    gate.open()
    ended = shed.wait(job)
    assert causes(ended) == ["missing_dependency"]
    assert str(folder) in ended["summary"]
    assert not folder.exists()


def test_a_secret_is_not_quoted_back(shed):
    source = "import os; raise ValueError('bad key ' + os.environ['API_KEY'])"
    job = shed.wait(shed.submit("--env", "API_KEY=hunter2-hunter2", *python(source)))
    assert "bad key $API_KEY" in job["summary"]
    assert "hunter2" not in str(job) + shed.server_log()
