"""Writes a namespace to a store, at as little cost to the process itself as may be."""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainshed.state import budget, functions, inert, own_modules, settings
from trainshed.state.environs import Environs, split_faults, without_imports
from trainshed.state.errors import CopyError, NeedsParent, describe, without_warnings
from trainshed.state.forked import Child, Outcome, Tick
from trainshed.state.groundwork import prepare_for_fork
from trainshed.state.inventory import Inventory, explain, variables_of
from trainshed.state.parcel import Parcel
from trainshed.state.reduction import Namespace
from trainshed.state.spill import Copies
from trainshed.state.store import Contents, Saved, Store
from trainshed.state.surroundings import Surroundings
from trainshed.state.trip import Trip, carry_on

# Up to these it costs less to do the work than to fork.
_PICKLE_HERE_SECONDS = 0.01
_WRITE_HERE_BYTES = 4 << 20
# The most that a cell waits while its variables are looked through.
_LOOK_AHEAD_SECONDS = 0.05
# After a child has died, so many saves do their pickling here.
_SAVES_AFTER_A_DEATH = 5


@dataclass(frozen=True)
class Order:
    """One save. `label` is anything that JSON can hold."""

    store: Store
    label: Any
    mid_cell: bool = False
    # Chooses among the parcels. It may be called in a forked child.
    choose: Callable[[list[Parcel], Tick], list[Parcel]] | None = None
    # As in `Saved`, each with its parcel.
    unloaded: Sequence[tuple[Parcel, str, bool]] = ()


@dataclass
class _Taken:
    """The state as it was found, before any of it is pickled."""

    order: Order
    number: int
    variables: dict[str, object]
    losses: dict[str, str]
    note: list[Any]
    # What pickling has shown: the variables that a child cannot read, and those that are inert.
    found: dict[str, list[str]] = field(default_factory=dict)


class _TooSlow(BaseException):
    """Not an `Exception`, so that it is not taken for a fault of the value in hand."""


