"""Who holds the peak: the bytes that are live then, by the layer or the line that allocated them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calc.allocators.history import History
from calc.traces.events import LAYER


class Holder(NamedTuple):
    name: str
    part: str
    bytes: int


def holders(history: History, layer_names: Sequence[str]) -> list[Holder]:
    """The largest first."""
    count = int(np.argmax(history.allocated)) + 1 if history.changes else 0
    parts, live = history.requests.buffers.parts, dict[int, tuple[int, int]]()
    for (event, moment), change in zip(history.requests.events()[:count].tolist(), history.changes, strict=False):
        if event >= 0:
            live[event] = moment // LAYER, change
        else:
            live.pop(~event, None)
    totals: dict[tuple[str, str], int] = {}
    for number, (layer, size) in live.items():
        key = layer_names[layer - 1] if layer else "", str(parts[number % len(parts)])
        totals[key] = totals.get(key, 0) + size
    return sorted((Holder(*key, size) for key, size in totals.items()), key=lambda each: -each.bytes)
