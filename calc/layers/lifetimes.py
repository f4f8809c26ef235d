"""When Python lets go of each tensor: a module's inputs and variables live until it returns, all else until its last
use."""

from collections.abc import Iterator

from calc.layers.calls import Running, invocations, whole
from calc.layers.in_place import is_function_call
from calc.layers.locals import named_locals
from calc.layers.network import CONVOLUTIONS, NORMALISATIONS, Network
from calc.layers.variables import Hold, recorded_variables

_FUNCTIONS = ("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Mish", "Tanh", "Sigmoid", "Softplus", "Sin")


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
    for tensor, index in (
        *recorded_variables(network, running),
        *_guessed_variables(network, running),
        *_nested_calls(network),
    ):
        if tensor in last_held:
            last_held[tensor] = max(last_held[tensor], index)
    dropped: list[list[str]] = [[] for _ in network.layers]
    outputs = set(network.outputs)
    for tensor, index in last_held.items():
        if tensor not in outputs:
            dropped[index].append(tensor)
    return dropped


def _guessed_variables(network: Network, running: Running) -> Iterator[Hold]:
    position = {layer: index for index, layer in enumerate(network.layers)}
    for tensor, site, depth in named_locals(network):
        call = running[position[site]][depth - 1] if depth else whole(network.layers)
        yield tensor, call.stop - 1


def _nested_calls(network: Network) -> Iterator[Hold]:
    """In `x = torch.tanh(self.conv(x))` the old x lives until the whole line has run."""
    for index, layer in enumerate(network.layers):
        if layer.kind in _FUNCTIONS and not layer.origin.statements and is_function_call(network, layer):
            operand = network.source(layer.inputs[0], through=NORMALISATIONS)
            if inner := network.producer(operand, *CONVOLUTIONS, "Linear"):
                yield inner.inputs[0], index
