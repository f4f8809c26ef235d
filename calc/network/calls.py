"""Which call of which module each layer runs in."""

from collections.abc import Sequence
from typing import NamedTuple

from calc.network.layers import Layer, shared_scope


class Invocation(NamedTuple):
    """One call of a module: the layers from `start` up to `stop`."""

    module: str
    start: int
    stop: int


Running = Sequence[tuple[Invocation, ...]]  # for each layer, the module calls that it runs inside, outermost first


def whole(layers: Sequence[Layer]) -> Invocation:
    """The call of the model itself."""
    return Invocation("", 0, len(layers))


def invocations(layers: Sequence[Layer]) -> Running:
    starts: list[tuple[int, ...]] = []
    stops: dict[tuple[int, int], int] = {}
    previous: tuple[str, ...] = ()
    for index, layer in enumerate(layers):
        shared = len(shared_scope(previous, layer.scope))
        if shared and layer.origin.statements:
            firsts = enumerate(starts[-1][:shared])
            shared = next((depth for depth, first in firsts if _starts_again(layers, first, index, depth)), shared)
        starts.append((*(starts[-1][:shared] if starts else ()), *[index] * (len(layer.scope) - shared)))
        stops.update(((depth, start), index + 1) for depth, start in enumerate(starts[-1]))
        previous = layer.scope
    return [
        tuple(Invocation(layer.scope[depth], start, stops[depth, start]) for depth, start in enumerate(begun))
        for layer, begun in zip(layers, starts, strict=True)
    ]


def _starts_again(layers: Sequence[Layer], first: int, index: int, depth: int) -> bool:
    """A module that is called twice in a row keeps its name, but comes back to its first line."""
    opening, before, now = (layers[each].origin.statements[depth + 1 :] for each in (first, index - 1, index))
    return now == opening and layers[index].scope == layers[first].scope and bool(before) and before[0] != now[0]
