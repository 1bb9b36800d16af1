"""Where PyTorch's storages, generators and devices arrive.

Each goes back to its GPU. Where there is none they all go to the CPU, and remember where they were,
so that a notebook without a GPU can hand them on to the next job that has one.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from trainshed.state.reduction import Reduction, Sender, arriving
from trainshed.state.spill import PIECE_BYTES

_HOME = "_trainshed_home"
# For the types that take no attributes, by ID: the object, and what it stands for.
_displaced: dict[int, tuple[object, Any]] = {}


def home_of(storage: Any) -> str | None:
    """The GPU that a storage is on, or was on before it came here."""
    home: str | None = getattr(storage, _HOME, None)
    return home or (None if storage.device.type in ("cpu", "meta") else str(storage.device))


def share_home(tensor: Any, other: Any) -> None:
    """`other` was made here beside `tensor`, and is to go where that goes."""
    import torch

    if tensor.layout == other.layout == torch.strided and other.shape == tensor.shape:
        home = getattr(tensor.untyped_storage(), _HOME, None)
        if home and other.device == tensor.device and other.dim():
            setattr(other.untyped_storage(), _HOME, home)


def place_for(home: str) -> str:
    """It only counts the GPUs, which does not start CUDA."""
    import torch

    kind, _, index = home.partition(":")
    count = getattr(getattr(torch, kind, None), "device_count", int)() if arriving.uses_gpu else 0
    if int(index or 0) < count:
        return home
    place = f"{kind}:{int(index) % count}" if count else "cpu"
    arriving.remarks.append(f"is on {place} here, not on {home}")
    return place


def pieces_of(storage: Any) -> Iterator[memoryview]:
    """Each is good only until the next."""
    import torch

    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)  # Another stream may still be writing to it.
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    buffer = bytearray(min(len(whole), PIECE_BYTES))
    for piece in whole.split(PIECE_BYTES):
        torch.frombuffer(buffer, dtype=torch.uint8)[: len(piece)].copy_(piece)
        yield memoryview(buffer)[: len(piece)]


def move_storage(storage: Any, home: str) -> Any:
    import torch

    if (place := place_for(home)) != "cpu":
        storage = torch.UntypedStorage(storage.nbytes(), device=place).copy_(storage)
    if place != home and arriving.for_notebook:
        setattr(storage, _HOME, home)
    return storage


def _remember(value: object, original: object) -> Any:
    if arriving.for_notebook:
        _displaced[id(value)] = (value, original)
    return value


def device(sender: Sender, value: Any) -> Reduction | None:
    import torch

    sender.constant(value)
    if id(value) in _displaced:
        return _make_device, (_displaced[id(value)][1],)
    # Until CUDA has started nothing is there, and the name may be meant for a job.
    in_use = value.type == "mps" or (value.type == "cuda" and torch.cuda._initialized)
    return (_make_device, (str(value),)) if in_use else None


def _make_device(home: str) -> Any:
    import torch

    place = place_for(home)
    return torch.device(place) if place == home else _remember(torch.device(place), home)


def generator(sender: Sender, value: Any) -> Reduction:
    import torch

    if value is torch.default_generator:
        sender.constant(value)
        return getattr, (torch, "default_generator")
    if id(value) in _displaced:
        return _make_generator, _displaced[id(value)][1]
    if value.device.type != "cpu":
        sender.needs_parent()
    return _make_generator, (str(value.device), bytes(value.get_state().tolist()))


def as_state(content: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _make_generator(home: str, state: bytes) -> Any:
    import torch

    place = home if home == "cpu" else place_for(home)
    if place != "cpu" or home == "cpu":
        return torch.Generator(place).set_state(as_state(state))
    # The CPU's generator works in another way, so it cannot go on with the same numbers.
    return _remember(torch.Generator().manual_seed(zlib.crc32(state)), (home, state))
