"""The dynamo exporter records the line that each module's `forward` was at. Those lines name Python's variables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from calc.layers.calls import Invocation, Running, whole
from calc.layers.network import Layer, Network
from calc.layers.scopes import Statement

Hold = tuple[str, int]  # a tensor, and the last layer to run before a variable lets go of it


def recorded_variables(network: Network, running: Running) -> Iterator[Hold]:
    """A line's results are what it makes and later lines read. Each stays until its variable is assigned anew."""
    layers = network.layers
    if not any(layer.origin.statements for layer in layers):
        return
    last_read = {tensor: index for index, layer in enumerate(layers) for tensor in layer.inputs}
    last_read |= dict.fromkeys(network.outputs, len(layers))
    for call, statements in _statements_by_call(layers, running).items():
        variables: dict[str, str] = {}
        for statement, group in groupby(statements, key=itemgetter(1)):
            if targets := statement.targets:
                indices = [index for index, _ in group]
                made = (tensor for index in indices for tensor in layers[index].outputs if tensor)
                results = [tensor for tensor in made if last_read.get(tensor, 0) > indices[-1]]
                yield from ((variables.pop(name), indices[-1]) for name in targets if name in variables)
                variables.update(zip(targets, results[-len(targets) :], strict=False))
        yield from ((tensor, call.stop - 1) for tensor in variables.values())


def _statements_by_call(layers: Sequence[Layer], running: Running) -> Mapping[Invocation, list[tuple[int, Statement]]]:
    """A layer without a record, such as one that a pass put back, stays on the lines of the layer before it."""
    by_call, model = defaultdict(list), whole(layers)
    statements: tuple[Statement, ...] = ()
    for index, (layer, calls) in enumerate(zip(layers, running, strict=True)):
        statements = layer.origin.statements or statements[: 1 + sum(call.start < index for call in calls)]
        for call, statement in zip((model, *calls), statements, strict=False):
            by_call[call].append((index, statement))
    return by_call
