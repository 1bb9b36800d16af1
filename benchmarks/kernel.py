"""What the kernel adds to a cell, how soon it is back, and how soon a `%%trainshed` cell starts."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from benchmarks.common import Result, fresh_server, milliseconds
from tests.e2e.harness import ROOT, TIMEOUT, Shed

CELLS = 200
ROWS = "rows = [{'id': n, 'text': f'row {n}', 'tokens': [n, n + 1]} for n in range(500_000)]"
MODELS = {
    "torch": "model = torch.nn.Linear(8, 8); optimizer = torch.optim.Adam(model.parameters())",
    "keras": "model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])",
}
# Time for a spare interpreter's imports, as a person's reading or typing would give it.
PAUSE = 12
TRAINING = """
import time, torch
torch.manual_seed(0)
layers = (torch.nn.Linear(1024, 1024) for _ in range(8))
model = torch.nn.Sequential(*layers); del layers
optimizer = torch.optim.Adam(model.parameters(), 1e-5); x = torch.randn(64, 1024)
"""
# Two runs of this loop differ by a tenth on a shared machine, so each step is compared with its
# neighbours instead. A save is under way while the kernel has a child. Forks are noted too, since
# a child can end within one step.
STEPS = """
import os, statistics
times, saving, forks = [], [], []
os.register_at_fork(after_in_parent=lambda: forks.append(len(times)))
end = time.perf_counter() + 90
while (start := time.perf_counter()) < end:
    optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
    times.append(start); saving.append(bool(open(f"/proc/self/task/{os.getpid()}/children").read()))
for n in forks: saving[min(n, len(saving) - 1)] = True
times = [after - before for before, after in zip(times, times[1:])]
touched = {n for n in range(len(times)) if any(saving[max(0, n - 3) : n + 2])}
def usual(n):
    near = range(max(0, n - 100), min(len(times), n + 100))
    return statistics.median(times[m] for m in near if m not in touched)
