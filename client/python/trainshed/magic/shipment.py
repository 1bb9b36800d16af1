"""In the notebook: chooses the variables that a cell takes along, and takes back its changes."""

import gc
import sys
import types
from collections.abc import Iterable
from pathlib import Path

from trainshed.magic.notes import LAST_VALUE, Bundle, Reply, Request
from trainshed.magic.reads import Reads, reads_of_cell
from trainshed.state import (
    CannotTravel,
    Restored,
    functions,
    own_modules,
    reimports,
    settings,
    warm,
)
from trainshed.state.environs import Environs, split_faults, without_imports
from trainshed.state.errors import describe
from trainshed.state.inventory import Inventory, variables_of
from trainshed.state.outside import Outside, put_in_place
from trainshed.state.packing import pack_parcels, unpack_parcels
from trainshed.state.parcel import Loaded, Parcel, load_each
from trainshed.state.reduction import Namespace, arriving
from trainshed.state.tensorflow_rules import is_variable
from trainshed.state.torch_rules import NO_GRAPH

# The search for what a generator or the like refers to gives up after so many objects.
_SEARCH_LIMIT = 200_000
_SETS_VARIABLES = ("environ", "putenv", "env", "set_env", "load_dotenv")
_DEFINITIONS = (type, types.ModuleType)


