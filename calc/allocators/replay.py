"""Run events through an allocator."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

import numpy as np

from calc.allocators.allocator import Allocator, Ledger
from calc.allocators.history import History
from calc.allocators.host import HostAllocator
from calc.allocators.onnxruntime import DoublingArena, ExactArena
from calc.allocators.pytorch import CachingAllocator
from calc.allocators.pytorch_expandable import ExpandableAllocator
from calc.allocators.tensorflow import GrowingArena
from calc.traces.requests import Requests
from calc.traces.stretches import summable

ALLOCATORS: Mapping[str, Callable[[int | None], Allocator]] = {
    "pytorch": CachingAllocator,
    "pytorch-expandable": ExpandableAllocator,
    "onnxruntime": DoublingArena,
    "onnxruntime-exact": ExactArena,
    "tensorflow": GrowingArena,
    "host": HostAllocator,
}


def replay(requests: Requests, allocator: str, capacity: int | None = None) -> History:
    """`allocator` is one of Scenario's, or "host"; `capacity` is the most that it may reserve.

    A pass that frees all that it allocates, and reserves nothing, leaves the allocator as it found it. So its
    repetitions, the later micro-steps and the later steps, are not replayed.
    """
    memory, ledger = ALLOCATORS[allocator](capacity), Ledger(requests)

    def run(passes: Sequence[Sequence[int]]) -> bool:
        settled = None
        for events in passes:
            levels = len(ledger.levels)
            if events is settled:
                ledger.block_sizes += ledger.block_sizes[-len(events) :]
            elif not memory.run(events, ledger):
                return False
            settled = events if len(ledger.levels) == levels else None
        return True

    first, *later = np.split(requests.warm_up, requests.emptied_at)
    fits = run(requests.passes(first))
    while fits and later:
        memory.release()
        ledger.levels[len(ledger.block_sizes)] = memory.reserved
        fits = run(requests.passes(later.pop(0)))
    steady_state, levels, repeated = requests.passes(requests.steady_state), 0, 0
    while fits and repeated < requests.repetitions and len(ledger.levels) > levels:
        levels, repeated = len(ledger.levels), repeated + 1
        fits = run(steady_state)
    memory.close()
    dtype = summable([max(ledger.levels.values())], 2).dtype  # no block is larger than all that is ever reserved
    block_sizes = np.fromiter(ledger.block_sizes, dtype, len(ledger.block_sizes))
    return History(requests, block_sizes, ledger.levels, repeated, fits, memory.alike)


class Replays:
    """One list of requests under many capacities, as in a table of cards. Cards of about one size share a replay."""

    def __init__(self, requests: Requests, allocator: str) -> None:
        self.requests, self._allocator = requests, allocator
        self._latest: tuple[History, ...] = ()

    def under(self, capacity: int | None) -> History:
        room = inf if capacity is None else capacity
        for history in self._latest:
            if history.capacities[0] <= room <= history.capacities[1]:
                return history
        history = replay(self.requests, self._allocator, capacity)
        self._latest = history, *self._latest[:1]
        return history

    def fitting(self, capacity: int | None) -> History | None:
        """None where it runs out, which takes no replay where the tensors alone are too much."""
        if capacity is not None and self.requests.most_required > capacity:
            return None
        history = self.under(capacity)
        return history if history.fits else None
