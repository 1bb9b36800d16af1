"""What a cell had changed by some moment, kept apart from the state before it."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainshed.state.forked import Tick
from trainshed.state.inventory import Inventory, variables_of
from trainshed.state.parcel import Parcel
from trainshed.state.reduction import Namespace
from trainshed.state.saver import Order, Saver
from trainshed.state.snapshots import Restored, bring_back
from trainshed.state.store import Store
from trainshed.state.surroundings import Surroundings

# In a job's checkpoint folder. The server takes nothing in it for a checkpoint or a sign of life.
FOLDER = ".trainshed-progress"


@dataclass(frozen=True)
class Moment:
    """The label of such a snapshot."""

    # Such as "after an optimizer's step".
    what: str
    # How long the cell had run, and the time by the clock.
    seconds: float
    time: float

    def describe(self) -> str:
        age = time.time() - self.time
        return f"saved {_rough(age)} ago, {_rough(self.seconds)} into the cell, {self.what}"


def _rough(seconds: float) -> str:
    minutes, seconds = divmod(round(max(0.0, seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def save(
    saver: Saver,
    folder: Path,
    what: str,
    seconds: float,
    changed: Callable[[list[Parcel], Tick], list[Parcel]],
) -> None:
    """`changed` picks the parcels that are not as they were before the cell."""
    label = vars(Moment(what, seconds, time.time()))
    saver.save(Order(Store(folder), label, mid_cell=True, choose=changed))


def find(folder: Path) -> tuple[Moment, list[str]] | None:
    """When the progress in that folder was saved, and the variables in it, if there is any."""
    saved = Store(folder).saved()
    return (Moment(**saved.label), saved.names) if saved and saved.names else None


def recover(
    folder: Path,
    namespace: Namespace,
    surroundings: Surroundings | None = None,
    left_behind: Mapping[str, object] | None = None,
) -> Restored:
    """Replaces the variables that the cell had changed, and leaves the others."""
    if (contents := Store(folder).read()) is None:
        raise OSError(f"{folder} holds no snapshot")
    restored = bring_back(contents, namespace, surroundings, left_behind)
    # Those that are missing there but are here are as they were before the cell.
    for name in contents.saved.skipped.keys() & namespace.keys():
        restored.lost[name] += ", so it is as it was"
    if "tensorflow" in sys.modules:
        # A graph that has been traced goes on using the variables that were just replaced.
        for scan in Inventory(variables_of(namespace), namespace).scans.values():
            for drop in scan.pickler.trace_droppers:
                drop()
    return restored
