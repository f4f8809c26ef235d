"""Run events through an allocator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calc.allocators.allocator import Allocator
from calc.allocators.events import Buffer, Event
from calc.allocators.host import HostAllocator
from calc.allocators.onnxruntime import DoublingArena, ExactArena
from calc.allocators.pytorch import CachingAllocator
from calc.allocators.pytorch_expandable import ExpandableAllocator
from calc.allocators.tensorflow import GrowingArena

ALLOCATORS: Mapping[str, Callable[[int | None], Allocator[Any]]] = {
    "pytorch": CachingAllocator,
    "pytorch-expandable": ExpandableAllocator,
    "onnxruntime": DoublingArena,
    "onnxruntime-exact": ExactArena,
    "tensorflow": GrowingArena,
    "host": HostAllocator,
}


@dataclass(frozen=True)
class Replay:
    """What the allocator held after each event. Where it ran out of memory, the lists end before that event."""

    allocated: Sequence[int]
    reserved: Sequence[int]
    fits: bool


def replay(events: Sequence[Event], allocator: str, capacity: int | None = None) -> Replay:
    """`allocator` is one of Scenario's, or "host"; `capacity` is the most that it may reserve."""
    memory = ALLOCATORS[allocator](capacity)
    allocate, free = memory.allocate, memory.free
    live: dict[Buffer, object] = {}
    allocated: list[int] = []
    reserved: list[int] = []
    for buffer, allocates, _ in events:
        if allocates:
            block = live[buffer] = allocate(buffer.size, buffer.stream)
            if block is None and not buffer.optional:
                return Replay(allocated, reserved, fits=False)
        elif (block := live.pop(buffer)) is not None:
            free(block)
        allocated.append(memory.allocated)
        reserved.append(memory.reserved)
    return Replay(allocated, reserved, fits=True)
