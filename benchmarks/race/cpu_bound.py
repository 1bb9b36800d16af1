"""Runs that are bound by the CPU: a sweep with no flags, and `xargs -P` set by hand."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.race.queues import SLOTS, Trainshed

RUNS = 12
PAIRS = 3
STEPS = 600
SCRIPT = """
import sys, torch
torch.manual_seed(int(sys.argv[2].removeprefix("--seed=")))
layers = [torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.randn(256, 512), torch.randint(10, (256,))
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


def _seconds(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def measure(program: Path, folder: Path, share: float) -> dict[str, float]:
    script = folder / "train.py"
    script.write_text(SCRIPT)
    command = [sys.executable, str(script), str(round(STEPS * share)), "--seed={run}"]
    runs = max(2, round(RUNS * share))

    def by_hand(count: int, processes: int, threads: int) -> float:
        return _seconds(
            lambda: subprocess.run(
                ["xargs", f"-P{processes}", "-I{run}", *command],
                input="\n".join(map(str, range(count))).encode(),
                env={"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": str(threads)},
                cwd=folder,
                check=True,
            )
        )

    def by_sweep(number: int) -> float:
        """On a server that has never seen the script."""
        queue = Trainshed(program, folder / str(number))
        queue.start(slots=False)
        return _seconds(lambda: queue.sweep(runs, "--", *command))

    by_hand(1, 1, SLOTS)  # Fills the file cache.
    settings = {(1, SLOTS), (max(1, SLOTS // 2), 2), (min(SLOTS, runs), max(1, SLOTS // runs))}
    processes, threads = min(sorted(settings | {(runs, 1)}), key=lambda one: by_hand(runs, *one))
    # The winner's own time would be the luckiest of several.
    pairs = [(by_sweep(number), by_hand(runs, processes, threads)) for number in range(PAIRS)]
    ours, best = sorted(pairs, key=lambda pair: pair[0] / pair[1])[PAIRS // 2]
    return {"cpu": ours, "cpu_best": best, "cpu_processes": processes, "cpu_threads": threads}
