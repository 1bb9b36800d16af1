"""The logic of `trainshed-gpu-check`. On the stand-ins, its findings say nothing of a real GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_check.machine import Torch, choose_gpus, same_gpu
from gpu_check.outcome import BrokenError
from harness import GIB, MIB, ROOT, TIMEOUT
from standins import HERE

pytestmark = pytest.mark.release_only

GROUPS = ("measure", "enforce", "shell", "schedule", "failures", "libraries")
LIBRARIES = [f"libraries.{name}" for name in ("cudnn", "torch_compile", "nccl", "jax", "cupy")]
# The stand-ins compute nothing, and the check must see that this is not Trainshed's doing.
NO_RESULTS = ["enforce.training", *LIBRARIES]


@pytest.fixture
def check(tree, gpus, descendants):
    """Runs the check, and gives its points' results by name.

    On NVIDIA it has PyTorch's CUDA wheel, and on AMD a stand-in for PyTorch.
    """

    def run(*only, tree=tree, status=0, **variables):
        card = gpus.cards[0]
        if card.vendor == "nvidia":
            gpus.install_torch()
        else:
            variables["PYTHONPATH"] = f"{Path(__file__).parent / 'minimal_torch'}:{HERE}"
            variables["STANDIN_TORCH_TOTAL"] = str(card.total)
        command = [tree / "bin/trainshed-gpu-check", "--python", sys.executable, "--json"]
        command += ["--sysfs", gpus.sysfs, *(f"--only={name}" for name in only)]
        env = os.environ | gpus.env | variables
        result = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=False)
        assert result.returncode == status
        return {point["name"]: point["result"] for point in json.loads(result.stdout)["points"]}

    return run


def not_passed(results):
    return {name: result for name, result in results.items() if result != "pass"}


@pytest.mark.parametrize(
    ("python", "why"),
    [
        (sys.executable, "was built without GPU support"),
        ("/no/such/python", "is no Python 3.10 or newer"),
    ],
    ids=["cpu_torch", "no_python"],
)
def test_without_a_gpu_it_claims_nothing(tree, descendants, python, why):
    result = subprocess.run(
        [tree / "bin/trainshed-gpu-check", f"--python={python}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    assert result.returncode == 3
    [line] = result.stdout.splitlines()
    assert line.startswith("Nothing was checked: ")
    assert why in line


def test_pytorchs_uuids_are_matched_for_both_vendors():
    nvidia = "0a1b2c3d-1111-2222-3333-444455556666"
    assert same_gpu(nvidia, f"GPU-{nvidia}")
    assert same_gpu("30313233-3435-3637-3839-616263646566", "GPU-0123456789abcdef")
    assert not same_gpu(nvidia, "GPU-0123456789abcdef")
    assert not same_gpu("", "GPU-")


def test_a_gpu_that_is_hidden_from_the_user_is_never_filled(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    devices = [
        {"id": f"GPU-{name}", "kind": "cuda", "out_of_service": "", "offered_bytes": offered}
        for name, offered in (("aa", 2), ("bb", 1))
    ]
    assert choose_gpus(Torch("2", "cuda", [{"uuid": "bb"}]), devices, []) == devices[1:]
    old = Torch("1", "cuda", [{"uuid": ""}])
    assert choose_gpus(old, devices, ["GPU-bb"]) == devices[1:]
    with pytest.raises(BrokenError, match="give --gpu one of GPU-aa, GPU-bb"):
        choose_gpus(old, devices, [])


@pytest.mark.full
def test_every_point_passes_on_two_large_nvidia_stand_ins(gpus, check):
    for _ in range(2):
        gpus.add("nvidia", 80 * GIB, reserved=GIB // 2)
    results = check(*GROUPS)
    assert len(results) > 20
    assert not_passed(results) == dict.fromkeys([*NO_RESULTS, "schedule.display"], "skip")


@pytest.mark.full
@pytest.mark.parametrize(("driver", "result"), [("works", "pass"), ("corrupts", "skip")])
def test_the_parking_point_runs_where_the_servers_trial_has_passed(gpus, check, driver, result):
    gpus.add("nvidia", 8 * GIB, parking=driver, context=200 * MIB)
    assert check("parking", status=0 if result == "pass" else 3) == {"parking.make_way": result}


@pytest.mark.full
def test_the_notebooks_point_gets_as_far_as_the_values(gpus, check):
    gpus.add("nvidia")
    assert check("notebook", status=3) == {"notebook.snapshot": "skip"}


@pytest.mark.full
def test_the_notebooks_work_is_right_on_the_cpu(tmp_path):
    jobs = ROOT / "tools/gpu_check/jobs"
    source = (jobs / "notebook_work.py").read_text().replace('"cuda"', '"cpu"')
    (tmp_path / "work.py").write_text(source)
    program = "import json, work; print(json.dumps(work.save_and_restore()))"
    variables = {
        "TRAINSHED_CHECKPOINT_DIR": str(tmp_path),
        "PYTHONPATH": str(ROOT / "client/python"),
    }
    found = json.loads(
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | variables
        )
    )
    assert found["restored"]["saved"] == found["saved"] != found["stepped"]
    assert found["restored"]["stepped"] == found["stepped"]


@pytest.mark.full
def test_every_point_passes_on_a_small_amd_stand_in_with_a_desktop(gpus, check):
    gpus.add("amd", 8 * GIB, display=True, free_delay_ms=300).hold(GIB * 3 // 4, "desktop")
    results = check(*GROUPS, STANDIN_TORCH_REFUSES="backend:cudaMallocAsync")
    skipped = ["enforce.cap_pools", "enforce.context", "measure.managed", "schedule.two_gpus"]
    # What the stand-in for PyTorch lacks.
    skipped += ["shell.own_settings", "shell.shared_tensor", "shell.launchers", *LIBRARIES]
    assert not_passed(results) == dict.fromkeys(skipped, "skip")


@pytest.mark.full
def test_in_a_container_what_needs_pids_is_skipped(gpus, check):
    gpus.add("nvidia", 24 * GIB, context=400 * MIB, pids="foreign")
    results = check(*GROUPS)
    skipped = ("enforce.bypass", "schedule.holder", "schedule.two_gpus", "schedule.display")
    assert not_passed(results) == dict.fromkeys([*NO_RESULTS, *skipped], "skip")


@pytest.mark.full
def test_a_guard_that_does_nothing_fails_the_points_that_rest_on_it(gpus, check, tree, tmp_path):
    gpus.add("nvidia")
    broken = shutil.copytree(tree, tmp_path / "broken")
    [guard] = (broken / "lib/trainshed").glob("*guard*.so")
    shutil.copy(gpus.control._name, guard)
    failing = ("enforce.cap", "enforce.cap_pools", "enforce.processes", "schedule.late_growth")
    results = check(*failing, "schedule.exclusive", tree=broken, status=1)
    assert results == dict.fromkeys(failing, "fail") | {"schedule.exclusive": "pass"}


@pytest.mark.full
def test_a_gpu_that_pytorch_has_and_the_server_cannot_read_is_a_failure(gpus, check):
    gpus.add("nvidia", failure="error")
    assert check(status=1) == {"server": "fail"}


@pytest.mark.full
@pytest.mark.parametrize("work", ["cudnn", "jax"])
def test_the_libraries_work_is_right_on_the_cpu_and_would_notice_an_error(work):
    source = f"""
import library_work as work
work.DEVICE, exact = "cpu", work._error
print(work.{work}())
work._error = lambda found, wanted: exact(found * 1.1, wanted)
print(work.{work}())
"""
    jobs = ROOT / "tools/gpu_check/jobs"
    errors = subprocess.check_output([sys.executable, "-Bc", source], cwd=jobs).split()
    assert list(map(float, errors)) == pytest.approx([0, 0.1], abs=1e-4)
