"""The dynamo exporter records the line that each module's `forward` was at. Those lines name Python's variables."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from calc.network.calls import Invocation, Running, whole
from calc.network.draft import Hold
from calc.network.layers import Layer, Statement
from calc.sources.onnx.recovery.export import Export

_JOINS_A_LIST = re.compile(r"\b(?:cat|concat|concatenate|[hv]?stack)\(\s*(\w+)\s*[,)]")
_UNSQUEEZE = frozenset({"Unsqueeze"})  # `stack` is exported as these and a Concat


def recorded_variables(network: Export, running: Running) -> Iterator[Hold]:
    """A line's results are what it makes and later lines read. Each stays until its variable is assigned anew."""
    layers = network.layers
    if not any(layer.origin.statements for layer in layers):
        return
    last_read = {tensor: index for index, layer in enumerate(layers) for tensor in layer.inputs}
    last_read |= dict.fromkeys(network.outputs, len(layers))
    for call, statements in _statements_by_call(layers, running).items():
        variables: dict[str, list[str]] = {}  # a tensor each, or a list's
        for statement, group in groupby(statements, key=itemgetter(1)):
            indices = [index for index, _ in group]
            if joined := _JOINS_A_LIST.search(statement.line):
                own = (layers[index] for index in indices if layers[index].module == call.module)
                if last := next((layer for layer in reversed([*own]) if layer.kind == "Concat"), None):
                    variables[joined[1]] = [network.source(tensor, _UNSQUEEZE) for tensor in last.inputs]
            if targets := statement.targets:
                made = (tensor for index in indices for tensor in layers[index].outputs if tensor)
                results = [[tensor] for tensor in made if last_read.get(tensor, 0) > indices[-1]]
                yield from ((tensor, indices[-1]) for name in targets for tensor in variables.pop(name, ()))
                variables.update(zip(targets, results[-len(targets) :], strict=False))
        yield from ((tensor, call.stop - 1) for held in variables.values() for tensor in held)


def _statements_by_call(layers: Sequence[Layer], running: Running) -> Mapping[Invocation, list[tuple[int, Statement]]]:
    """A layer without a record, such as one that a pass put back, stays on the lines of the layer before it."""
    by_call, model = defaultdict(list), whole(layers)
    statements: tuple[Statement, ...] = ()
    for index, (layer, calls) in enumerate(zip(layers, running, strict=True)):
        statements = layer.origin.statements or statements[: 1 + sum(call.start < index for call in calls)]
        for call, statement in zip((model, *calls), statements, strict=False):
            by_call[call].append((index, statement))
    return by_call
