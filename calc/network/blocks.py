"""Find the repeated blocks, which checkpointing and sharding treat as units."""

import re
from collections import defaultdict
from itertools import pairwise
from math import isqrt

from calc.network.calls import Invocation, Running
from calc.network.draft import Draft
from calc.network.layers import CONVOLUTIONS, VIEWS

_WEIGHTED = (*CONVOLUTIONS, "Linear", "LSTM", "GRU", "RNN")
_NUMBERED = re.compile(r"\d[a-z]?$")


def repeated_blocks(network: Draft, named: list[Invocation]) -> list[Invocation]:
    """The named ones where there are several, else from the places where the graph narrows to one tensor."""
    return named if len(named) > 1 else _segments(network)


def marked_blocks(network: Draft, running: Running) -> list[Invocation]:
    """Each call of a module that the model's library marks; the outermost, where they nest."""
    calls = (next((call for call in each if call.module in network.marked_blocks), None) for each in running)
    return [*filter(None, dict.fromkeys(calls))] if network.marked_blocks else []


def named_blocks(network: Draft, running: Running) -> list[Invocation]:
    """The outermost numbered modules with several weighted modules that are not mostly a row of like blocks."""
    weighted: dict[Invocation, set[str]] = defaultdict(set)
    kinds: dict[Invocation, set[str]] = defaultdict(set)
    numbered = {calls: [call for call in calls if _NUMBERED.search(call.module)] for calls in dict.fromkeys(running)}
    for layer, calls in zip(network.layers, running, strict=True):
        for call in numbered[calls]:
            if layer.kind in _WEIGHTED:
                weighted[call].add(layer.module)
            if layer.kind not in VIEWS:
                kinds[call].add(layer.kind)
    inner: dict[Invocation | None, dict[Invocation, None]] = defaultdict(dict)
    for chain in numbered.values():
        candidates = [call for call in chain if len(weighted[call]) > 1]
        for outer, call in zip([None, *candidates], candidates, strict=False):
            inner[outer][call] = None

    def blocks_in(call: Invocation) -> list[Invocation]:
        alike = len({frozenset(kinds[each]) for each in inner[call]}) < len(inner[call])
        is_row = alike and 2 * sum(len(weighted[each]) for each in inner[call]) > len(weighted[call])
        return [block for each in inner[call] for block in blocks_in(each)] if is_row else [call]

    looped = within_loops(network)
    return [block for call in inner[None] for block in blocks_in(call) if looped.isdisjoint((block.start, block.stop))]


def loop_bodies(network: Draft) -> dict[int, int]:
    """By each loop's index, that of its body's first layer. A loop comes right after its body."""
    made = [network.original(layer.output) for layer in network.layers] if network.of_kind("Loop") else []
    return {
        index: next((start for start in range(index) if made[start] in layer.attributes["body"]), index)
        for index, layer in enumerate(network.layers)
        if layer.kind == "Loop"
    }


def within_loops(network: Draft) -> set[int]:
    """The layers before which the network can't be cut, since they repeat together with earlier ones."""
    return {index for loop, start in loop_bodies(network).items() for index in range(start + 1, loop + 1)}


def _segments(network: Draft) -> list[Invocation]:
    """About the square root of as many segments as there could be, which needs the least memory (Chen et al., 2016)."""
    cuts = sorted({*narrow_places(network)} - within_loops(network))
    stride = max(1, isqrt(len(cuts)))
    starts = [0, *cuts[stride - 1 :: stride]]
    return [Invocation(f"segment {n}", *span) for n, span in enumerate(pairwise(starts), 1)]


def narrow_places(network: Draft) -> list[int]:
    """The indices of the weighted layers before which only one learnt activation is still needed."""
    learnt = network.downstream(lambda name: name in network.state_dict and network.state_dict[name].dtype.floating)
    last_use = {tensor: index for index, layer in enumerate(network.layers) for tensor in layer.inputs}
    live: set[str] = set()
    places: list[int] = []
    weighted_since = False
    for index, layer in enumerate(network.layers):
        if len(live) == 1 and weighted_since and (layer.kind in _WEIGHTED or len(network.consumers(*live)) > 1):
            places.append(index)
            weighted_since = False
        weighted_since |= layer.kind in _WEIGHTED
        live -= {tensor for tensor in layer.inputs if last_use[tensor] == index}
        live |= {tensor for tensor in layer.outputs if tensor in learnt and tensor in last_use}
    return places
