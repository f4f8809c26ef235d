"""Which call of which module each layer runs in."""

from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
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
    chains: list[tuple[tuple[str, int], ...]] = []  # for each layer: each module around it, and where that call began
    chain: tuple[tuple[str, int], ...] = ()
    scope: tuple[str, ...] = ()
    for index, layer in enumerate(layers):
        shared = len(scope if layer.scope == scope else shared_scope(scope, layer.scope))
        if layer.origin.statements:
            again = (
                depth for depth, (_, first) in enumerate(chain[:shared]) if _starts_again(layers, first, index, depth)
            )
            shared = next(again, shared)
        scope = layer.scope
        chains.append(chain := (*chain[:shared], *zip(scope[shared:], repeat(index))))
    ends = {chain: stop for stop, chain in enumerate(chains, 1)}
    stops = {call: stop for chain, stop in sorted(ends.items(), key=itemgetter(1)) for call in enumerate(chain)}
    running = {chain: tuple(Invocation(*call, stops[at, call]) for at, call in enumerate(chain)) for chain in ends}
    return [*map(running.__getitem__, chains)]


def _starts_again(layers: Sequence[Layer], first: int, index: int, depth: int) -> bool:
    """A module that is called twice in a row keeps its name, but comes back to its first line."""
    opening, before, now = (layers[each].origin.statements[depth + 1 :] for each in (first, index - 1, index))
    return now == opening and layers[index].scope == layers[first].scope and bool(before) and before[0] != now[0]
