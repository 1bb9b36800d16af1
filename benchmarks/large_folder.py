"""What it costs to keep a job's code and files, in a folder that also holds a data set."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Result, fresh_server, milliseconds
from tests.e2e.harness import Shed

FILES = 200_000
SOURCES = 300
RUNS = 15
# How many data files share a folder.
LAYOUTS = {"beside the code": FILES, "in 200 folders": 1000, "in 50,000 folders": 4}
CRASH = """
    date +%s.%N; [ $TRAINSHED_ATTEMPT = 1 ] || exec head -c 0 run/3.pt
    mkdir -p run; for part in 1 2 3; do head -c 3300000 /dev/urandom > run/$part.pt; done
    ulimit -c 0; date +%s.%N; kill -SEGV $$
"""


def _fill(project: Path, in_each: int) -> None:
    for number in range(SOURCES):
        (project / f"module{number}.py").write_text(f"x = {number}\n" * 1000)
    for group in itertools.batched(range(FILES), in_each):
        folder = project if in_each == FILES else project / "data" / str(group[0])
        folder.mkdir(parents=True, exist_ok=True)
        for number in group:
            (folder / f"{number}.jpg").touch()


def _time_submit(shed: Shed, run: int) -> float:
    # Code that the server has seen before would need no new copy.
    (shed.workdir / "module0.py").write_text(f"x = {run}\n")
    start = time.perf_counter()
    job_id = shed.submit("--", "true")
    elapsed = time.perf_counter() - start
    shed.wait(job_id)
    return elapsed


def _time_restart(shed: Shed) -> float:
    _, crashed, restarted = map(float, shed.cli("run", "--", "sh", "-c", CRASH).stdout.split())
    return restarted - crashed


def _result(subject: str, times: list[float], limit: float) -> Result:
    measured = f"{milliseconds(statistics.median(times))}, at worst {milliseconds(max(times))}"
    return Result(subject, measured, f"under {limit * 1000:.0f} ms", max(times) < limit)


def submit_and_restart() -> Iterator[Result]:
    for layout, in_each in LAYOUTS.items():
        with fresh_server() as shed:
            _fill(shed.workdir, in_each)
            submits = [_time_submit(shed, run) for run in range(RUNS)]
            yield _result(f"A submit with {FILES:,} files {layout}", submits, 0.5)
            restarts = [_time_restart(shed) for _ in range(RUNS)]
            yield _result("A restart there, with 9.4 MiB to keep", restarts, 0.1)
