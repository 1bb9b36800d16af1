"""Jobs on several nodes: how soon they restart, and what each pod costs the server."""

import asyncio
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cluster import Cluster, Release
from cluster.scripted_api import server_flags
from cluster.simulated_pods import SimulatedPods

import trainshed
from benchmarks.common import Result
from harness import ROOT, TIMEOUT, Shed

RESTARTS = 5
NODES = 3
FEW_PODS, MANY_PODS = 100, 1000
GANG_SIZE = 10
SECONDS_OF_HEARTBEATS = 10
LAUNCHERS = {"python": "python ddp.py", "torchrun": "torchrun ddp.py"}


def _time_restart(shed: Shed, command: str) -> float:
    """From a segfault in rank 1 to the start of the command on the last node."""
    flags = (f"--nodes={NODES}", "--env=FAULT=segfault", "--env=OMP_NUM_THREADS=1")
    job_id = shed.submit(*flags, "--", "sh", "-c", f"date +'began at %s.%N'; exec {command}")
    if (job := shed.wait(job_id))["state"] != "succeeded":
        raise RuntimeError(job["summary"])

    def moment(word: str, attempt: int, rank: int) -> float:
        log = shed.logs(job_id, f"--attempt={attempt}", f"--rank={rank}").stdout.decode()
        return float(re.findall(rf"{word} at ([\d.]+)", log)[0])

    return max(moment("began", 2, rank) for rank in range(NODES)) - moment("strikes", 1, 1)


def restart() -> list[Result]:
    results = []
    with tempfile.TemporaryDirectory(prefix="trainshed-bench-") as folder:
        shed = Shed(Path(folder, "user"))
        (shed.workdir / "ddp.py").write_text((ROOT / "tests/kubernetes/ddp.py").read_text())
        with Cluster(Path(folder, "cluster")) as cluster:
            for number in range(NODES):
                cluster.add_node(f"node-{number}", resources={"pods": 1}, own_network=True)
            release = Release(cluster, {"jobs": {"memory": "1500Mi"}})
            release.login(shed, "user")
            for name, command in LAUNCHERS.items():
                times = [_time_restart(shed, command) for _ in range(RESTARTS)]
                measured = f"{statistics.median(times):.1f} s, at most {max(times):.1f} s"
                subject = f"A rank's segfault to all {NODES} new commands, under {name}"
                results.append(Result(subject, measured, "under 5 s", max(times) < 5))
    return results


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def _until(is_so: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 3 * TIMEOUT
    while not is_so():
        if time.monotonic() > deadline:
            raise TimeoutError("the simulated pods have not all got that far")
        await asyncio.sleep(0.02)


async def _costs(folder: Path, pods: int) -> tuple[float, float]:
    """The server's CPU seconds for one pod's start and end, and for one second of its life.

    Half of the pods are jobs of their own, and half are in gangs.
    """
    shed = Shed(folder)
    with SimulatedPods(folder).serving() as api:
        flags = server_flags(shed, api.server_port, folder / "api.crt", folder / "token")
        shed.start(*flags, "--kube-node-timeout=1h")
        try:
            pid = shed.server_pid()
            marks = [_cpu_seconds(pid)]
            with trainshed.connect(str(shed.home / "server.sock")) as client:
                for nodes in ([1] * GANG_SIZE + [GANG_SIZE]) * (pods // GANG_SIZE // 2):
                    options = {"nodes": nodes, "in_place": False, "upload": False}
                    await asyncio.to_thread(client.submit, ["true"], **options)
            await _until(lambda: api.running == pods)
            marks.append(_cpu_seconds(pid))
            api.speaking.set()
            await asyncio.sleep(SECONDS_OF_HEARTBEATS)
            marks.append(_cpu_seconds(pid))
            api.speaking.clear()
            api.finishing.set()
            await _until(lambda: api.removed == pods)
            marks.append(_cpu_seconds(pid))
            if failed := [job for job in shed.json("list") if job["state"] != "succeeded"]:
                raise RuntimeError(f"a job has not succeeded: {failed[0]}")
        finally:
            shed.close()
    alive = marks[2] - marks[1]
    return (marks[3] - marks[0] - alive) / pods, alive / SECONDS_OF_HEARTBEATS / pods


def cost_of_a_pod() -> list[Result]:
    costs = []
    for pods in (FEW_PODS, MANY_PODS):
        with tempfile.TemporaryDirectory(prefix="trainshed-bench-") as folder:
            costs.append(asyncio.run(_costs(Path(folder), pods)))
    return [
        Result(
            f"Server CPU for {what}, with {MANY_PODS:,} pods against {FEW_PODS}",
            f"{many / few:.2f}x: {many * 1000:.2f} ms against {few * 1000:.2f} ms",
            "under 1.5x",
            many / few < 1.5,
        )
        for what, few, many in zip(
            ("a pod's start and end", "each second of a pod"), *costs, strict=True
        )
    ]
