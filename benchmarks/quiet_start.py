"""How well a host is used by undeclared jobs that start quietly, and then all grow."""

import sys
import time

from benchmarks.common import Result, fresh_server
from tests.e2e.harness import Shed

JOBS = 40
HOST_MIB = 3072
JOB_MIB = 600
QUIET_SECONDS = 25
SCRIPT = f"""
import time
time.sleep({QUIET_SECONDS})
held = [b"x" * (20 << 20) for _ in range({JOB_MIB} // 20)]
time.sleep(5)
"""


def _run(shed: Shed, count: int) -> float:
    start = time.perf_counter()
    jobs = [shed.submit("--", sys.executable, "-S", "-c", SCRIPT) for _ in range(count)]
    shed.cli("wait", *jobs, check=False, timeout=None)
    return time.perf_counter() - start


def undeclared_sweep() -> list[Result]:
    with fresh_server(f"--host-memory={HOST_MIB}M") as shed:
        ideal = _run(shed, 1) * JOBS / (HOST_MIB // JOB_MIB)
    with fresh_server(f"--host-memory={HOST_MIB}M") as shed:
        taken = _run(shed, JOBS)
        jobs = shed.json("list")
    failed = sum(job["state"] != "succeeded" for job in jobs)
    requeued = sum(len(job["attempts"]) > 1 for job in jobs)
    return [
        Result(
            f"{JOBS} undeclared jobs of {JOB_MIB} MiB on 3 GiB, each quiet for {QUIET_SECONDS} s",
            f"{taken / ideal:.2f}x of {ideal:.0f} s; {requeued} requeued, {failed} failed",
            "at most 1.2x; none failed",
            taken / ideal <= 1.2 and failed == 0,
        )
    ]