assert forks, "nothing was saved"
lost = sum(times[n] - usual(n) for n in touched)
open("../loop", "w").write(f"{sum(times)} {lost} {len(forks)}")
"""
ARRAY = "import numpy; data = numpy.arange(250_000_000, dtype='int64')"
SEGFAULT = "import ctypes; ctypes.string_at(0)"


def proxy() -> Iterator[Result]:
    with fresh_server() as shed:
        _install_kernels(shed)
        with _kernel(shed, "plain") as plain, _kernel(shed, "trainshed") as proxied:
            # In turns, so that both see the same machine.
            times = [(_seconds(plain, "n = 1"), _seconds(proxied, "n = 1")) for _ in range(CELLS)]
            baseline = statistics.median(pair[0] for pair in times)
            added = statistics.median(pair[1] for pair in times) - baseline
            yield Result(
                f"added to a trivial cell (plain ipykernel: {milliseconds(baseline)}), median",
                milliseconds(added),
                "under 10 ms",
                added < 0.010,
            )

            recovery = statistics.median(_recovery(proxied, "assert n == 1") for _ in range(5))
            yield Result(
                "from a crash until the next cell has run, median",
                f"{recovery:.2f} s",
                "under 2 s",
                recovery < 2,
            )
            yield from _with_many_objects(proxied, baseline)
            yield from _with_large_array(proxied, baseline)
        yield _progress(shed)
        for framework in MODELS:
            yield from _spares(shed, framework)


def _with_many_objects(client: Any, baseline: float) -> Iterator[Result]:
    _seconds(client, ROWS)
    added = statistics.mean(_seconds(client, "n = 1") for _ in range(CELLS // 10)) - baseline
    _seconds(client, "del rows")
    yield Result(
        "added to a trivial cell, back to back, beside 500,000 small dicts, mean",
        milliseconds(added),
        "under 100 ms",
        added < 0.100,
    )


def _progress(shed: Shed) -> Result:
    with _kernel(shed, "trainshed") as proxied:
        _seconds(proxied, TRAINING)
        time.sleep(PAUSE)
        _seconds(proxied, STEPS)
    whole, lost, saves = map(float, (shed.workdir.parent / "loop").read_text().split())
    return Result(
        f"lost to {saves:.0f} saves while 128 MiB of state trains for {whole:.0f} s on every CPU",
        f"{lost / whole:.1%}",
        "under 3%",
        lost / whole < 0.03,
    )


def _spares(shed: Shed, framework: str) -> Iterator[Result]:
    """The imports are timed in a plain kernel, with those that the first model sets off."""
    setup = f"import {framework}; {MODELS[framework]}"

    def after_pause(measure: Callable[[], float]) -> float:
        time.sleep(PAUSE)
        return measure()

    with _kernel(shed, "plain") as plain:
        imports = _seconds(plain, setup)
        _seconds(plain, "%load_ext trainshed")
        _seconds(plain, "%%trainshed\nmodel; n = 1")
        cells = [after_pause(lambda: _start_of_cell(plain, shed)) for _ in range(3)]
    with _kernel(shed, "trainshed") as proxied:
        _seconds(proxied, setup)
        recoveries = [after_pause(lambda: _recovery(proxied, "model;")) for _ in range(3)]
    for what, times in (
        ("a recovery", recoveries),
        ("the start of a second %%trainshed cell", cells),
    ):
        share = statistics.median(times) / imports
        yield Result(
            f"{what} with {framework}, against its imports ({imports:.1f} s), median",
            f"{share:.2f}x",
            "under 0.2x",
            share < 0.2,
        )


def _start_of_cell(client: Any, shed: Shed) -> float:
    start = time.time()
    _seconds(
        client, "%%trainshed\nmodel; import time; open('../began', 'w').write(str(time.time()))"
    )
    return float((shed.workdir.parent / "began").read_text()) - start


def _with_large_array(client: Any, baseline: float) -> Iterator[Result]:
    _seconds(client, ARRAY)
    cells = range(1, CELLS // 4 + 1)
    added = statistics.mean(_seconds(client, f"n = {n}; data[n] = -n") for n in cells) - baseline
    yield Result(
        "added to a trivial cell, back to back, beside a 2 GB array, mean",
        milliseconds(added),
        "under 100 ms",
        added < 0.100,
    )

    # Each cell wrote one element, and the crash comes while the last is still being saved.
    last = cells[-1]
    check = f"assert n == {last} and (data[:n + 1] == -numpy.arange(n + 1)).all()"
    check += "; assert data[n + 1] == n + 1 and data[-1] == len(data) - 1"
    during_save = _recovery(client, check)
    time.sleep(10)
    after_save = _recovery(client, check)
    yield Result(
        f"from a crash until a cell has checked that array ({during_save:.2f} s if it was unsaved)",
        f"{after_save:.2f} s",
        "under 2 s",
        after_save < 2,
    )


def _recovery(client: Any, check: str) -> float:
    return _seconds(client, SEGFAULT, "error") + _seconds(client, check)


def _seconds(client: Any, code: str, status: str = "ok") -> float:
    """Until both the reply and the idle have come."""
    start = time.perf_counter()
    request = client.execute(code)
    while True:
        message = client.get_iopub_msg(timeout=TIMEOUT)
        idle = message["content"].get("execution_state") == "idle"
        if idle and message["parent_header"].get("msg_id") == request:
            break
    while (reply := client.get_shell_msg(timeout=TIMEOUT))["parent_header"]["msg_id"] != request:
        pass
    seconds = time.perf_counter() - start
    if reply["content"]["status"] != status:
        raise RuntimeError(f"{code} gave {reply['content']}")
    return seconds


def _install_kernels(shed: Shed) -> None:
    subprocess.run(
        [sys.executable, "-m", "trainshed", "install-kernel", "--prefix", shed.workdir],
        env=os.environ | {"PYTHONPATH": str(ROOT / "client/python")},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    plain = shed.workdir / "share/jupyter/kernels/plain"
    plain.mkdir()
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (plain / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "plain"}))


@contextlib.contextmanager
def _kernel(shed: Shed, name: str) -> Iterator[Any]:
    specs = KernelSpecManager(kernel_dirs=[str(shed.workdir / "share/jupyter/kernels")])
    manager = KernelManager(kernel_name=name, kernel_spec_manager=specs)
    environment = shed.env | {
        "IPYTHONDIR": str(shed.workdir.parent / "ipython"),
        "PYTHONPATH": str(ROOT / "client/python"),
    }
    manager.start_kernel(env=environment, cwd=str(shed.workdir))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT)
        _seconds(client, "n = 0")
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
