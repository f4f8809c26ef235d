"""What a framework asks of its allocator, in order. Every table, chart and verdict comes from this list."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Part(StrEnum):
    """What a piece of memory is for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    KV_CACHE = "kv_cache"
    TEMPORARIES = "temporaries"


class Phase(StrEnum):
    LOAD = "load"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    VALIDATION = "validation"


class Moment(NamedTuple):
    """Where in the job an event happens."""

    step: int  # 0 while loading, then from 1
    phase: Phase
    layer: str = ""


@dataclass(slots=True, eq=False)
class Buffer:
    """One request for memory. It is allocated once and freed at most once."""

    size: int  # as requested: more than zero, and not rounded
    part: Part
    stream: int = 0
    optional: bool = False  # a workspace: where it doesn't fit, the library picks a kernel that needs none


class Event(NamedTuple):
    buffer: Buffer
    allocates: bool  # otherwise it frees
    moment: Moment
