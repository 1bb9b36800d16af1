"""Measures Trainshed and its peers one after another, and sets their figures side by side."""

import json
import operator
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping

from benchmarks.common import Result, milliseconds
from benchmarks.race.queues import QUEUES, program_in
from tests.e2e.harness import MIB, ROOT

# In the order that they run.
PARTS = ("start", "idle", "drain", "sweep", "client", "retry", "log", "cpu")
PEERS = [name for name in QUEUES if name != "trainshed"]
ISOLATED = ("unshare", "--user", "--map-root-user", "--net")

Figures = Mapping[str, float]


def race(parts: Collection[str], without: Collection[str], share: float) -> list[Result]:
    """`share` is how much of the usual repeats and sizes to use."""
    if subprocess.run([*ISOLATED, "true"], check=False).returncode != 0:
        sys.exit("the race needs network namespaces, which this machine does not let users make")
    # Everything is installed first, since the namespaces have no network.
    arguments = {
        name: [name, str(queue.install()), *(part for part in PARTS if part in parts)]
        for name, queue in QUEUES.items()
        if name not in without
    }
    if "start" in parts:
        arguments["trainshed"].append(f"--strace={program_in('peers', 'strace')}")
    figures = {}
    for name, words in arguments.items():
        print(f"  {QUEUES[name].title}", file=sys.stderr)
        lap = [*ISOLATED, sys.executable, "-m", "benchmarks.race.lap", *words, f"--share={share}"]
        ran = subprocess.run(lap, cwd=ROOT, stdout=subprocess.PIPE, check=False)
        if ran.returncode != 0:
            hint = f"; --without {name} leaves it out" if name in PEERS else ""
            sys.exit(f"cannot measure {QUEUES[name].title}{hint}")
        figures[name] = json.loads(ran.stdout)
    return list(rows(figures))


def rows(figures: Mapping[str, Figures]) -> Iterator[Result]:
    """From each queue's figures, by the queue's name."""
    ours = figures["trainshed"]

    def row(
        subject: str,
        key: str,
        show: Callable[[float], str],
        target: tuple[str, bool | None] = ("", None),
        best: Callable[..., str] | None = min,
    ) -> Result:
        values = {QUEUES[name].title: own[key] for name, own in figures.items() if key in own}
        titles = [QUEUES[name].title for name in figures if name != "trainshed"]
        cells = {title: show(values[title]) if title in values else "none" for title in titles}
        if best is not None and len(values) > 1:
            cells["Best"] = best(values, key=values.get)
        return Result(subject, show(ours[key]), *target, cells)

    def against(
        key: str, peer: str, factor: float, holds: Callable[[float, float], bool]
    ) -> tuple[str, bool | None]:
        if peer not in figures:
            return f"{factor:g} x {peer}", None
        ratio = ours[key] / figures[peer][key]
        return f"{factor:g} x {peer} (it was {ratio:.2f})", holds(ratio, factor)

    if "start" in ours:
        yield row("Submit to first instruction", "start", milliseconds, _start_target(figures))
        subject = f"Of that, our {ours['syncs']:.0f} syncs"
        yield Result(subject, milliseconds(ours["sync_time"]))
        yield row(
            "From the command line",
            "start_by_cli",
            milliseconds,
            against("start_by_cli", "task-spooler", 4, operator.le),
        )
    if "drain" in ours:
        yield row("No-op jobs a second", "drain", "{:.1f}".format, _drain_target(figures), max)
        yield row("The same from the command line", "drain_by_cli", "{:.1f}".format, best=max)
    if "sweep" in ours:
        target = against("sweep", "task-spooler", 0.5, operator.ge)
        yield row("No-op jobs a second in a sweep", "sweep", "{:.1f}".format, target, max)
    if "client" in ours:
        ratio = ours["client"] / ours["client_raw"]
        goal = f"0.9 x raw gRPC (it was {ratio:.2f})"
        yield Result("The same by client.submit", f"{ours['client']:.1f}", goal, ratio >= 0.9)
    if "retry" in ours:
        worst = ours["worst_retry"]
        target = (f"under 100 ms at worst (it was {milliseconds(worst)})", worst < 0.1)
        yield row("Crash to restart", "retry", milliseconds, target)
    if "idle_bytes" in ours:
        target = ("under 60 MiB", ours["idle_bytes"] < 60 * MIB)
        yield row("Idle memory", "idle_bytes", lambda size: f"{size / MIB:.1f} MiB", target)
        yield row("In processes", "idle_processes", "{:.0f}".format, best=None)
        target = ("under 0.5%", ours["idle_cpu"] < 0.005)
        yield row("Idle CPU, of one", "idle_cpu", "{:.3%}".format, target)
    if "log" in ours:
        target = against("log", "pueue", 0.5, operator.ge)
        yield row("Log throughput", "log", lambda rate: f"{rate / MIB:.0f} MiB/s", target, max)
    if "cpu" in ours:
        ratio = ours["cpu"] / ours["cpu_best"]
        best = f"xargs -P{ours['cpu_processes']:.0f}, OMP_NUM_THREADS={ours['cpu_threads']:.0f}"
        goal = f"1.05 x the best by hand, {best} (it was {ratio:.2f})"
        yield Result("12 CPU-bound PyTorch runs", f"{ours['cpu']:.1f} s", goal, ratio <= 1.05)


def _start_target(figures: Mapping[str, Figures]) -> tuple[str, bool | None]:
    wording = "3 x task-spooler + our syncs"
    if "task-spooler" not in figures:
        return wording, None
    ours = figures["trainshed"]
    limit = 3 * figures["task-spooler"]["start"] + ours["sync_time"]
    return f"{wording} = {milliseconds(limit)}", ours["start"] <= limit


def _drain_target(figures: Mapping[str, Figures]) -> tuple[str, bool | None]:
    wording = "10 x pueue"
    if "pueue" not in figures:
        return wording, None
    least = 10 * figures["pueue"]["drain"]
    return f"{wording} = {least:.1f}", figures["trainshed"]["drain"] >= least
