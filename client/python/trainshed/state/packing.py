"""Values as a set of files, and back."""

import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainshed.state import mapping
from trainshed.state.errors import CannotTravel
from trainshed.state.inventory import Scan
from trainshed.state.memory import SMALL_BYTES
from trainshed.state.parcel import Arrival, Parcel
from trainshed.state.reduction import Namespace, arriving
from trainshed.state.trip import Trip

_INDEX = "index"


@dataclass
class Packed:
    """Files by name. The large ones are views of the values' own memory, so send them soon."""

    files: dict[str, memoryview]


@dataclass
class Unpacked:
    folder: Path
    note: Any
    parcels: list[Parcel]
    # The memory that each large file was mapped to.
    files: dict[str, memoryview]


@dataclass(frozen=True)
class Excerpt:
    """Bytes of a file of a `Packed`."""

    file: str
    offset: int
    size: int


def pack(value: object, name: str = "the value") -> Packed:
    """Raises `CannotTravel` under `name`. Functions take along the globals that they read."""
    scan = Scan(name, value, None, Trip())
    if scan.fault:
        raise CannotTravel({name: scan.fault})
    return pack_parcels([Parcel.of([name], scan.pickler)])


def write(packed: Packed, folder: str | os.PathLike[str]) -> None:
    """Writes the index last, and replaces files rather than change ones that may be mapped."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in sorted(packed.files, key=_INDEX.__eq__):
        partial = Path(folder, f"{name}.tmp")
        partial.write_bytes(packed.files[name])
        partial.replace(Path(folder, name))


def unpack(folder: str | os.PathLike[str], *, to_gpu: bool = False) -> Any:
    """The value that was packed. Its arrays are mapped copy-on-write; the folder may be removed.

    PyTorch's GPU tensors arrive on the CPU, unless `to_gpu` is set.
    """
    (parcel,) = unpack_parcels(Path(folder)).parcels
    namespace: Namespace = {}
    with arriving.placed(uses_gpu=to_gpu, for_notebook=False):
        Arrival(namespace, keep_classes=True).load(parcel)
    return namespace[parcel.names[0]]


def pack_parcels(
    parcels: Sequence[Parcel],
    note: object = None,
    find_at_home: Callable[[memoryview], Excerpt | None] | None = None,
) -> Packed:
    """`find_at_home` says where the receiver has a part already, in what it sent."""
    files: dict[str, memoryview] = {}

    def place(part: memoryview) -> bytes | str | Excerpt:
        if len(part) < SMALL_BYTES:
            return bytes(part)
        if find_at_home and (excerpt := find_at_home(part)):
            return excerpt
        name = f"part-{len(files)}"
        files[name] = part
        return name

    index = [(parcel.names, [place(part) for part in parcel.parts]) for parcel in parcels]
    sizes = {name: len(part) for name, part in files.items()}
    return Packed(files | {_INDEX: memoryview(pickle.dumps((note, sizes, index)))})


def unpack_parcels(folder: Path, sent: Packed | None = None) -> Unpacked:
    note, sizes, index = pickle.loads((folder / _INDEX).read_bytes())
    files = {name: mapping.map_files([folder / name], size) for name, size in sizes.items()}

    def find(part: bytes | str | Excerpt) -> memoryview:
        if isinstance(part, Excerpt):
            assert sent is not None
            return sent.files[part.file][part.offset : part.offset + part.size]
        return files[part] if isinstance(part, str) else mapping.private_copy(part)

    parcels = [Parcel(names, [find(part) for part in parts]) for names, parts in index]
    return Unpacked(folder, note, parcels, files)
