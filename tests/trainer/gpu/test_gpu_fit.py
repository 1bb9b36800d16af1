"""`trainshed fit` on the stand-in drivers, with the host build of the plug-ins."""

import re
import sys
import time
import venv

import pytest

import host_build
from gpu_check.machine import Torch
from gpu_check.outcome import BrokenError
from gpu_check.points import trainer
from gpu_check.rig import Rig
from gpu_check.server import Server
from harness import BIN, GIB, MIB, ROOT

pytestmark = pytest.mark.release_only


@pytest.fixture
def fit(shed, gpus):
    """Starts a server on the cards that have been added, and gives the job once it has ended."""
    shed.env |= host_build.variables(shed.workdir)
    host_build.prepare(shed.workdir, "tiny_mlp", 40)

    def run(*flags):
        if not shed.home.exists():
            gpus.serve(shed)
        shed.cli("fit", *host_build.FILES, "--batch-size=2", *flags, check=False)
        return shed.status(max((job["id"] for job in shed.json("list")), key=int))

    return run


def course(job):
    return [(attempt["cause"], len(attempt["devices"])) for attempt in job["attempts"]]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_it_takes_the_gpu_and_stays_within_its_plan(fit, gpus, vendor):
    card = gpus.add(vendor, context=600 * MIB)
    job = fit()
    assert course(job) == [("none", 1)]
    [use] = job["attempts"][0]["devices"]
    assert (600 + 32) * MIB < card.peak() <= use["budget_bytes"] < 1.1 * GIB


@pytest.mark.parametrize(
    ("setting", "cause", "words"),
    [
        ("HOST_GPU_FAIL=Arithmetic:1", "kernel_unavailable", "failed its self-check"),
        ("HOST_GPU_FAIL=Kernel:700", "kernel_unavailable", "an illegal memory access"),
        ("HOST_GPU_FAIL=LaunchKernel:209", "kernel_unavailable", "no kernel image"),
        ("HOST_GPU_FAIL=GetDeviceCount:35", "driver_mismatch", "version is insufficient"),
        ("TRAINSHED_BLAS_LIBRARY=/no/libcublas.so", "driver_mismatch", "cannot load cuBLAS"),
    ],
)
def test_a_gpu_that_cannot_be_used_sends_auto_to_the_cpu(fit, gpus, setting, cause, words):
    gpus.add()
    job = fit(f"--env={setting}")
    assert course(job) == [(cause, 1), ("none", 0)]
    assert words in job["attempts"][0]["summary"]
    assert course(fit(f"--env={setting}", "--device=cuda")) == [(cause, 1)]


@pytest.mark.parametrize("library", ["cu13/lib/libcublas.so.13", "cublas/lib/libcublas.so.12"])
def test_it_finds_cublas_where_pip_puts_it(fit, shed, gpus, tmp_path, library):
    gpus.add()
    venv.create(tmp_path / "venv")
    [packages] = tmp_path.glob("venv/lib/python*/site-packages")
    installed = packages / "nvidia" / library
    installed.parent.mkdir(parents=True)
    installed.symlink_to(shed.env.pop("TRAINSHED_BLAS_LIBRARY"))
    assert course(fit("--device=cuda")) != [("none", 1)]
    shed.env["PATH"] = f"{tmp_path}/venv/bin:{shed.env['PATH']}"
    assert course(fit()) == [("none", 1)]


def test_each_failure_in_training_has_its_cause(fit, gpus):
    gpus.add()
    # From here on there is no self-check to fail first.
    assert fit()["state"] == "succeeded"
    for failure, cause in {
        "Malloc:2": "device_oom",
        "BlasCreate:3": "device_oom",
        "HostAlloc:2": "host_oom",
        "BlasGemm:8": "kernel_unavailable",
        "Kernel:700:50": "device_fault",
    }.items():
        job = fit(f"--env=HOST_GPU_FAIL={failure}", "--device=cuda", "--retries=0")
        assert course(job) == [(cause, 1)], failure


def test_falling_back_to_the_cpu_loses_no_work(fit, shed, gpus):
    gpus.add()
    fit("--device=cuda", "--output=whole.keras", "--history=whole.json")
    flags = ("--device=cuda", "--fallback-cpu", "--checkpoint-steps=1")
    flags += ("--output=moved.keras", "--history=moved.json")
    job = fit("--env=HOST_GPU_FAIL=GraphLaunch:209:9", *flags)
    assert course(job) == [("kernel_unavailable", 1), ("none", 0)]
    assert b"resuming after batch" in shed.logs(job["id"]).stderr
    host_build.assert_same_training(shed.workdir, "moved", "whole")


@pytest.fixture
def rig(tmp_path, gpus, descendants, monkeypatch):
    """The GPU check's, with short runs and PyTorch on the CPU: its logic, and no GPU's figures."""
    gpus.add()
    for name, value in (gpus.env | host_build.variables(tmp_path)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(trainer, "_TORCH_DEVICE", "cpu")
    monkeypatch.setattr(trainer, "_ROUNDS", 2)
    monkeypatch.setattr(trainer, "_MODELS", dict.fromkeys(trainer._MODELS, (2, 1)))
    server = Server(BIN, tmp_path, time.monotonic() + 550)
    flags = ["--sysfs", str(gpus.sysfs)]
    server.start(*flags, "--gpus", "all")
    rig = Rig(server, sys.executable, Torch("2", "cuda", []), server.gpus(), flags)
    rig.prepare()
    yield rig
    rig.clear()
    server.stop()


@pytest.mark.full
def test_the_gpu_checks_points_run(rig):
    assert "matched the CPU on: Host stand-in, not a GPU" in trainer.parity(rig)
    assert trainer.models(rig).startswith("they differ by at most")
    assert trainer.plan(rig).count(" on the GPU") == 5
    rows = re.findall(r"\w+: (\S+) ms against (\S+) ms, (\S+) times as fast", trainer.speed(rig))
    assert len(rows) == 5
    for ours, theirs, ratio in rows:
        assert float(ratio) == pytest.approx(float(theirs) / float(ours), rel=0.02)


@pytest.mark.full
def test_the_gpu_check_tries_the_other_layers_and_bfloat16(rig):
    differences = (point(rig).split()[5] for point in (trainer.layers, trainer.bfloat16))
    in_float32, in_bfloat16 = map(float, differences)
    assert 10 * in_float32 < in_bfloat16


@pytest.mark.full
def test_the_gpu_checks_points_can_fail(rig, gpus, monkeypatch):
    monkeypatch.setattr(trainer, "_MODELS", {"tiny_mlp": (1, 1000)})
    trainer.models(rig)
    # The self-check has passed by now.
    rig.server.env["HOST_GPU_FAIL"] = "Arithmetic:1"
    with pytest.raises(BrokenError, match="of matrix products"):
        trainer.parity(rig)
    with pytest.raises(BrokenError, match="the losses of tiny_mlp are"):
        trainer.models(rig)
    gpus.cards[0].set(context=2 * GIB)
    with pytest.raises(BrokenError, match="tiny_mlp"):
        trainer.plan(rig)
