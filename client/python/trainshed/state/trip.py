"""What the picklers of one save, or of one shipment, have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainshed.state.errors import NeedsParent
from trainshed.state.memory import Span, address_of
from trainshed.state.spill import Copies


def carry_on() -> None:
    """The `tick` of a caller who has no reason to watch."""


@dataclass(slots=True)
class Reduced:
    """How an object was taken apart, so that any pickler can send it without touching it again."""

    value: object
    reduction: Any = None
    # The pickler's methods that the rule called, with their arguments.
    calls: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)
    needs_parent: bool = False


@dataclass
class Trip:
    # Called every so often. It may stop the work by raising something that is not an `Exception`.
    tick: Callable[[], None] = carry_on
    copies: Copies = field(default_factory=Copies)
    # By ID.
    reduced: dict[int, Reduced] = field(default_factory=dict)
    # Whether this is a forked child, which has only `reduced` for what its parent alone can read.
    in_child: bool = False
    # The addresses that a child shares with its parent, and the parent's copies of some of them.
    shared: list[range] = field(default_factory=list)
    frozen: list[tuple[range, memoryview]] = field(default_factory=list)

    def is_shared(self, span: Span) -> bool:
        return any(span.address in addresses for addresses in self.shared)

    def as_it_was(self, span: Span) -> Span:
        """The span, in memory that the parent cannot go on changing."""
        if not self.is_shared(span):
            return span
        for addresses, copy in self.frozen:
            if addresses.start <= span.address <= addresses.stop - span.size:
                moved = address_of(copy) + span.address - addresses.start
                return Span(moved, span.size, span.alignment, copy)
        if self.in_child:
            raise NeedsParent
        return span
