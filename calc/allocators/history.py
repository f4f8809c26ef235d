"""Events beside what the allocator held after each: the peak, its parts, and memory over a step."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from calc.allocators.events import Event, Moment, Part, Phase
from calc.allocators.replay import Replay


class Point(NamedTuple):
    moment: Moment
    parts: Mapping[str, int]  # allocated bytes for each Part
    reserved_bytes: int


class History:
    def __init__(self, events: Sequence[Event], held: Replay) -> None:
        self._events, self._held = events, held
        self.allocated_bytes = max(held.allocated, default=0)
        self.reserved_bytes = max(held.reserved, default=0)

    @cached_property
    def peak(self) -> Point:
        """The first moment at which the most is allocated."""
        parts = dict.fromkeys(map(str, Part), 0)
        before = 0
        for event, allocated in zip(self._events, self._held.allocated, strict=True):
            parts[event.buffer.part] += allocated - before
            if (before := allocated) == self.allocated_bytes:
                return Point(event.moment, parts, self.reserved_bytes)
        return Point(Moment(0, Phase.LOAD), parts, 0)

    def timeline(self, step: int) -> list[Point]:
        return [fullest for fullest, _ in self._moments() if fullest.moment.step == step]

    def during_forward(self, step: int) -> dict[str, tuple[int, int]]:
        """For each layer with events in a step's first forward pass: the most allocated during it, and what it leaves.

        Under the empty name is what was allocated before the pass.
        """
        found = {"": (0, 0)}
        for fullest, left in self._moments():
            if fullest.moment.layer and fullest.moment[:2] == (step, Phase.FORWARD):
                found.setdefault(fullest.moment.layer, (sum(fullest.parts.values()), left))
            elif len(found) == 1:
                found[""] = left, left
        return found

    def _moments(self) -> Iterator[tuple[Point, int]]:
        """Each stretch of events with one moment: its fullest point, and the bytes that it leaves allocated."""
        parts = dict.fromkeys(map(str, Part), 0)
        fullest, most, before = None, 0, 0
        for event, allocated, reserved in zip(self._events, self._held.allocated, self._held.reserved, strict=True):
            if fullest and event.moment != fullest.moment:
                yield fullest, before
                fullest = None
            if fullest is None and not event.allocates:
                fullest, most = Point(event.moment, parts.copy(), reserved), before
            parts[event.buffer.part] += allocated - before
            if fullest is None or allocated > most:
                fullest, most = Point(event.moment, parts.copy(), reserved), allocated
            before = allocated
        if fullest:
            yield fullest, before
