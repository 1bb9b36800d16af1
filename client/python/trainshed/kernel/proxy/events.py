"""What the threads that speak to the server tell the proxy's own thread."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Waiting:
    """Why the kernel cannot start or go on. Empty once nothing holds it up."""

    reason: str


@dataclass(frozen=True)
class Connected:
    """A new channel to the living kernel replaces the last one. `send` never blocks."""

    send: Callable[[bytes], None]


@dataclass(frozen=True)
class Received:
    data: bytes


@dataclass(frozen=True)
class Ended:
    """A life is over, or could not begin. All that it sent has been received."""

    # As in `trainshed status`. Empty if there was no attempt to diagnose.
    cause: str
    summary: str
    advice: str = ""
    evidence: tuple[str, ...] = ()
    # The job is over too, and the next will start empty.
    final: bool = False
    # If so, the job that still has the saved variables, if one does.
    kept_by: str = ""


@dataclass(frozen=True)
class JobGone:
    """The job has ended between two lives, and the next will start empty."""

    summary: str
    kept_by: str


@dataclass(frozen=True)
class Leaving:
    """The kernel's job is being ended, for the one that `attach` named. `Attached` follows."""


@dataclass(frozen=True)
class Attached:
    """The next life will be that job's, unless there is a `refusal`."""

    refusal: str = ""


@dataclass(frozen=True)
class Rested:
    """The kernel's GPU memory is back, or could not be parked."""


@dataclass(frozen=True)
class Notice:
    text: str


Event = Waiting | Connected | Received | Ended | JobGone | Leaving | Attached | Rested | Notice
