"""Moves Python values between processes with their identities and shared memory intact."""

from trainshed.state.errors import CannotTravel
from trainshed.state.inventory import variables_of
from trainshed.state.packing import Packed, pack, unpack, write
from trainshed.state.snapshots import Restored, Snapshots
from trainshed.state.store import Saved

__all__ = [
    "CannotTravel",
    "Packed",
    "Restored",
    "Saved",
    "Snapshots",
    "pack",
    "unpack",
    "variables_of",
    "write",
]
