"""With BatchNormalization, the result depends neither on memory nor on what else is running."""

import json
import os
import re
import subprocess

import pytest

import normalized_models
from harness import BIN, GIB, MIB, TIMEOUT
from keras_side import FIT

pytestmark = pytest.mark.release_only

# A full batch, a short one, and one for validation.
EXAMPLES = 120
FLAGS = ("--batch-size=64", "--validation-split=0.2", "--seed=1", "--no-bar")
RECOMPUTES = r"(\d+)% of the forward pass is computed again"


def run_trainer(folder, *flags, **variables):
    """Without a server, and with the host build of the GPU plug-ins."""
    plugins = BIN.parent / "tests/host-gpu"
    variables |= {
        "TRAINSHED_PLUGINS": plugins,
        "TRAINSHED_BLAS_LIBRARY": plugins / "libhost_gpu.so",
        # The self-check of a GPU is made once for all tests.
        "XDG_CACHE_HOME": folder.parent / "cache",
        "OMP_NUM_THREADS": 1,
    }
    return subprocess.run(
        [BIN / "trainshed-trainer", *FIT[1:], *FLAGS, *flags],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=4 * TIMEOUT,
        check=False,
    )


def needs_of(folder, device="cpu"):
    return json.loads(run_trainer(folder, "--plan").stdout)[device]


