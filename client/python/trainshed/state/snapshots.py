"""Saves a namespace after each cell, and brings it back in another process."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainshed.state import functions, mapping, memory, settings
from trainshed.state.errors import describe
from trainshed.state.forked import Child, Tick
from trainshed.state.inventory import Inventory, variables_of
from trainshed.state.parcel import load_each
from trainshed.state.pickler import carry_on
from trainshed.state.reduction import Namespace
from trainshed.state.store import Contents, Saved, Store

# Up to these it costs less to do the work than to fork.
_PICKLE_HERE_SECONDS = 0.01
_WRITE_HERE_BYTES = 4 << 20
# Their threads do not survive a fork, so a child that calls into one waits for ever.
_NOT_FOR_A_CHILD = ("tensorflow", "jax", "polars", "cupy")


@dataclass(frozen=True)
class Restored:
    """`label` is None if nothing had been saved. `lost` says why each missing variable is."""

    label: Any = None
    names: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)


class _TooSlow(BaseException):
    """Not an `Exception`, so that it is not taken for a fault of the value in hand."""


class Snapshots:
    """The snapshots of one namespace, in a folder of their own. For Linux, and for one thread.

    `on_done(label, problem)` is called, perhaps from another thread, when a save has ended, unless
    a later one overtook it. A child that makes no progress for `patience` seconds is killed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        on_done: Callable[[Any, str | None], None] | None = None,
        patience: float = 60.0,
    ) -> None:
        # Why the latest save to end failed, or None if it worked.
        self.error: str | None = None
        self._store = Store(Path(folder).absolute())
        self._on_done = on_done
        self._patience = patience
        self._number = self._store.newest()
        self._number_ended = 0
        self._children: list[Child] = []
        self._child_may_pickle = True
        self._surroundings = _Surroundings()
        self._submodules: tuple[object, list[str]] = (None, [])

    @property
    def saved(self) -> Saved | None:
        """The newest whole snapshot."""
        return self._store.saved()

    @property
    def processes(self) -> list[int]:
        """The PIDs of the children that are still saving."""
        return [child.pid for child in self._children if not child.done.is_set()]

    def save(self, namespace: Namespace, label: Any) -> None:
        """Fixes the state before it returns, and may write it afterwards. Never raises.

        Call it between cells. `label` is anything that JSON can hold.
        """
        self._number += 1
        try:
            self._save(self._number, namespace, label)
        except Exception as error:
            self._ended(self._number, label, describe(error))

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether every save so far has ended, well or not."""
        deadline = None if timeout is None else time.monotonic() + timeout
        return all(
            child.done.wait(None if deadline is None else deadline - time.monotonic())
            for child in list(self._children)
        )

    def restore(
        self,
        namespace: Namespace,
        leave_out: Mapping[str, str] | None = None,
        on_loading: Callable[[list[str]], None] | None = None,
    ) -> Restored:
        """Puts the newest snapshot's variables in `namespace`. Arrays are mapped, not read.

        `on_loading` is given each group's names before it is loaded, and at last none. A group with
        a name in `leave_out` is lost for the reason given there.
        """
        with self._store.locked(carry_on):
            contents = self._store.read()
            self._number = max(self._number, self._store.newest())
        if contents is None:
            return Restored()
        surroundings, libraries, submodules = contents.note
        self._surroundings.apply(surroundings)
        settings.prepare(libraries)
        lost = dict(contents.saved.skipped)
        for name, why in (leave_out or {}).items():
            for parcel in contents.parcels:
                lost |= dict.fromkeys(parcel.names if name in parcel.names else (), why)
        parcels = [parcel for parcel in contents.parcels if parcel.names[0] not in lost]
        for parcel, error in load_each(parcels, namespace, on_loading=on_loading):
            lost |= dict.fromkeys(parcel.names, f"it could not be loaded ({describe(error)})")
        if on_loading:
            on_loading([])
        functions.import_all(submodules)
        settings.apply(libraries)
        names = [name for parcel in contents.parcels for name in parcel.names if name not in lost]
        return Restored(contents.saved.label, sorted(names), lost)

    def _save(self, number: int, namespace: Namespace, label: Any) -> None:
        note = (self._surroundings.changes(), settings.capture())
        contents = None
        with contextlib.suppress(_TooSlow):
            contents = self._capture(namespace, label, note, self._time_limit())
        small = contents is not None and _size(contents) <= _WRITE_HERE_BYTES

        # One child may finish, so that a stream of cells cannot put saving off for ever.
        self._children = [child for child in self._children if not child.done.is_set()]
        for child in self._children[0 if small else 1 :]:
            child.abandon()

        def write(tick: Tick) -> None:
            with self._store.locked(tick):
                whole = contents or self._capture(namespace, label, note, tick)
                self._store.publish(number, whole, tick)

        def child_ended(problem: str | None) -> None:
            if problem and contents is None:
                self._child_may_pickle = False
            self._ended(number, label, problem)

        if small:
            write(carry_on)
            self._ended(number, label, None)
            return
        if shared := mapping.shared_ranges():
            contents = contents or self._capture(namespace, label, note, carry_on)
            _freeze(contents, shared)
        self._children.append(Child(write, self._patience, child_ended))

    def _time_limit(self) -> Tick:
        """Stops pickling that takes long, if a child can do it instead."""
        torch = sys.modules.get("torch")
        on_gpu = torch is not None and torch.cuda.is_initialized()
        if on_gpu or not self._child_may_pickle or any(map(sys.modules.get, _NOT_FOR_A_CHILD)):
            return carry_on
        deadline = time.monotonic() + _PICKLE_HERE_SECONDS

        def tick() -> None:
            if time.monotonic() > deadline:
                raise _TooSlow

        return tick

    def _capture(self, namespace: Namespace, label: Any, note: Any, tick: Tick) -> Contents:
        inventory = Inventory(variables_of(namespace), namespace, tick)
        skipped = {name: scan.fault for name, scan in inventory.scans.items() if scan.fault}
        names = inventory.scans.keys() - skipped.keys()
        parcels = []
        for group in inventory.groups(names):
            try:
                parcels.append(inventory.parcel(group))
            except Exception as error:
                skipped |= dict.fromkeys(group, f"it cannot be pickled ({describe(error)})")
        packages = inventory.modules(names)
        if self._submodules[0] != (key := (len(sys.modules), packages)):
            self._submodules = (key, functions.submodules(packages))
        return Contents(Saved(label, skipped), parcels, (*note, self._submodules[1]))

    def _ended(self, number: int, label: Any, problem: str | None) -> None:
        if number > self._number_ended:
            self._number_ended = number
            self.error = problem
            if self._on_done:
                self._on_done(label, problem)


class _Surroundings:
    """What cells did to the environment, the import path and the working folder."""

    def __init__(self) -> None:
        self._environment = dict(os.environb)
        self._path = list(sys.path)
        self._folder = _working_folder()

    def changes(self) -> tuple[Any, ...]:
        now: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
        environment = dict(now.items() - self._environment.items())
        removed = self._environment.keys() - now.keys()
        path = [(index, entry) for index, entry in enumerate(sys.path) if entry not in self._path]
        folder = _working_folder()
        return environment, removed, path, None if folder == self._folder else folder

    def apply(self, changes: tuple[Any, ...]) -> None:
        environment, removed, path, folder = changes
        os.environb.update(environment)
        for name in removed:
            os.environb.pop(name, None)
        for index, entry in path:
            if entry not in sys.path:
                sys.path.insert(index, entry)
        if folder is not None and os.path.isdir(folder):
            os.chdir(folder)


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _size(contents: Contents) -> int:
    return sum(len(part) for parcel in contents.parcels for part in parcel.parts)


def _freeze(contents: Contents, shared: list[range]) -> None:
    """Copies the parts that later cells could change under the child's hands."""
    for parcel in contents.parcels:
        for index, part in enumerate(parcel.parts):
            if len(part) and not part.readonly:
                address = memory.address_of(part)
                if any(address in addresses for addresses in shared):
                    parcel.parts[index] = memoryview(bytes(part))
