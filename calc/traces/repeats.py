"""From the events of the first and the last of some repeated blocks, those of them all.

A unit is the block, or the few blocks, that repeat. In every phase the two simulated units' events stand side by side.
Where they are equal event for event, the units between them would have had the same.

Say four units each make an output and free the one before. `+` allocates, `-` frees, and 0 is the input:

    simulated    +1 -0 | +2 -1

Buffers 1 and 2 are twins: the same request at the same place in their units. With 10 buffers recorded, the k-th copy
of buffer 1 is 1 + 10k, so the last unit's buffer 2 is renumbered 31. Each event then moves on by 10 with each unit:

    whole        +1 -0 | +11 -1 | +21 -11 | +31 -21

The middle is stored once, as the `Stretch` of `+11 -1`, 2 times, with a stride of 10. Its `-1` is an "earlier" free: of
the unit before. The backward pass has "later" ones, and its strides are negative.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calc.traces.events import LAYER
from calc.traces.stretches import Buffers, Events, Stretch, numbers_of

_ELSEWHERE, _FIRST, _LAST = 0, 1, 2  # which unit an event or a buffer belongs to

Numbers = NDArray[np.int64]


class Repeat(NamedTuple):
    """`count` units of `length` layers each, from the layer at `first`."""

    first: int
    length: int
    count: int  # type: ignore[assignment]

    @property
    def last(self) -> int:
        return self.first + (self.count - 1) * self.length

    @property
    def left_out(self) -> range:
        return range(self.first + self.length, self.last)


class NotPeriodic(Exception):
    """The two units differ, so every one has to be simulated."""


def with_repeats(events: Events, buffers: Buffers, repeats: Sequence[Repeat]) -> tuple[Stretch, ...]:
    inserted: dict[int, Stretch] = {}
    recorded = events.copy() if repeats else events
    for repeat in repeats:
        inserted |= _Row(recorded, buffers, repeat).fill_in(events)
    stretches: list[Stretch] = []
    start = 0
    for position, stretch in sorted(inserted.items()):
        stretches += Stretch(events[start:position]), stretch
        start = position
    return (*stretches, Stretch(events[start:]))


class _Row:
    def __init__(self, events: Events, buffers: Buffers, repeat: Repeat) -> None:
        self._repeat, self._sizes, self._total = repeat, buffers.sizes, len(buffers.sizes)
        self._numbers, self._frees = numbers_of(events), events[:, 0] < 0
        layer = events[:, 1] // LAYER - 1
        within = [(start <= layer) & (layer < start + repeat.length) for start in (repeat.first, repeat.last)]
        self._unit = within[0] * _FIRST + within[1] * _LAST
        firsts, lasts = (self._numbers[each & ~self._frees] for each in within)
        _require(_described(firsts, buffers) == _described(lasts, buffers))
        self._owner, self._twin = np.zeros(self._total, np.int64), np.arange(self._total)
        self._owner[firsts], self._owner[lasts] = _FIRST, _LAST
        self._twin[firsts], self._twin[lasts] = lasts, firsts
        self._claim_common_frees(firsts, lasts)

    def _claim_common_frees(self, firsts: Numbers, lasts: Numbers) -> None:
        """Twins that are both freed outside the units, as by `zero_grad`, are freed for every unit."""
        freed_in = np.full(self._total, -1)
        freed_in[self._numbers[self._frees]] = self._unit[self._frees]
        first, last = freed_in[firsts], freed_in[lasts]
        common = (first == _ELSEWHERE) & (last == _ELSEWHERE)
        handed_on = (first == _LAST) | (last == _FIRST)
        _require((common | handed_on | ((first == _FIRST) & (last == _LAST)) | ((first < 0) & (last < 0))).all())
        claimed = np.zeros(self._total, bool)
        claimed[firsts[common]] = claimed[lasts[common]] = True
        ours = self._frees & claimed[self._numbers]
        self._unit[ours] = self._owner[self._numbers[ours]]

    def fill_in(self, events: Events) -> dict[int, Stretch]:
        """Renumber the last unit's buffers as copies of the first's. Returns the stretch to insert at each position."""
        between = self._repeat.count - 2
        renumbered = self._owner[self._numbers] == _LAST
        self._write(events, renumbered, self._twin[self._numbers[renumbered]] + (between + 1) * self._total)
        inserted = {}
        for whole, last in self._pairs():
            first = self._without_shared_frees(whole, last)
            mine, theirs = self._numbers[first], self._numbers[last]
            # Each unit frees its own buffers, or those of the unit before it, or after it.
            own = (self._owner[mine] == _FIRST) & (self._twin[mine] == theirs)
            earlier = (self._owner[theirs] == _FIRST) & (self._owner[mine] == _ELSEWHERE)
            later = (self._owner[mine] == _LAST) & (self._owner[theirs] == _ELSEWHERE)
            _require((own | earlier | later).all() and (self._frees[first] == self._frees[last]).all())
            base = np.where(own, mine, np.where(earlier, theirs - self._total, self._twin[mine] + self._total))
            self._write(events, first[later], base[later])
            self._write(events, last[earlier], base[earlier] + (between + 1) * self._total)
            signs = np.where(self._frees[first], -1, 1)
            start = np.stack([np.where(self._frees[first], ~base, base), events[first, 1]], 1)
            strides = np.stack([signs * self._total, (events[last, 1] - events[first, 1]) // (between + 1)], 1)
            _require((strides[:, 1] % LAYER == 0).all())
            if first[0] < last[0]:
                inserted[int(last[0])] = Stretch(start + strides, between, strides)
            else:  # backward
                inserted[int(whole[0])] = Stretch(start + between * strides, between, -strides)
        return inserted

    def _pairs(self) -> Iterator[tuple[Numbers, Numbers]]:
        """The positions of each run of the first unit's events, and of the last unit's beside it."""
        edges = [0, *(np.flatnonzero(np.diff(self._unit)) + 1).tolist(), len(self._unit)]
        runs = iter([(start, stop) for start, stop in pairwise(edges) if self._unit[start]])
        for start, middle in runs:
            following, stop = next(runs, (0, 0))
            _require(following == middle)
            one, other = np.arange(start, middle), np.arange(middle, stop)
            yield (one, other) if self._unit[start] == _FIRST else (other, one)

    def _without_shared_frees(self, first: Numbers, last: Numbers) -> Numbers:
        """What every unit reads, such as a rotary table, may be freed by the first one's backward pass alone."""
        shared: list[int] = []
        outside = self._frees[first] & (self._owner[self._numbers[first]] == _ELSEWHERE)
        for at in np.flatnonzero(outside).tolist() if first[0] > last[0] else ():
            mine, twin = self._numbers[first[at]], self._numbers[last[at - len(shared) :][:1]]
            if not any(self._owner[each] == _FIRST and self._sizes[each] == self._sizes[mine] for each in twin):
                shared.append(at)
        _require(len(first) - len(shared) == len(last))
        return np.delete(first, shared)

    def _write(self, events: Events, where: Numbers | NDArray[np.bool_], numbers: Numbers) -> None:
        events[where, 0] = np.where(self._frees[where], ~numbers, numbers)


def _described(numbers: Numbers, buffers: Buffers) -> list[object]:
    sizes, parts, stream, workspace = buffers.sizes, buffers.parts, buffers.streams.get, buffers.workspaces.get
    return [(sizes[each], parts[each], stream(each), workspace(each)) for each in numbers.tolist()]


def _require(condition: object) -> None:
    if not condition:
        raise NotPeriodic
