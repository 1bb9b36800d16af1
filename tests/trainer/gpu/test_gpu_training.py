"""The trainer's program on the host build of its plug-ins, and on the real ones without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.models import WORKLOADS
from harness import BIN, ROOT, TIMEOUT, dev
from host_build import CONFIGS, assert_same_training, history, prepare, train, weights

REAL_PLUGINS = ROOT / "build/release/lib/trainshed"


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_founding_model_trains_as_on_the_cpu(tmp_path, name):
    prepare(tmp_path, name, 3)
    for device in ("cpu", "cuda"):
        train(tmp_path, device, "--batch-size=2", "--epochs=2")
    assert_same_training(tmp_path, "cuda", "cpu")


def test_a_gpu_without_bfloat16_trains_in_float32_and_says_so(tmp_path):
    flags = ("--batch-size=2", "--epochs=2")
    prepare(tmp_path, "augmented_cnn", 4)
    train(tmp_path, "hip", *flags)
    prepare(tmp_path, "augmented_cnn", 4, policy="mixed_bfloat16")
    assert "float32" in train(tmp_path, "cuda", *flags, HOST_GPU_FAIL="Generation:7")
    # Not to the bit: as in Keras, the policy takes the loss from probabilities and not logits.
    in_float32 = weights(tmp_path / "hip.keras")
    assert abs(weights(tmp_path / "cuda.keras") - in_float32).max() < 1e-6

    # The stand-in now has another generation under the same name, so it needs another check.
    assert "float32" not in train(tmp_path, "cuda", *flags, XDG_CACHE_HOME=str(tmp_path / "newer"))
    assert abs(weights(tmp_path / "cuda.keras") - in_float32).max() > 1e-5


def test_a_small_gpu_budget_splits_the_batch_and_changes_nothing(tmp_path):
    prepare(tmp_path, "augmented_cnn", 24)
    flags = ("--batch-size=24", "--epochs=2")
    train(tmp_path, "cpu", *flags)
    said = train(tmp_path, "hip", *flags, succeeds=False, TRAINSHED_DEVICE_BUDGET_BYTES="1000")
    least = float(re.search(r"device_oom: .* needs ([\d.]+) GiB of GPU memory", said)[1])
    budget = round((least + 0.005) * 2**30)
    train(tmp_path, "hip", *flags, TRAINSHED_DEVICE_BUDGET_BYTES=str(budget))
    assert history(tmp_path / "hip.json")["micro_batch"] < 24
    assert_same_training(tmp_path, "hip", "cpu")


@pytest.mark.parametrize("resumed_on", ["cpu", "hip"])
def test_a_checkpoint_from_a_gpu_that_faulted_resumes_on_another_backend(tmp_path, resumed_on):
    prepare(tmp_path, "augmented_cnn", 8)
    flags = ("--batch-size=2", "--epochs=2", "--checkpoint-steps=1")
    # This also takes the self-check out of the count of kernels.
    train(tmp_path, "cuda", *flags)
    keep = {"TRAINSHED_CHECKPOINT_DIR": str(tmp_path / "checkpoints")}
    said = train(tmp_path, "cuda", *flags, succeeds=False, HOST_GPU_FAIL="Kernel:700:150", **keep)
    assert "device_fault: " in said
    assert "an illegal memory access" in said
    assert "resuming after" in train(tmp_path, resumed_on, *flags, **keep)
    assert_same_training(tmp_path, resumed_on, "cuda")


def test_a_checkpoint_from_the_cpu_resumes_on_a_gpu(tmp_path):
    prepare(tmp_path, "augmented_cnn", 8)
    flags = ("--batch-size=2", "--epochs=2", "--checkpoint-steps=1")
    keep = {"TRAINSHED_CHECKPOINT_DIR": str(tmp_path / "checkpoints")}
    train(tmp_path, "cpu", *flags, "--epochs=1", **keep)
    assert "resuming after epoch 1" in train(tmp_path, "cuda", *flags, **keep)
    train(tmp_path, "cpu", *flags)
    assert_same_training(tmp_path, "cuda", "cpu")


def real_plugin(vendor):
    plugin = REAL_PLUGINS / f"libtrainshed-{vendor}.so"
    if not plugin.exists():
        pytest.skip(f"this host has no {vendor} toolkit; `./dev plugins` installs one")
    return plugin


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("vendor", "words"),
    [
        ("cuda", "cudaGetDeviceCount gave cudaError(InsufficientDriver|NoDevice|StubLibrary)"),
        ("hip", "hipGetDeviceCount gave hipError(NoDevice|InvalidDevice)"),
    ],
)
def test_a_real_plugin_says_that_there_is_no_gpu(tmp_path, vendor, words):
    prepare(tmp_path, "tiny_mlp", 2)
    toolchain = Path(dev("exec", "build", "sh", "-c", "command -v cmake")).parents[1]
    said = train(
        tmp_path,
        vendor,
        succeeds=False,
        TRAINSHED_PLUGINS=str(real_plugin(vendor).parent),
        # It has a real HIP runtime.
        LD_LIBRARY_PATH=str(toolchain / "lib"),
        CUDA_VISIBLE_DEVICES="-1",
        HIP_VISIBLE_DEVICES="-1",
    )
    assert re.search(f"^trainshed-trainer: driver_mismatch: {words}", said, re.MULTILINE)


@pytest.mark.release_only
@pytest.mark.parametrize(("vendor", "allowed"), [("cuda", []), ("hip", ["libamdhip64"])])
def test_a_real_plugin_needs_no_library_of_its_toolkit_and_no_path_of_ours(vendor, allowed):
    dynamic = dev("exec", "build", "x86_64-conda-linux-gnu-readelf", "-d", real_plugin(vendor))
    assert re.findall(r"library: \[(lib(?:cu|nv|amd|hip|hsa|roc)\w*)", dynamic) == allowed
    assert "/environments/" not in dynamic


@pytest.mark.full
@pytest.mark.release_only
def test_an_installed_tree_has_its_plugin_and_the_gpu_checks_models(tmp_path):
    real_plugin("cuda")
    tree = tmp_path / "tree"
    dev("install", tree)
    check = tree / "share/trainshed/gpu_check"
    assert sorted(os.listdir(check / "models")) == sorted(os.listdir(CONFIGS))
    job = [sys.executable, "-I", check / "jobs/trainer_job.py"]
    for words in (["data", "tiny_mlp", "2"], ["time", "cpu", "tiny_mlp=1"]):
        subprocess.run([*job, *words], cwd=tmp_path, check=True)
    parity = [tree / "bin/trainshed-trainer-check", "parity", "cuda", "1"]
    env = {"CUDA_VISIBLE_DEVICES": "-1"}
    result = subprocess.run(parity, env=env, capture_output=True, text=True, check=False)
    assert result.stderr.startswith("cudaGetDeviceCount gave")
    assert not list(tree.rglob("*host_gpu*"))


@pytest.mark.parametrize("words", ["", "parity cuda", "parity tpu 1", "parity cuda 0", "x y z"])
def test_the_checker_refuses_other_words(words):
    command = [BIN / "trainshed-trainer-check", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (result.returncode, result.stderr[:6]) == (1, "usage:")


@pytest.mark.full
@pytest.mark.release_only
def test_the_gpu_checks_models_are_those_of_the_benchmarks(tmp_path):
    subprocess.run([sys.executable, "-m", "tools.gpu_check_models", tmp_path], cwd=ROOT, check=True)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(CONFIGS))
    for fresh in tmp_path.iterdir():
        assert fresh.read_text() == (CONFIGS / fresh.name).read_text()
