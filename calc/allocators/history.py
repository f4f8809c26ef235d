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

    def live_bytes(self, layers: Sequence[str], step: int) -> dict[str, int]:
        """For each layer that runs here, the most that is allocated during its first forward pass of a step."""
        found: dict[str, tuple[int, int]] = {}
        level = 0
        for fullest, left in self._moments():
            if fullest.moment[:2] == (step, Phase.FORWARD):
                found.setdefault(fullest.moment.layer, (sum(fullest.parts.values()), left))
            elif not found:
                level = left
        live = {}
        last = max((index for index, layer in enumerate(layers) if layer in found), default=len(layers))
        first = min((index for index, layer in enumerate(layers) if layer in found), default=0)
        for index, layer in enumerate(layers):
            most, level = found.get(layer, (level, level))  # a view has no events of its own
            if first <= index <= last:
                live[layer] = most
        return live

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
