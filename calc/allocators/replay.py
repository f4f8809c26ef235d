"""Run events through an allocator."""

from collections.abc import Sequence
from dataclasses import dataclass

from calc.allocators.events import Event


@dataclass(frozen=True)
class Replay:
    """What the allocator held after each event. Where it ran out of memory, the lists end there."""

    allocated: Sequence[int]
    reserved: Sequence[int]
    fits: bool


def replay(events: Sequence[Event], allocator: str, capacity: int | None = None) -> Replay:
    """`allocator` is one of Scenario's; `capacity` is the most that it may reserve."""
    raise NotImplementedError
