"""How a trace is stored: buffers in columns, and events as integers, with a repeated stretch written once.

An event is a buffer's number to allocate it, or `~number` to free it, and a moment as `events.encode` gives it.
With n buffers in the columns, number `b + k * n` is the k-th copy of buffer `b`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from calc.traces.events import Part, Workspace

Events: TypeAlias = NDArray[np.int64]  # a row for each: the event and its moment


@dataclass(slots=True, eq=False)
class Buffers:
    sizes: list[int] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    streams: dict[int, int] = field(default_factory=dict)  # by number, where it is not 0
    optional: set[int] = field(default_factory=set)
    emptyings: set[int] = field(default_factory=set)  # they have no size, and stand for torch.cuda.empty_cache()
    outputs: set[int] = field(default_factory=set)  # the last pass's, and all that only they kept alive
    workspaces: dict[int, Workspace] = field(default_factory=dict)


class Stretch(NamedTuple):
    events: Events
    times: int = 1
    strides: Events | None = None  # what each repetition adds to them


def expand(stretches: Sequence[Stretch]) -> Events:
    pieces = [
        events if strides is None else (events + np.arange(times)[:, None, None] * strides).reshape(-1, 2)
        for events, times, strides in stretches
    ]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def numbers_of(events: Events) -> NDArray[np.int64]:
    """The buffer that each allocates or frees."""
    return np.maximum(events[:, 0], ~events[:, 0])


def summable(sizes: Sequence[int], terms: int) -> NDArray[Any]:
    """An array whose sums of so many terms can't overflow. A search tries sizes that 64 bits don't hold."""
    return np.array(sizes, np.int64 if max(sizes, default=0) * max(terms, 1) < 2**63 else object)
