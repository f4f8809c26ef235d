"""When Python lets go of each tensor: a module's inputs and variables live until it returns, all else until its last
use."""

from calc.network.calls import Running
from calc.network.draft import Draft


def releases(network: Draft, running: Running) -> list[list[str]]:
    """For each layer, the tensors that are dropped once it has run."""
    made_at: dict[str, int] = {}
    last_held: dict[str, int] = {}
    for index, (layer, calls) in enumerate(zip(network.layers, running, strict=True)):
        for tensor in layer.inputs:
            if tensor in network.shapes.cache_inputs:  # a cache drops each old tensor once it has the longer one
                last_held[tensor] = index
            elif tensor in made_at:
                holders = () if network.knows_lifetimes else calls
                received_by = next((call for call in holders if call.start > made_at[tensor]), None)
                last_held[tensor] = max(last_held[tensor], received_by.stop - 1 if received_by else index)
        for tensor in filter(None, layer.outputs):
            made_at[tensor] = last_held[tensor] = index
    for tensor, index in network.variables(running):
        if tensor in last_held:
            last_held[tensor] = max(last_held[tensor], index)
    dropped: list[list[str]] = [[] for _ in network.layers]
    outputs = set(network.outputs)
    for tensor, index in last_held.items():
        if tensor not in outputs:
            dropped[index].append(tensor)
    return dropped
