"""Find the repeated blocks, which checkpointing and sharding treat as units."""

import re
from collections import defaultdict
from itertools import pairwise
from math import isqrt

from calc.layers.calls import Invocation, invocations
from calc.layers.network import CONVOLUTIONS, VIEWS, Network

_WEIGHTED = (*CONVOLUTIONS, "Linear", "LSTM", "GRU", "RNN")
_NUMBERED = re.compile(r"\d[a-z]?$")


def repeated_blocks(network: Network) -> list[Invocation]:
    """From the modules' names where they tell, else from the places where the graph narrows to one tensor."""
    named = named_blocks(network)
    return named if len(named) > 1 else _segments(network)


def named_blocks(network: Network) -> list[Invocation]:
    """The outermost numbered modules with several weighted modules that are not mostly a row of like blocks."""
    weighted: dict[Invocation, set[str]] = defaultdict(set)
    kinds: dict[Invocation, set[str]] = defaultdict(set)
    chains = [[call for call in calls if _NUMBERED.search(call.module)] for calls in invocations(network.layers)]
    for layer, chain in zip(network.layers, chains, strict=True):
        for call in chain:
            if layer.kind in _WEIGHTED:
                weighted[call].add(layer.module)
            if layer.kind not in VIEWS:
                kinds[call].add(layer.kind)
    inner: dict[Invocation | None, dict[Invocation, None]] = defaultdict(dict)
    for chain in chains:
        candidates = [call for call in chain if len(weighted[call]) > 1]
        for outer, call in zip([None, *candidates], candidates, strict=False):
            inner[outer][call] = None

    def blocks_in(call: Invocation) -> list[Invocation]:
        alike = len({frozenset(kinds[each]) for each in inner[call]}) < len(inner[call])
        is_row = alike and 2 * sum(len(weighted[each]) for each in inner[call]) > len(weighted[call])
        return [block for each in inner[call] for block in blocks_in(each)] if is_row else [call]

    return [block for call in inner[None] for block in blocks_in(call)]


def _segments(network: Network) -> list[Invocation]:
    """About the square root of as many segments as there could be, which needs the least memory (Chen et al., 2016)."""
    cuts = narrow_places(network)
    stride = max(1, isqrt(len(cuts)))
    starts = [0, *cuts[stride - 1 :: stride]]
    return [Invocation(f"segment {n}", *span) for n, span in enumerate(pairwise(starts), 1)]


def narrow_places(network: Network) -> list[int]:
    """The indices of the weighted layers before which only one learnt activation is still needed."""
    learnt = network.downstream(lambda name: name in network.stored and network.stored[name].dtype.floating)
    last_use = {tensor: index for index, layer in enumerate(network.layers) for tensor in layer.inputs}
    live: set[str] = set()
    places: list[int] = []
    weighted_since = False
    for index, layer in enumerate(network.layers):
        starts_block = layer.kind in _WEIGHTED or any(len(network.consumers(name)) > 1 for name in live)
        if len(live) == 1 and weighted_since and starts_block:
            places.append(index)
            weighted_since = False
        weighted_since |= layer.kind in _WEIGHTED
        live -= {tensor for tensor in layer.inputs if last_use[tensor] == index}
        live |= {tensor for tensor in layer.outputs if tensor in learnt and tensor in last_use}
    return places
