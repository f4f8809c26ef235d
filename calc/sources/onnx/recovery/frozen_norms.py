"""FrozenBatchNorm2d: a scale and a shift that are buffers, so that backward needs nothing of its input."""

from math import prod

from calc.core.notes import Note
from calc.core.text import counted
from calc.network.layers import CONVOLUTIONS, Layer
from calc.network.patterns import Match, find
from calc.sources.onnx.recovery.export import Export


def freeze_norms(network: Export) -> None:
    found = frozen_norms(network)
    for norm in found:
        network.freeze(_ingredients(network, norm.tensors["scale"]) | _ingredients(network, norm.tensors["shift"]))
    if found:
        network.notes.append(Note(f"BatchNorm is frozen in {counted(len(found), 'layer')}, as the file shows."))


def frozen_norms(network: Export) -> list[Match[Layer]]:
    if network.graph.producer != "pytorch":  # other exporters spell a BatchNorm that learns this way
        return []
    return [
        norm
        for norm in find(network, "Add(Mul(x, scale), shift)")
        if (convolution := network.producer(norm.tensors["x"], *CONVOLUTIONS))
        and all(_is_derived(network, norm.tensors[name], convolution) for name in ("scale", "shift"))
    ]


def _is_derived(network: Export, tensor: str, convolution: Layer) -> bool:
    """One value for each channel, computed from the statistics: in the graph, or by the exporter, which renames it."""
    if prod(network.shape(tensor)) != network.shape(convolution.output)[1]:
        return False
    if tensor in network.state_dict:
        return not tensor.endswith(("weight", "bias", "gamma", "beta"))
    return any(name.endswith("running_var") for name in _ingredients(network, tensor))


def _ingredients(network: Export, tensor: str, depth: int = 8) -> set[str]:
    """The stored tensors that a short formula makes it from."""
    layer = network.producer(tensor)
    if layer is None or not depth or layer.kind in CONVOLUTIONS:
        return {tensor} & network.state_dict.keys()
    return set().union(*(_ingredients(network, name, depth - 1) for name in layer.inputs))