class Picture:
    """Shows a value that stayed in the job."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def __repr__(self) -> str:
        return str(self._bundle[0].get("text/plain", ""))

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return self._bundle


class Shipment:
    """Raises `CannotTravel` or `SyntaxError`. Until `take_back`, the namespace is only read."""

    def __init__(
        self, namespace: Namespace, source: str, filename: str, environs: Environs
    ) -> None:
        self._namespace = namespace
        reads = reads_of_cell(source, filename)
        variables = variables_of(namespace)
        # `_`, `_3` and `Out` go along only if they are named.
        history = (
            name for name in reads.needed if name.strip("_").isdigit() or name in ("_", "Out")
        )
        variables |= {name: namespace[name] for name in history if name in namespace}
        # Every variable is looked at, since any may share objects with one that the cell changes.
        self._outside, losses = environs.capture()
        self._inventory = Inventory(variables | self._outside, namespace)
        self._sound, faults = split_faults(self._inventory)
        groups = self._choose(reads)
        self._names = [name for group in groups for name in group]
        modules = functions.submodules(self._inventory.modules(self._names), frozenset(reads.words))
        libraries, more_losses = settings.capture()
        # Why the job will lack each of these.
        packages = self._packages(reads, groups)
        self.losses = (
            losses
            | more_losses
            | {
                name: why
                for name, why in faults.items()
                if _bears_on(name, self._outside[name], reads, packages)
            }
        )
        self.needs_framework = not warm.FRAMEWORKS.isdisjoint(packages)
        self.sets_variables = not reads.words.isdisjoint(_SETS_VARIABLES)
        self.libraries: list[str] = []
        imports = own_modules.as_imported()
        if packages.isdisjoint(name.partition(".")[0] for name in imports):
            imports = {}
        imports = reimports.without_values(imports)
        request = Request(source, filename, libraries, modules, own_import_path(), imports)
        self.packed = pack_parcels([self._inventory.parcel(group) for group in groups], request)

    @property
    def variables(self) -> dict[str, object]:
        """Those that go with the cell."""
        return {
            name: self._inventory.scans[name].value
            for name in self._names
            if name not in self._outside
        }

    @property
    def left_behind(self) -> dict[str, object]:
        return self._inventory.left_behind

    def _choose(self, reads: Reads) -> list[list[str]]:
        scans = self._inventory.scans
        groups = self._inventory.groups(name for name in self._sound if not scans[name].broken)
        groups = without_imports(self._inventory, groups)
        chosen: list[list[str]] = []
        known = None
        while known != (
            known := (len(reads.needed), len(reads.wanted), reads.wants_everything, len(chosen))
        ):
            names = reads.needed | reads.wanted
            packages = self._packages(reads, chosen)
            names |= {
                name
                for name, state in self._outside.items()
                if _bears_on(name, state, reads, packages)
            }
            chosen = [g for g in groups if reads.wants_everything or not names.isdisjoint(g)]
            for name in (name for group in chosen for name in group):
                for code in scans[name].pickler.codes:
                    reads.add_function(code, needed=name in reads.needed)
        needed = {name: scans[name] for name in sorted(reads.needed) if name in scans}
        if reasons := {name: str(scan.fault) for name, scan in needed.items() if scan.stays_behind}:
            raise CannotTravel(reasons)
        return chosen

    def _packages(self, reads: Reads, groups: list[list[str]]) -> set[str]:
        """Those that the cell imports, and those whose code its variables hold."""
        scans = self._inventory.scans
        origins = (
            each for group in groups for name in group for each in scans[name].pickler.origins
        )
        return {module.partition(".")[0] for module in (*origins, *reads.imports)}

    def take_back(self, folder: Path) -> tuple[object, list[str]]:
        """Applies the job's results. Returns the cell's value, and warnings for the user."""
        results = unpack_parcels(folder, self.packed)
        reply: Reply = results.note
        warnings = list(reply.warnings)
        settings.prepare(reply.settings)
        self.libraries = reply.libraries
        loaded = self._load(results.parcels)
        failed = {name: error for parcel, error in loaded.failed for name in parcel.names}
        for name, error in failed.items():
            subject = name if name == LAST_VALUE else f"`{name}`"
            outcome = ", and is as it was" if name in self._namespace else ""
            warnings.append(f"{subject} cannot be loaded here{outcome}: {describe(error)}")

        value = Picture(reply.value_bundle) if reply.value_bundle else None
        if reply.value_name and reply.value_name not in failed:
            value = self._namespace.get(reply.value_name)
        for name in (*reply.deleted, LAST_VALUE):
            self._namespace.pop(name, None)
        functions.import_all(reply.submodules)
        returned = [n for parcel in results.parcels for n in parcel.names if n not in failed]
        lost = put_in_place(self._namespace, returned, imports_now=False)
        lost |= settings.apply(reply.settings)
        warnings += Restored(lost=lost, changed=loaded.remarks).differences(apart_from=NO_GRAPH)
        replaced = set(returned).intersection(self._names)
        self._drop_stale_traces(replaced)
        return value, warnings + self._stale_references(replaced)

    def _load(self, parcels: list[Parcel]) -> Loaded:
        loaded = load_each(parcels, self._namespace, self.left_behind)
        if any(type(error).__name__ == "OutOfMemoryError" for _, error in loaded.failed):
            # Other jobs have the GPU. The next cell's job puts it all back there.
            with arriving.placed(uses_gpu=False, for_notebook=True):
                return load_each(parcels, self._namespace, self.left_behind)
        return loaded

    def _drop_stale_traces(self, replaced: set[str]) -> None:
        scans = self._inventory.scans
        if any(is_variable(each) for name in replaced for each in scans[name].objects.values()):
            for scan in scans.values():
                for drop in scan.pickler.trace_droppers:
                    drop()

    def _stale_references(self, replaced: set[str]) -> list[str]:
        """A generator, say, cannot be given the new objects, and goes on using the old ones."""
        scans = self._inventory.scans
        owners = {key: name for name in sorted(replaced) for key in scans[name].objects}
        owners |= {id(scans[n].value): n for n in replaced if id(scans[n].value) in owners}
        for key in map(id, self._inventory.left_behind.values()):
            owners.pop(key, None)
        warnings = []
        for name, scan in scans.items():
            untouched = name in replaced or self._namespace.get(name) is scan.value
            if scan.fault and owners and untouched:
                stayed = [left for left, _ in scan.pickler.left_behind.values()]
                if owner := _first_reached([scan.value] if scan.broken else stayed, owners):
                    warnings.append(
                        f"`{name}` still refers to `{owner}` as it was before this cell, because "
                        f"{scan.fault}; make it again"
                    )
        return warnings


def _bears_on(name: str, state: Outside, reads: Reads, packages: set[str]) -> bool:
    """Whether the cell may depend on it. What it cannot, which may be a password, stays here."""
    if name.startswith("%"):
        return name.lstrip("%") in reads.words
    if name.startswith("sys.modules["):
        return any(name.startswith(f"sys.modules[{each!r}]") for each in reads.imports)
    own = {module.partition(".")[0] for module in own_modules.names()}
    # One of the user's own modules may use any other module.
    unknown = {name.partition(".")[0] for name in reads.imports} - sys.stdlib_module_names
    if not own.isdisjoint(packages) or not unknown <= sys.modules.keys():
        return True
    package = state.module.partition(".")[0]
    return package not in own and (package in packages or not isinstance(state.args[-1], str))


def _first_reached(roots: Iterable[object], owners: dict[int, str]) -> str | None:
    queue = list(roots)
    seen = set(map(id, queue))
    for item in queue:
        is_globals = type(item) is dict and "__builtins__" in item
        if is_globals or issubclass(type(item), _DEFINITIONS) or len(seen) > _SEARCH_LIMIT:
            continue
        if id(item) in owners:
            return owners[id(item)]
        # The collector does not see what an array is a view of.
        base = [item.base] if type(item).__name__ == "ndarray" else []  # type: ignore[attr-defined]
        for other in gc.get_referents(item) + base:
            if id(other) not in seen:
                seen.add(id(other))
                queue.append(other)
    return None


def own_import_path() -> list[str]:
    """The folders of the user's own modules. The job's Python has its own libraries."""
    installed = (sys.prefix, sys.base_prefix)
    entries = (entry for entry in sys.path if isinstance(entry, str) and entry)
    return [e for e in entries if not e.startswith(installed) and "-packages" not in e]
