"""Saves a namespace after each cell, and brings it back in another process."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainshed.state import functions, outside, reimports, settings
from trainshed.state.errors import describe
from trainshed.state.parcel import Parcel, load_each
from trainshed.state.reduction import Namespace
from trainshed.state.saver import Order, Saver
from trainshed.state.store import PYTHON, Contents, Saved, Store
from trainshed.state.surroundings import Surroundings
from trainshed.state.trip import carry_on
from trainshed.units import list_of

OnLoading = Callable[[list[str]], None]
# A parcel that is not in the namespace, why, and whether another try is safe.
Unloaded = tuple[Parcel, str, bool]


@dataclass
class Restored:
    """`label` is None if nothing had been saved."""

    label: Any = None
    names: list[str] = field(default_factory=list)
    # By name, why each missing thing is, and how each that is there differs from what was saved.
    lost: dict[str, str] = field(default_factory=dict)
    changed: dict[str, list[str]] = field(default_factory=dict)
    unloaded: list[Unloaded] = field(default_factory=list)

    def load(
        self,
        parcels: Sequence[Parcel],
        namespace: Namespace,
        left_behind: Mapping[str, object] | None = None,
        on_loading: OnLoading | None = None,
        *,
        keep_variables: bool = False,
    ) -> None:
        """Loads the parcels, and adds to this report."""
        names = [
            n for each in parcels for n in each.names if not (keep_variables and n in namespace)
        ]
        loaded = load_each(
            parcels, namespace, left_behind, on_loading, keep_variables=keep_variables
        )
        for parcel, error in loaded.failed:
            self.set_aside(parcel, f"it could not be loaded ({describe(error)})", safe=True)
        failed = {name for parcel, _ in loaded.failed for name in parcel.names}
        names = [name for name in names if name not in failed]
        self.lost |= outside.put_in_place(namespace, names, imports_now=True)
        self.names = sorted({*self.names, *(name for name in names if name in namespace)})
        self.changed |= loaded.remarks

    def differences(self, apart_from: str = "") -> list[str]:
        """For the user. Variables that have changed in the same way share a line."""
        by_remark: dict[str, list[str]] = {}
        for name, remarks in self.changed.items():
            for remark in remarks:
                by_remark.setdefault(remark, []).append(name)
        by_remark.pop(apart_from, None)
        lines = [f"Not restored: {name} ({why})" for name, why in self.lost.items()]
        return lines + [
            f"Changed: {list_of(names, len(names))} ({'each' if names[1:] else 'it'} {remark})"
            for remark, names in by_remark.items()
        ]

    def set_aside(self, parcel: Parcel, why: str, *, safe: bool) -> None:
        self.unloaded.append((parcel, why, safe))
        self.lost |= dict.fromkeys(parcel.names, why)


def bring_back(
    contents: Contents,
    namespace: Namespace,
    surroundings: Surroundings | None,
    left_behind: Mapping[str, object] | None = None,
    leave_out: Callable[[Parcel], str | None] = lambda _: None,
    on_loading: OnLoading | None = None,
) -> Restored:
    """Puts a snapshot's state in place. `leave_out` says why a parcel is not to be loaded."""
    saved = contents.saved
    changes, libraries, submodules = contents.note[:3]
    restored = Restored(saved.label, lost=dict(saved.skipped))
    own = len(contents.parcels) - len(saved.unloaded)
    parcels: tuple[list[Parcel], list[Parcel]] = ([], [])
    for place, parcel in enumerate(contents.parcels):
        earlier, safe = saved.unloaded[place - own] if place >= own else ("", True)
        why = leave_out(parcel) if safe else earlier
        if not why and saved.python != PYTHON:
            why = f"it was saved by Python {saved.python}, and this is {PYTHON}"
        if why:
            restored.set_aside(parcel, why, safe=False)
        else:
            parcels[place >= own].append(parcel)

    if surroundings:
        surroundings.apply(changes)
    settings.prepare(libraries)
    restored.load(parcels[0], namespace, left_behind, on_loading)
    restored.load(parcels[1], namespace, left_behind, on_loading, keep_variables=True)
    if on_loading:
        on_loading([])
    functions.import_all(submodules)
    restored.lost |= settings.apply(libraries)
    for name in restored.names:
        restored.lost.pop(name, None)
    held = {name for parcel in contents.parcels for name in parcel.names} - restored.lost.keys()
    for name in sorted(saved.partial.keys() & held):
        lack = saved.partial[name].replace("it holds", "is without", 1)
        restored.changed.setdefault(name, []).append(lack)
    return restored


