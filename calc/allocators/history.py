"""Events beside what the allocator held after each: the peak, its parts, and memory over a step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calc.traces.events import LAYER, Moment, Part, Phase, decode
from calc.traces.requests import Requests
from calc.traces.stretches import Events, numbers_of


class TimelinePoint(NamedTuple):
    moment: Moment
    parts: Mapping[str, int]  # allocated bytes for each Part
    reserved_bytes: int


class Holder(NamedTuple):
    name: str
    part: str
    bytes: int


@dataclass(frozen=True, eq=False)
class History:
    """Where the allocator ran out of memory, it ends before that event."""

    requests: Requests
    block_sizes: NDArray[Any]  # what each event took or freed
    levels: Mapping[int, int]  # the reserved bytes, by the events that changed them
    repetitions: int  # of the steady step, as far as they were replayed
    fits: bool
    capacities: tuple[float, float]  # the least and the most under which it would have been the same

    @cached_property
    def _events(self) -> Events:
        return self.requests.events(self.repetitions)[: len(self.block_sizes)]

    @cached_property
    def _changes(self) -> NDArray[Any]:
        """In the allocated bytes."""
        return np.where(self._events[:, 0] < 0, -self.block_sizes, self.block_sizes)

    @cached_property
    def _allocated(self) -> NDArray[Any]:
        return np.cumsum(self._changes)

    @property
    def allocated(self) -> list[int]:
        """After each event."""
        return list(self._allocated.tolist())

    @property
    def reserved(self) -> list[int]:
        level = 0
        return [level := self.levels.get(position, level) for position in range(len(self.block_sizes))]

    @cached_property
    def allocated_bytes(self) -> int:
        return int(self._allocated.max(initial=0))

    @cached_property
    def reserved_bytes(self) -> int:
        return max(self.levels.values())

    def peak(self, layer_names: Sequence[str]) -> TimelinePoint:
        """The first moment at which the most is allocated."""
        totals = dict.fromkeys(map(str, Part), 0)
        if not len(self.block_sizes):
            return TimelinePoint(Moment(0, Phase.LOAD), totals, 0)
        events, parts = self._up_to_peak(), self.requests.buffers.parts
        held = np.zeros(len(parts), self._changes.dtype)
        np.add.at(held, numbers_of(events) % len(parts), self._changes[: len(events)])
        for part, size in zip(parts, held.tolist(), strict=True):
            totals[part] += size
        return TimelinePoint(decode(int(events[-1, 1]), layer_names), totals, self.reserved_bytes)

    def holders(self, layer_names: Sequence[str]) -> list[Holder]:
        """The bytes that are live at the peak, by the layer or the line that allocated them. The largest first."""
        parts, live, totals = self.requests.buffers.parts, dict[int, tuple[int, int]](), Counter[tuple[str, str]]()
        for (event, moment), change in zip(self._up_to_peak().tolist(), self._changes.tolist(), strict=False):
            if event >= 0:
                live[event] = moment // LAYER, change
            else:
                live.pop(~event, None)
        for number, (layer, size) in live.items():
            totals[layer_names[layer - 1] if layer else "", str(parts[number % len(parts)])] += size
        return [Holder(*key, size) for key, size in totals.most_common()]

    def _up_to_peak(self) -> Events:
        return self._events[: int(self._allocated.argmax()) + 1 if len(self._events) else 0]

    def timeline(self, step: int, layer_names: Sequence[str]) -> list[TimelinePoint]:
        return [fullest for fullest, _ in self._moments(layer_names) if fullest.moment.step == step]

    def during_forward(self, step: int, layer_names: Sequence[str]) -> dict[str, tuple[int, int]]:
        """For each layer with events in a step's first forward pass: the most allocated during it, and what it leaves.

        Under the empty name is what was allocated before the pass.
        """
        found = {"": (0, 0)}
        for fullest, left in self._moments(layer_names):
            if fullest.moment.layer and fullest.moment[:2] == (step, Phase.FORWARD):
                found.setdefault(fullest.moment.layer, (sum(fullest.parts.values()), left))
            elif len(found) == 1:
                found[""] = left, left
            elif fullest.moment.step > step:
                break
        return found

    def _moments(self, layer_names: Sequence[str]) -> Iterator[tuple[TimelinePoint, int]]:
        """Each stretch of events with one moment: its fullest point, and the bytes that it leaves allocated."""
        parts = dict.fromkeys(map(str, Part), 0)
        fullest, most, before = None, 0, 0
        events, kinds = self.requests.events(), self.requests.buffers.parts
        moments = map(cache(partial(decode, layer_names=layer_names)), events[:, 1].tolist())
        columns = moments, (events[:, 0] < 0).tolist(), (numbers_of(events) % max(len(kinds), 1)).tolist()
        for moment, frees, row, allocated, reserved in zip(*columns, self.allocated, self.reserved, strict=False):
            if fullest and moment != fullest.moment:
                yield fullest, before
                fullest = None
            if fullest is None and frees:
                fullest, most = TimelinePoint(moment, parts.copy(), reserved), before
            parts[kinds[row]] += allocated - before
            if fullest is None or allocated > most:
                fullest, most = TimelinePoint(moment, parts.copy(), reserved), allocated
            before = allocated
        if fullest:
            yield fullest, before
