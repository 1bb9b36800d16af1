"""A notebook's GPU state, with PyTorch's CUDA wheel on the stand-ins.

They hold no content, so this shows devices, copies and memory, and never a value.
"""

import contextlib
from pathlib import Path

import pytest

from harness import GIB, MIB, python, wait_until
from kernel_driver import PACKAGE_HOME, SEGFAULT, Notebook, install_kernel
from tests.python.magic.magic_notebook import MagicNotebook
from trainshed.state.store import Store

pytestmark = pytest.mark.release_only

MODEL = """
import torch
device = torch.device("cuda")
model = torch.nn.Linear(4096, 2048, bias=False, device=device)
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
source = torch.Generator(device).manual_seed(7); source.set_offset(8); torch.cuda.manual_seed(9)
row = model.weight.data[3]; on_host = torch.ones(2)
def step():
    model(torch.ones(1, 4096, device=device)).sum().backward(); optimizer.step()
def places():
    moments = optimizer.state[model.weight]
    assert row.data_ptr() == model.weight[3].data_ptr()
    assert on_host.device.type == moments["step"].device.type == "cpu"
    held = (model.weight, model.weight.grad, moments["exp_avg"], source)
    return {device.type, *(each.device.type for each in held)}
step()
"""
# Weights, gradient and Adam's two moments.
STATE_BYTES = 4 * 32 * MIB
METER = """
import ctypes
def copied():
    read = ctypes.CDLL("libcudart.so.13").cudaStandInBytesRead
    read.restype = ctypes.c_size_t
    return read()
"""


@pytest.fixture
def card(shed, gpus):
    card = gpus.add("nvidia", 16 * GIB)
    gpus.install_torch()
    gpus.serve(shed)
    return card


@pytest.fixture
def notebook(shed, card):
    install_kernel(shed)
    opened = Notebook(shed)
    yield opened
    opened.close()


def test_a_kernels_state_comes_back_on_the_gpu(notebook):
    notebook.ok(MODEL)
    notebook.run(SEGFAULT)
    after = notebook.run("step(); places(), source.get_offset(), torch.cuda.initial_seed()")
    assert (after.value, after.stderr) == ("({'cuda'}, 8, 9)", "")


def test_a_save_copies_each_storage_once_and_only_after_framework_code(notebook):
    notebook.ok(METER + MODEL)
    notebook.ok("rows = [{'id': n} for n in range(200_000)]\ndef harmless(): return len(rows)")
    kernel = int(notebook.run("import os; os.getpid()").value)

    def copied_after(code):
        notebook.ok("%trainshed status")
        notebook.ok("before = copied()")
        # The save after the cell above copies too, and must have ended for the next to be judged.
        wait_for_save(notebook)
        wait_until(lambda: not has_saver(kernel))
        notebook.ok(code)
        return int(notebook.run("copied() - before").value) - STATE_BYTES

    for code in ("1 + 1", "import json; n = json.dumps(harmless())"):
        assert copied_after(code) == 0
    for code in ("row += 1", "step()", "globals()['ro' + 'w'].add_(1);"):
        assert copied_after(code) == STATE_BYTES
    notebook.ok("del model, optimizer, schedule, row")
    assert (
        int(notebook.run("import gc; gc.collect(); torch.cuda.memory_allocated()").value) < 80 * MIB
    )


def test_a_cell_that_does_not_wait_for_the_last_save_copies_only_after_framework_code(notebook):
    notebook.ok(METER + MODEL)
    notebook.ok(
        "losses = [3.0, 2.0]; mixed = [1, row]\n"
        "def best(): return min(losses)\n"
        "def nudge(): mixed[1].add_(1)\n"
        "def nudge_shown(): max(Out.items())[1](1)"
    )
    notebook.ok("%trainshed status")

    def copied_after(code):
        notebook.ok("before = copied(); row.add_")
        notebook.ok(code)
        return int(notebook.run("copied() - before").value) - STATE_BYTES

    # As under Run All with a slow disk, no save ends before the next cell starts.
    (folder,) = {path.parent for path in notebook.shed.home.rglob("snapshots/snapshot-*")}
    with Store(folder).locked(lambda: None):
        for code in ("losses.append(1.0)", "lowest = best()"):
            assert copied_after(code) == 0
        for code in ("mixed.pop().add_(1); mixed.append(row)", "nudge()", "nudge_shown()"):
            assert copied_after(code) == STATE_BYTES


def has_saver(kernel):
    return any(
        b" (trainshed-saver) " in (stat := read_head(path)) and int(stat.split()[3]) == kernel
        for path in Path("/proc").glob("[0-9]*/stat")
    )


def wait_for_save(notebook):
    count = max(m["content"].get("execution_count") or 0 for m in notebook.published)
    wait_until(
        lambda: any(
            f'"cell": {count},'.encode() in read_head(path)
            for path in notebook.shed.home.rglob("snapshots/snapshot-*")
        )
    )


def read_head(path):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), path.open("rb") as file:
        return file.readline()
    return b""


def test_restoring_does_not_start_cuda_for_nothing(notebook, card):
    notebook.ok(
        "import torch; device = torch.device('cuda'); torch.ones(1, device=device)\n"
        "torch.cuda.manual_seed(9)"
    )
    for _ in range(2):
        notebook.run(SEGFAULT)
        assert notebook.run("torch.cuda.is_initialized(), device.type").value == "(False, 'cuda')"
    assert card.used() == 0
    assert notebook.run("torch.cuda.initial_seed()").value == "9"


@pytest.mark.parametrize("notebook_has", ["cuda", "cpu"])
def test_cells_hand_on_their_gpu_state(shed, card, notebook_has):
    shed.env["PYTHONPATH"] += f":{PACKAGE_HOME}"
    if notebook_has == "cpu":
        shed.env["CUDA_VISIBLE_DEVICES"] = ""
    notebook = MagicNotebook(shed, PYTHONPATH=shed.env["PYTHONPATH"])
    try:
        told = notebook.job(MODEL).text("stderr")
        assert ("is on cpu here, not on cuda:0" in told) == (notebook_has == "cpu")
        assert notebook.run("places()").value == f"{{'{notebook_has}'}}"
        after = notebook.job("step(); places(), source.get_offset(), torch.cuda.initial_seed()")
        assert after.value == "({'cuda'}, 8, 9)"
    finally:
        notebook.close()


def test_a_checkpoint_comes_back_on_the_gpu_within_a_small_budget(shed, card):
    source = """
import os, torch, trainshed
if state := trainshed.checkpoint.load():
    print(state["a"].device, state["b"].data_ptr() == state["a"].data_ptr())
else:
    large = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
    trainshed.checkpoint.save({"a": large, "b": large[:5]})
    os.abort()
"""
    job = shed.wait(shed.submit("--memory=1G", *python(source)))
    assert [attempt["cause"] for attempt in job["attempts"]] == ["native_crash", "none"]
    assert shed.logs(job["id"]).stdout == b"cuda:0 True\n"