class Snapshots:
    """The snapshots of one namespace, in a folder of their own. For Linux, and for one thread.

    `on_done(label, problem)` is called, perhaps from another thread, when a save has ended, unless
    a later one overtook it. A child that makes no progress for `patience` seconds is killed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        namespace: Namespace,
        on_done: Callable[[Any, str | None], None] | None = None,
        patience: float = 60.0,
    ) -> None:
        # Why the latest save to end failed, or None if it worked.
        self.error: str | None = None
        self.store = Store(Path(folder).absolute())
        self.saver = Saver(namespace, self.store.folder, self._ended, patience)
        self._namespace = namespace
        self._on_done = on_done
        self._unloaded: list[Unloaded] = []

    @property
    def saved(self) -> Saved | None:
        """The newest whole snapshot."""
        return self.store.saved()

    @property
    def unloaded(self) -> dict[str, str]:
        """Why each variable could not be loaded. They stay in every snapshot until bound anew."""
        return {
            name: why
            for parcel, why, _ in self._unloaded
            for name in parcel.names
            if name.isidentifier() and name not in self._namespace
        }

    def save(self, label: Any, ran: Sequence[str] | None = None) -> None:
        """As `Saver.save`. Call it between cells."""
        wanted = self.unloaded.keys()
        self._unloaded = [each for each in self._unloaded if not wanted.isdisjoint(each[0].names)]
        self.saver.save(Order(self.store, label, unloaded=self._unloaded), ran)

    def wait(self, timeout: float | None = None) -> bool:
        return self.saver.wait(timeout)

    def restore(
        self,
        leave_out: Mapping[str, str] | None = None,
        on_loading: OnLoading | None = None,
        *,
        all_left_out: str | None = None,
    ) -> Restored:
        """Puts the newest snapshot's state in place. Arrays are mapped, not read.

        `on_loading` is given each group's names before it is loaded, and at last none. A group with
        a name in `leave_out` is not loaded, for the reason given there.
        """
        with self.store.locked(carry_on):
            contents = self.store.read()
        if contents is None:
            return Restored()
        if all_left_out:
            restored = Restored(contents.saved.label, lost=dict(contents.saved.skipped))
            for parcel in contents.parcels:
                restored.set_aside(parcel, all_left_out, safe=False)
        else:
            restored = bring_back(
                contents,
                self._namespace,
                self.saver.surroundings,
                leave_out=lambda parcel: next(
                    filter(None, map((leave_out or {}).get, parcel.names)), None
                ),
                on_loading=on_loading,
            )
            arrived = {name for parcel in contents.parcels for name in parcel.names}
            # Snapshots of format 1 say nothing of imports.
            for earlier in contents.note[3:]:
                restored.changed |= reimports.reconcile(earlier, arrived | restored.lost.keys())
        self._unloaded = restored.unloaded
        self.saver.environs.skip_history()
        return restored

    def try_again(self, on_loading: OnLoading | None = None) -> Restored:
        """Loads what could not be loaded before, but replaces no variable."""
        restored = Restored()
        parcels = [parcel for parcel, _, _ in self._unloaded]
        restored.load(parcels, self._namespace, on_loading=on_loading, keep_variables=True)
        self._unloaded = restored.unloaded
        return restored

    def _ended(self, order: Order, problem: str | None) -> None:
        self.error = problem
        if self._on_done and (problem or order.store is self.store):
            self._on_done(order.label, problem)
