"""A training step of the built-in trainer, beside Keras and PyTorch on the same cores."""

import math
import statistics
import sys
import tempfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import trainer_timing
from benchmarks.common import Result
from benchmarks.stock_models import STOCK_WORKLOADS
from benchmarks.trainer_goals import BFLOAT16, BFLOAT16_SPEEDUP, FLOAT32, GOALS, STOCK_MEAN_SPEEDUP
from benchmarks.trainer_timing import Peer, Timing


@dataclass(frozen=True)
class Contest:
    """One model under one dtype policy."""

    name: str
    policy: str
    ours: Timing
    peers: Mapping[Peer, Timing]

    @property
    def fastest(self) -> Peer:
        return min(self.peers, key=lambda peer: self.peers[peer].seconds)

    @property
    def untimed(self) -> set[Peer]:
        return {peer for peer, timing in self.peers.items() if timing.note}

    @property
    def speedup(self) -> float:
        """0 if the trainer failed."""
        return self.peers[self.fastest].seconds / self.ours.seconds


def _shown(timing: Timing) -> str:
    """In milliseconds, to three significant figures."""
    if timing.note:
        return timing.note
    decimals = max(0, 2 - math.floor(math.log10(timing.seconds * 1000)))
    return f"{timing.seconds * 1000:,.{decimals}f} ms"


def _subject(name: str, policy: str) -> str:
    return f"A step of {name} in {policy}, against the fastest peer"


def _row(contest: Contest, peak: float) -> Result:
    goal = GOALS[contest.name]
    target = goal.speedup if contest.policy == FLOAT32 else BFLOAT16_SPEEDUP
    measured = "the trainer failed"
    if contest.speedup:
        theirs = f"{_shown(contest.peers[contest.fastest])} ({contest.fastest})"
        measured = f"{contest.speedup:.2f}x: {_shown(contest.ours)} against {theirs}"
        rate = 2 * goal.multiply_adds * goal.workload.batch_size / contest.ours.seconds
        measured += f"; {rate / peak:.0%} of the peak" if peak else ""
    subject = _subject(contest.name, contest.policy)
    return Result(subject, measured, f"{target:g}x", contest.speedup >= target)


def rows(contests: Sequence[Contest], peaks: Mapping[str, float]) -> list[Result]:
    """A row for each contest, and each summary for which all its models were timed."""
    results = [_row(contest, peaks[contest.policy]) for contest in contests]
    speedups = {c.name: c.speedup for c in contests if c.policy == FLOAT32 and c.speedup}
    if speedups.keys() >= STOCK_WORKLOADS.keys():
        mean = statistics.geometric_mean(speedups[name] for name in STOCK_WORKLOADS)
        subject = f"The geometric mean over the stock models, in {FLOAT32}"
        target = STOCK_MEAN_SPEEDUP
        results.append(Result(subject, f"{mean:.2f}x", f"{target:g}x", mean >= target))
    if speedups.keys() == GOALS.keys():
        measured = f"{min(speedups.values()):.2f}x to {max(speedups.values()):.2f}x"
        results.append(Result(f"The range over all models, in {FLOAT32}", measured))
    return results


def _contest(name: str, policy: str, quick: bool, hopeless: Container[Peer] = ()) -> Contest:
    peers = {}
    with tempfile.TemporaryDirectory(prefix="trainshed-bench-") as folder:
        trainer_timing.save(Path(folder), name, policy)
        ours = trainer_timing.time_trainer(Path(folder), name, quick=quick)
        print(f"  {name} in {policy}: {_shown(ours)}", file=sys.stderr)
        timings = trainer_timing.time_peers(
            Path(folder), name, policy, quick=quick, hopeless=hopeless
        )
        for peer, timing in timings:
            print(f"    {peer}: {_shown(timing)}", file=sys.stderr)
            peers[peer] = timing
    return Contest(name, policy, ours, peers)


def steps(names: Sequence[str], *, quick: bool = False) -> list[Result]:
    """A quick run leaves out the peers that compile, so it can only show a missed target."""
    peak_before = trainer_timing.peak_rates()
    contests = [_contest(name, FLOAT32, quick) for name in names]
    stock = [contest for contest in contests if contest.name in STOCK_WORKLOADS]
    skipped = []
    if "avx512_bf16" in trainer_timing.cpu_flags():
        contests += [_contest(each.name, BFLOAT16, quick, each.untimed) for each in stock]
    else:
        reason = "skipped: this CPU has no bfloat16 instructions"
        skipped = [Result(_subject(each.name, BFLOAT16), reason) for each in stock]

    # The better of two readings, since other work on the machine can only lower one.
    rates = map(max, peak_before, trainer_timing.peak_rates())
    peaks = dict(zip((FLOAT32, BFLOAT16), rates, strict=True))
    results = rows(contests, peaks) + skipped
    for policy, peak in peaks.items():
        measured = f"{peak / 1e9:,.0f} GFLOP/s" if peak else "unknown"
        results.append(Result(f"The peak of the CPUs in {policy}", measured))
    return [replace(row, met=None) if quick and row.met else row for row in results]
