"""What a job's metrics say about its progress, in a bounded space however long it runs."""

import math
from dataclasses import dataclass
from typing import Any

MAX_POINTS = 240
_MAX_CURVES = 4
_MAX_LATEST = 8
# A count, and the names that its total may have.
_COUNTERS = {
    "step": ("total_steps", "steps", "max_steps"),
    "epoch": ("total_epochs", "epochs"),
}
_NOT_SHOWN = {*_COUNTERS, *(name for names in _COUNTERS.values() for name in names)}


def _number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    # JSON's integers have no limit.
    return float(value) if isinstance(value, float) or abs(value) < 1e300 else None


@dataclass
class _Bucket:
    first_x: float
    x: float
    y: float
    count: int = 1

    def absorb(self, later: "_Bucket") -> None:
        self.count += later.count
        share = later.count / self.count
        self.x = self.x * (1 - share) + later.x * share
        self.y = self.y * (1 - share) + later.y * share


class Curve:
    """At most MAX_POINTS points. Each is the mean of as many reports as that takes."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._reports_per_point = 1
        self.last_x = -math.inf

    def add(self, x: float, y: float) -> None:
        # A retry goes back to its checkpoint, and what came after that no longer counts.
        while x < self.last_x and self._buckets and self._buckets[-1].first_x >= x:
            self._buckets.pop()
        self.last_x = x
        point = _Bucket(x, x, y)
        if self._buckets and self._buckets[-1].count < self._reports_per_point:
            self._buckets[-1].absorb(point)
            return
        if len(self._buckets) == MAX_POINTS:
            for earlier, later in zip(self._buckets[::2], self._buckets[1::2], strict=True):
                earlier.absorb(later)
            del self._buckets[1::2]
            self._reports_per_point *= 2
        self._buckets.append(point)

    def points(self) -> list[tuple[float, float]]:
        return [(bucket.x, bucket.y) for bucket in self._buckets]


class Progress:
    def __init__(self) -> None:
        # By name, for the metrics whose name has "loss" in it.
        self.curves: dict[str, Curve] = {}
        # What the curves are drawn against: "step", "epoch" or "report".
        self.axis = ""
        self.latest: dict[str, float] = {}
        self.counts: dict[str, float] = {}
        self.totals: dict[str, float] = {}
        # The first and the latest value on the axis.
        self.span = (math.inf, -math.inf)
        self._reports = 0

    def add(self, metrics: dict[str, Any]) -> None:
        numbers = {k: n for k, value in metrics.items() if (n := _number(value)) is not None}
        finite = {name: number for name, number in numbers.items() if math.isfinite(number)}
        for counter, total_names in _COUNTERS.items():
            if counter in finite:
                self.counts[counter] = finite[counter]
            if total := next((finite[t] for t in total_names if finite.get(t, 0) > 0), None):
                self.totals[counter] = total
        for name, number in numbers.items():
            if name not in _NOT_SHOWN and (name in self.latest or len(self.latest) < _MAX_LATEST):
                self.latest[name] = number
        if losses := {name: number for name, number in finite.items() if "loss" in name.lower()}:
            self._plot(losses)

    def _plot(self, losses: dict[str, float]) -> None:
        self.axis = self.axis or next((c for c in _COUNTERS if c in self.counts), "report")
        self._reports += 1
        x = self.counts.get(self.axis, self._reports)
        for name, loss in losses.items():
            if name in self.curves or len(self.curves) < _MAX_CURVES:
                self.curves.setdefault(name, Curve()).add(x, loss)
        # One curve may be behind another, as an event file is behind a bar.
        self.span = (min(self.span[0], x), max(curve.last_x for curve in self.curves.values()))

    def fraction(self) -> float | None:
        """How much is done, if the job has said how much there is."""
        for counter in _COUNTERS:
            if counter in self.counts and counter in self.totals:
                return min(1, max(0, self.counts[counter] / self.totals[counter]))
        return None
