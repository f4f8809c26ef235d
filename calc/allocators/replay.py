"""Run events through an allocator."""

from collections.abc import Callable, Mapping
from typing import Any

from calc.allocators.allocator import Allocator
from calc.allocators.history import History
from calc.allocators.host import HostAllocator
from calc.allocators.onnxruntime import DoublingArena, ExactArena
from calc.allocators.pytorch import CachingAllocator
from calc.allocators.pytorch_expandable import ExpandableAllocator
from calc.allocators.tensorflow import GrowingArena
from calc.traces.requests import Requests

ALLOCATORS: Mapping[str, Callable[[int | None], Allocator[Any]]] = {
    "pytorch": CachingAllocator,
    "pytorch-expandable": ExpandableAllocator,
    "onnxruntime": DoublingArena,
    "onnxruntime-exact": ExactArena,
    "tensorflow": GrowingArena,
    "host": HostAllocator,
}


def replay(requests: Requests, allocator: str, capacity: int | None = None) -> History:
    """`allocator` is one of Scenario's, or "host"; `capacity` is the most that it may reserve.

    A steady step that reserves nothing leaves the allocator as it found it, so the steps after that are not replayed.
    """
    memory = ALLOCATORS[allocator](capacity)
    allocate, free, optional = memory.allocate, memory.free, requests.buffers.optional
    count = len(requests.sizes)
    sizes, streams = [*requests.sizes] * requests.copies, [0] * count
    for number, stream in requests.buffers.streams.items():
        streams[number] = stream
    streams *= requests.copies
    live: list[Any] = [None] * len(sizes)
    changes: list[int] = []
    reserved, levels = 0, {0: 0}
    for step, events in enumerate(
        [requests.opening[:, 0].tolist(), *[requests.steady[:, 0].tolist()] * requests.repetitions]
    ):
        known = len(levels)
        for event in events:
            if event < 0:
                if block := live[~event]:
                    free(block)
                changes.append(-block[0] if block else 0)
            elif block := allocate(sizes[event], streams[event]):
                live[event] = block
                changes.append(block[0])
            elif event % count in optional:
                live[event] = None
                changes.append(0)
            else:
                return History(requests, changes, levels, step, fits=False)
            if memory.reserved != reserved:
                reserved = levels[len(changes) - 1] = memory.reserved
        if step and len(levels) == known:
            break
    return History(requests, changes, levels, step, fits=True)
