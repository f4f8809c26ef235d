"""When Python lets go of each tensor: a module's inputs and named locals live until it returns, all else until its
last use."""

from collections.abc import Sequence
from typing import NamedTuple

from calc.layers.locals import named_locals
from calc.layers.network import Layer, Network
from calc.layers.scopes import shared_scope


class Invocation(NamedTuple):
    """One call of a module: the layers from `start` up to `stop`."""

    module: str
    start: int
    stop: int


def invocations(layers: Sequence[Layer]) -> list[tuple[Invocation, ...]]:
    """For each layer, the module calls that it runs inside, outermost first."""
    starts: list[tuple[int, ...]] = []
    stops: dict[tuple[int, int], int] = {}
    previous: tuple[str, ...] = ()
    for index, layer in enumerate(layers):
        shared = len(shared_scope(previous, layer.scope))
        starts.append((*(starts[-1][:shared] if starts else ()), *[index] * (len(layer.scope) - shared)))
        stops.update(((depth, start), index + 1) for depth, start in enumerate(starts[-1]))
        previous = layer.scope
    return [
        tuple(Invocation(layer.scope[depth], start, stops[depth, start]) for depth, start in enumerate(begun))
        for layer, begun in zip(layers, starts, strict=True)
    ]


def releases(network: Network) -> list[list[str]]:
    """For each layer, the tensors that are dropped once it has run."""
    made_at: dict[str, int] = {}
    last_held: dict[str, int] = {}
    running = invocations(network.layers)
    for index, (layer, calls) in enumerate(zip(network.layers, running, strict=True)):
        for tensor in layer.inputs:
            if tensor in network.graph.cache_inputs:  # a cache drops each old tensor once it has the longer one
                last_held[tensor] = index
            elif tensor in made_at:
                received_by = next((call for call in calls if call.start > made_at[tensor]), None)
                last_held[tensor] = max(last_held[tensor], received_by.stop - 1 if received_by else index)
        for tensor in filter(None, layer.outputs):
            made_at[tensor] = last_held[tensor] = index
    position = {layer: index for index, layer in enumerate(network.layers)}
    for tensor, site, depth in named_locals(network):
        if tensor in last_held:
            stop = running[position[site]][depth - 1].stop if depth else len(network.layers)
            last_held[tensor] = max(last_held[tensor], stop - 1)
    dropped: list[list[str]] = [[] for _ in network.layers]
    outputs = set(network.outputs)
    for tensor, index in last_held.items():
        if tensor not in outputs:
            dropped[index].append(tensor)
    return dropped
