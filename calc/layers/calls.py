"""Which call of which module each layer runs in."""

from collections.abc import Sequence
from typing import NamedTuple

from calc.layers.network import Layer
from calc.layers.scopes import shared_scope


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
        starts.append((*(starts[-1][:shared] if starts else ()), *[index] * (len(layer.scope) - shared)))
        stops.update(((depth, start), index + 1) for depth, start in enumerate(starts[-1]))
        previous = layer.scope
    return [
        tuple(Invocation(layer.scope[depth], start, stops[depth, start]) for depth, start in enumerate(begun))
        for layer, begun in zip(layers, starts, strict=True)
    ]