def train(folder, *flags, **variables):
    """Returns the trained file with its history, and what the trainer said."""
    ran = run_trainer(folder, *flags, "--output=out.keras", "--history=out.json", **variables)
    assert ran.returncode == 0, ran.stderr
    history = json.loads((folder / "out.json").read_text())["history"]
    return ((folder / "out.keras").read_bytes(), history), ran.stderr


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", normalized_models.BODIES)
def test_every_budget_gives_the_same_bits(tmp_path, in_keras, name, device):
    in_keras(normalized_models.save, name, tmp_path, EXAMPLES)
    needs = needs_of(tmp_path, device)
    least, whole = needs["least"], needs["preferred"]
    variable = f"TRAINSHED_{'HOST' if device == 'cpu' else 'DEVICE'}_BUDGET_BYTES"

    def within(budget):
        return {"TRAINSHED_DEVICE": device, variable: budget}

    expected, said = train(tmp_path, **within(whole))
    assert not re.search(RECOMPUTES, said)
    shares = []
    for budget in (least, (least + whole) // 2, whole - 1):
        result, said = train(tmp_path, **within(budget))
        assert result == expected
        assert "micro-batch" not in said
        shares.append(int(re.search(RECOMPUTES, said)[1]))
    assert shares[0] >= shares[1] >= shares[2]
    assert shares[0] > shares[2]

    refused = run_trainer(tmp_path, **within(least - 8 * MIB))
    size, unit = re.search(
        r"_oom: even with recomputation.* needs (\S+) (.)iB", refused.stderr
    ).groups()
    assert least <= float(size) * {"M": MIB, "G": GIB}[unit] <= 1.02 * least


def test_only_the_user_splits_a_batch_and_is_told_what_that_changes(tmp_path, in_keras):
    in_keras(normalized_models.save, "residual", tmp_path, EXAMPLES)
    split = {"TRAINSHED_MICROBATCH": 32}
    expected, said = train(tmp_path, **split)
    assert re.search("BatchNormalization .* statistics from each micro-batch of 32", said)

    least = json.loads(run_trainer(tmp_path, "--plan", **split).stdout)["cpu"]["least"]
    result, said = train(tmp_path, **split, TRAINSHED_HOST_BUDGET_BYTES=least)
    assert re.search(RECOMPUTES, said)
    assert result == expected

    keep = {"TRAINSHED_CHECKPOINT_DIR": tmp_path / "saves"}
    train(tmp_path, **split, **keep)
    _, said = train(tmp_path, "--epochs=2", **keep)
    assert "resuming after epoch 1" in said
    assert "micro-batch" not in said


def test_a_loss_that_needs_whole_batches_keeps_them_and_says_so(tmp_path, in_keras):
    in_keras(normalized_models.save, "hinge", tmp_path, EXAMPLES)
    result, said = train(tmp_path, TRAINSHED_MICROBATCH=8)
    assert "--microbatch has no effect" in said
    assert result == train(tmp_path)[0]


def test_a_run_that_resumes_in_less_memory_ends_with_the_same_bits(tmp_path, in_keras):
    in_keras(normalized_models.save, "long_skips", tmp_path, EXAMPLES)
    expected, _ = train(tmp_path, "--epochs=2")
    keep = {"TRAINSHED_CHECKPOINT_DIR": tmp_path / "saves"}
    train(tmp_path, **keep)
    budget = needs_of(tmp_path)["least"] + MIB
    result, said = train(tmp_path, "--epochs=2", **keep, TRAINSHED_HOST_BUDGET_BYTES=budget)
    assert "resuming after epoch 1" in said
    assert re.search(RECOMPUTES, said)
    assert result == expected


def test_a_job_waits_for_its_whole_batch_unless_that_can_never_fit(shed, in_keras, gate):
    in_keras(normalized_models.save, "residual", shed.workdir, 512)
    flags = (*FIT, "--batch-size=512", "--seed=1", "--quiet")
    shed.start("--host-memory=1GiB")
    holder = shed.submit("--memory=850MiB", *gate.command)
    gate.wait_for_job()
    client = shed.spawn(*flags, "--output=beside.keras")
    assert b"job 2" in client.stderr.readline()
    waiting = shed.wait_for("2", lambda job: job["wait_reason"])
    [memory] = (request for request in waiting["spec"]["memory"] if request.get("cpu_only"))
    assert int(memory["minimum_bytes"]) < 170 * MIB < int(memory["preferred_bytes"])
    assert waiting["state"] == "queued"
    gate.open()
    assert not re.search(RECOMPUTES, client.communicate(timeout=TIMEOUT)[1].decode())
    assert client.returncode == 0
    shed.wait(holder)

    shed.cli("server", "stop")
    shed.start("--host-memory=170MiB")
    assert re.search(RECOMPUTES, shed.cli(*flags, "--output=small.keras").stderr.decode())
    beside, small = (shed.workdir / f"{name}.keras" for name in ("beside", "small"))
    assert beside.read_bytes() == small.read_bytes()

    refused = shed.cli(*flags, "--memory=32MiB", check=False).stderr.decode()
    assert re.search(r"needs [\d.]+ MiB .* recomputes activations, and --memory is 32 MiB", refused)


@pytest.mark.full
def test_resnet50_trains_at_batch_64_in_2_gib(shed, in_keras):
    in_keras(normalized_models.save, "ResNet50", shed.workdir, 128)

    def fit(cap):
        flags = ("--batch-size=64", "--seed=1", "--no-bar", f"--memory={cap}MiB")
        results = ("--output=out.keras", "--history=out.json")
        said = shed.cli(*FIT, *flags, *results, timeout=900).stderr.decode()
        [attempt] = max(shed.json("list"), key=lambda job: int(job["id"]))["attempts"]
        summary = json.loads((shed.workdir / "out.json").read_text())
        peak, plan = attempt["peak_host_bytes"], summary["planned_host_bytes"]
        print(f"{said}peak {peak / MIB:.0f} MiB, seconds {summary['epoch_seconds']}")
        assert 0.9 * plan <= peak <= plan <= cap * MIB
        assert summary["micro_batch"] == 64
        return (shed.workdir / "out.keras").read_bytes(), summary["history"]

    # Without recomputation it takes over 5 GiB, which a test must not. The smaller models above
    # are compared with that; here, two budgets drop different values and still agree.
    assert fit(2048) == fit(3072)
    for name in ("model.keras", "out.keras", "x.npy"):
        (shed.workdir / name).unlink()
