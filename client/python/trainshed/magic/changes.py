"""In a job, finds by content what the cell changed, and packs that for the way back."""

from trainshed.magic.notes import LAST_VALUE, Reply
from trainshed.state import memory
from trainshed.state.environs import Environs, split_faults, without_imports
from trainshed.state.errors import Absent
from trainshed.state.forked import Tick
from trainshed.state.inventory import Inventory, Scan, variables_of
from trainshed.state.packing import Excerpt, Packed, Unpacked, pack_parcels
from trainshed.state.parcel import Parcel, digest_of
from trainshed.state.reduction import Namespace

_PIECE_BYTES = 64 << 10


class _Inputs:
    """Recognises memory that still holds what the notebook sent, which then needs no hashing."""

    def __init__(self, inputs: Unpacked, *, compare: bool) -> None:
        self._inputs = inputs
        self._addresses = {name: memory.address_of(view) for name, view in inputs.files.items()}
        self._unchanged = {} if compare else dict.fromkeys(inputs.files, True)

    def find(self, part: memoryview) -> Excerpt | None:
        if len(part) < memory.SMALL_BYTES or part.readonly:
            return None
        start = memory.address_of(part)
        for name, address in self._addresses.items():
            if 0 <= start - address <= len(self._inputs.files[name]) - len(part):
                if name not in self._unchanged:
                    self._unchanged[name] = self._equals_its_file(name)
                return Excerpt(name, start - address, len(part)) if self._unchanged[name] else None
        return None

    def fingerprint(self, parcel: Parcel) -> tuple[Excerpt | str, ...]:
        """Equal only for parcels that arrive as equal variables."""
        return tuple(self.find(part) or digest_of(part) for part in parcel.parts)

    def _equals_its_file(self, name: str) -> bool:
        view = self._inputs.files[name]
        with (self._inputs.folder / name).open("rb") as file:
            pieces = (view[at : at + _PIECE_BYTES] for at in range(0, len(view), _PIECE_BYTES))
            return all(bytes(piece) == file.read(len(piece)) for piece in pieces)


def _stranded(scan: Scan) -> list[tuple[object, str]]:
    """What the variable holds that was made here, and cannot leave."""
    return [each for each in scan.pickler.left_behind.values() if type(each[0]) is not Absent]


def _can_leave(scan: Scan) -> bool:
    return not scan.broken and all(left is not scan.value for left, _ in _stranded(scan))


class Changes:
    """Made once the variables have arrived, and before the cell runs."""

    def __init__(self, namespace: Namespace, inputs: Unpacked, environs: Environs) -> None:
        self._namespace = namespace
        self._inputs = inputs
        self._environs = environs
        self._names = [name for each in inputs.parcels for name in each.names if name in namespace]
        self._identities = {name: id(namespace[name]) for name in self._names}
        as_sent = _Inputs(inputs, compare=False)
        inventory = self.inventory(None)
        sound, _ = split_faults(inventory)
        groups = inventory.groups(name for name in sound if not inventory.scans[name].broken)
        self._before = {as_sent.fingerprint(inventory.parcel(group)) for group in groups}

    def inventory(self, last_value: object) -> Inventory:
        variables = variables_of(self._namespace)
        if last_value is not None and all(value is not last_value for value in variables.values()):
            variables[LAST_VALUE] = last_value
        outside, self._losses = self._environs.capture()
        return Inventory(variables | outside, self._namespace)

    def among(self, parcels: list[Parcel], tick: Tick) -> list[Parcel]:
        """Those that are not as they arrived."""
        inputs = _Inputs(self._inputs, compare=True)
        return [each for each in parcels if inputs.fingerprint(each) not in self._before]

    def pack(self, inventory: Inventory, last_value: object, reply: Reply) -> Packed:
        """Completes `reply`, all but its pictures, and packs it with the changed variables."""
        sound, faults = split_faults(inventory)
        scans = {name: inventory.scans[name] for name in sound if name != LAST_VALUE}
        reply.warnings += [
            f"{name} cannot come back: {why}" for name, why in (faults | self._losses).items()
        ]
        reply.deleted = [name for name in self._names if name not in self._namespace]
        for name, scan in scans.items():
            self._warn(name, scan, reply)

        inputs = _Inputs(self._inputs, compare=True)
        groups = inventory.groups(name for name, scan in scans.items() if _can_leave(scan))
        parcels = [inventory.parcel(group) for group in without_imports(inventory, groups)]
        changed = [each for each in parcels if inputs.fingerprint(each) not in self._before]
        if last_value is not None and reply.value_bundle is None:
            names = (name for name, scan in inventory.scans.items() if scan.value is last_value)
            reply.value_name = next(names)
            if reply.value_name == LAST_VALUE:
                changed = _with_last_value(inventory, changed)
        return pack_parcels(changed, reply, inputs.find)

    def _warn(self, name: str, scan: Scan, reply: Reply) -> None:
        if _can_leave(scan):
            for what in sorted({what for _, what in _stranded(scan)}):
                reply.warnings.append(f"`{name}` came back without {what} that it holds")
        elif self._identities.get(name) == id(scan.value):
            reply.warnings.append(f"`{name}` cannot come back, and is as it was: {scan.fault}")
        else:
            # Its earlier value must not pass for the new one.
            reply.deleted.append(name)
            reply.warnings.append(f"`{name}` cannot come back, and is not defined: {scan.fault}")


def _with_last_value(inventory: Inventory, changed: list[Parcel]) -> list[Parcel]:
    """The value joins the changed variables that it shares with. It drags no others along."""
    names = [LAST_VALUE, *(name for parcel in changed for name in parcel.names)]
    group = next(group for group in inventory.groups(names) if LAST_VALUE in group)
    return [
        *(parcel for parcel in changed if parcel.names[0] not in group),
        inventory.parcel(group),
    ]