class Saver:
    """For Linux, and for one thread.

    `on_done(order, problem)` is called, perhaps from another thread, when a save has ended, unless
    a later one overtook it. A child that makes no progress for `patience` seconds is killed.
    """

    def __init__(
        self,
        namespace: Namespace,
        folder: Path,
        on_done: Callable[[Order, str | None], None],
        patience: float = 60.0,
    ) -> None:
        self.namespace = namespace
        self.environs = Environs(namespace)
        self.surroundings = Surroundings()
        # The latest save failed in a way that the next one will get round.
        self.should_retry = False
        # The CPU time that the latest save took in this process, and in its child.
        self.seconds_here = 0.0
        self.seconds_in_child = 0.0
        self._on_done = on_done
        self._patience = patience
        self._copies = Copies(folder)
        # The names through which a cell could change what the copies are of. None if any could.
        self._reaching: set[str] | None = None
        self._number = 0
        self._number_ended = 0
        self._children: list[Child] = []
        self._mid_cell_child: Child | None = None
        self._saves_without_child = 0.0
        self._forks_at_all = True
        # The worker has ended the latest child to make room, so the budget will hardly grow.
        self._ran_short = False
        self._search_in_full: set[str] = set()
        self._submodules: tuple[object, list[str]] = (None, [])

    @property
    def processes(self) -> list[int]:
        """The PIDs of the children that are still saving."""
        return [child.pid for child in self._children if not child.done.is_set()]

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether every save so far has ended, well or not."""
        deadline = None if timeout is None else time.monotonic() + timeout
        return all(
            child.done.wait(None if deadline is None else deadline - time.monotonic())
            for child in list(self._children)
        )

    def look_ahead(self, source: str) -> None:
        """Before a cell, finds whether it is inert: the child that would tell may end too late."""
        reaching = self._reaching
        if self._copies and reaching and self.processes:
            # As in a child, a value that is on a GPU is refused rather than copied.
            trip = Trip(
                _time_limit(_LOOK_AHEAD_SECONDS), Copies(self._copies.folder), in_child=True
            )
            with contextlib.suppress(_TooSlow, Exception), without_warnings():
                reaching -= inert.inert_names_in(source, self.namespace, trip)

    def end_cell(self) -> None:
        """Gives up a save from the middle of the cell that has now ended."""
        if child := self._mid_cell_child:
            child.abandon()
            child.done.wait()
            self._mid_cell_child = None

    def save(self, order: Order, ran: Sequence[str] | None = None) -> None:
        """Fixes the state before it returns, and may write it afterwards. Raises no `Exception`.

        `ran` is the source of all the code that has run since the last save, if that is known.
        """
        start = time.thread_time()
        self._number = max(self._number, order.store.newest()) + 1
        self.should_retry = False
        try:
            self._keep_or_drop_copies(ran)
            taken = self._take(order)
            with without_warnings():
                self._save(taken)
        except Exception as error:
            self._ended(order, self._number, describe(error))
        finally:
            self.seconds_here = time.thread_time() - start

    def _keep_or_drop_copies(self, ran: Sequence[str] | None) -> None:
        reaching, quiet = self._reaching, not inert.threads_may_work()
        if (
            self._copies
            and quiet
            and ran is not None
            and reaching is not None
            and all(inert.is_inert_cell(source, reaching) for source in ran)
        ):
            return  # What those cells have bound, they made from what is inert.
        self._copies = Copies(self._copies.folder)
        # All of them, until this save has shown which are inert.
        self._reaching = self.namespace.keys() - {"open"} if quiet else None

    def _take(self, order: Order) -> _Taken:
        libraries, losses = settings.capture(mid_cell=order.mid_cell)
        outside, more_losses = self.environs.capture(mid_cell=order.mid_cell)
        note = [self.surroundings.changes(), libraries, [], own_modules.as_imported()]
        variables = variables_of(self.namespace) | outside
        order.store.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        return _Taken(order, self._number, variables, losses | more_losses, note)

    def _save(self, taken: _Taken) -> None:
        trip = Trip(_time_limit(_PICKLE_HERE_SECONDS), self._copies)
        contents = None
        with contextlib.suppress(_TooSlow):
            contents = self._pickle(taken, trip, in_a_hurry=True)
        small = contents is not None and _size(contents) <= _WRITE_HERE_BYTES
        trip.tick = carry_on
        if not small:
            contents = None
            prepare_for_fork(taken.variables, self.namespace, trip, self._search_in_full)
            if self._saves_without_child > 0 or not budget.fits_a_fork():
                self._saves_without_child -= 1
                with budget.within_room(can_grow=not self._ran_short):
                    contents = self._pickle(taken, trip)

        # One child may finish, so that a stream of cells cannot put saving off for ever.
        self._children = [child for child in self._children if not child.done.is_set()]
        for child in self._children[0 if small else 1 :]:
            child.abandon()

        def write(tick: Tick) -> object:
            store, choose = taken.order.store, taken.order.choose
            with store.locked(tick):
                trip.tick, trip.in_child = tick, True
                try:
                    whole = contents or self._pickle(taken, trip)
                except NeedsParent:
                    return taken.found
                if choose:
                    whole.parcels = choose(whole.parcels, tick)
                names = (name for parcel in whole.parcels for name in parcel.names)
                whole.saved.names[:] = sorted(filter(str.isidentifier, names))
                store.publish(taken.number, whole, tick)
            return taken.found

        order, number, pickled_here = taken.order, taken.number, contents is not None
        reaching = self._reaching

        # It must not keep the variables alive.
        def ended(outcome: Outcome) -> None:
            # Copies that were made since have a set of their own, of which this says nothing.
            if reaching and outcome.value:
                reaching.difference_update(outcome.value.get("inert", ()))
            self._on_outcome(order, number, pickled_here, outcome)

        if small or not self._forks_at_all:
            self._forks_at_all = True
            ended(Outcome(write(carry_on)))
        else:
            self._children.append(Child(write, self._patience, ended))
            self._mid_cell_child = self._children[-1] if order.mid_cell else None

    def _pickle(self, taken: _Taken, trip: Trip, *, in_a_hurry: bool = False) -> Contents:
        inventory = Inventory(taken.variables, self.namespace, trip, frugal=True)
        scans = inventory.scans
        if missed := [name for name, scan in scans.items() if scan.error is NeedsParent]:
            taken.found = {"missed": missed}
            raise NeedsParent
        # A thread may have changed a dictionary meanwhile, which it cannot do in a child.
        if in_a_hurry and any(scan.error is RuntimeError for scan in scans.values()):
            raise _TooSlow
        sound, faults = split_faults(inventory)
        parcels = []
        travelling = (name for name in sound if not scans[name].stays_behind)
        faults |= {name: fault for name in sound if (fault := scans[name].fault)}
        for group in without_imports(inventory, inventory.groups(travelling)):
            try:
                parcels.append(inventory.parcel(group))
            except CopyError:
                raise
            except Exception as error:
                faults |= dict.fromkeys(group, explain(error))
        names = {name for parcel in parcels for name in parcel.names}
        packages = inventory.modules(names)
        if self._submodules[0] != (key := (len(sys.modules), packages)):
            self._submodules = (key, functions.submodules(packages))
        taken.note[2] = self._submodules[1]
        taken.found = {"inert": inert.inert_names(inventory) if self._copies else []}
        unloaded = taken.order.unloaded
        saved = Saved(
            taken.order.label,
            skipped={name: why for name, why in faults.items() if name not in names} | taken.losses,
            partial={name: why for name, why in faults.items() if name in names},
            unloaded=[(why, safe) for _, why, safe in unloaded],
        )
        return Contents(saved, [*parcels, *(parcel for parcel, _, _ in unloaded)], taken.note)

    def _on_outcome(self, order: Order, number: int, pickled_here: bool, outcome: Outcome) -> None:
        found, problem = outcome.value or {}, outcome.problem
        self.seconds_in_child = outcome.cpu_seconds
        if not pickled_here or outcome.lost:
            self._ran_short = outcome.killed
        if missed := set(found.get("missed", ())):
            problem = (
                f"{', '.join(sorted(missed))} could not be read by the process that was saving"
            )
            if missed <= self._search_in_full:
                self._saves_without_child = float("inf")
            self._search_in_full |= missed
        elif outcome.lost:
            self._saves_without_child = (
                float("inf")
                if outcome.hung
                else max(self._saves_without_child, _SAVES_AFTER_A_DEATH)
            )
            self._forks_at_all = not pickled_here
        if number == self._number:
            self.should_retry = bool(missed) or outcome.lost
        self._ended(order, number, problem)

    def _ended(self, order: Order, number: int, problem: str | None) -> None:
        if number > self._number_ended:
            self._number_ended = number
            self._on_done(order, problem)


def _time_limit(seconds: float) -> Tick:
    deadline = time.monotonic() + seconds

    def tick() -> None:
        if time.monotonic() > deadline:
            raise _TooSlow

    return tick


def _size(contents: Contents) -> int:
    return sum(len(part) for parcel in contents.parcels for part in parcel.parts)
