"""Copies and casts that change no value, so that the export left them out."""

from dataclasses import replace

from calc.layers.network import VIEWS, Layer, Network
from calc.layers.patterns import find, match


def restore_copies(network: Network) -> None:
    _restore_contiguous(network)
    _restore_upcast(network)


def _restore_contiguous(network: Network) -> None:
    views: dict[Layer, None] = {}
    for layer in network.layers:
        # The dynamo exporter's metadata still names the clone that a call read.
        cloned = layer.origin.arguments[:1] and layer.origin.arguments[0].startswith("clone")
        if cloned and layer.inputs and layer.origin.function != "_unsafe_view":  # that is Reshape's own copy
            view = network.producer(layer.inputs[0], *VIEWS)
            if view and view.origin != layer.origin and len(view.outputs) == 1:
                views[view] = None
        # nn.MultiheadAttention unpacks its query, key and value like this.
        elif layer.kind == "Select" and (found := match(network, layer.inputs[0], "Squeeze(Transpose(Unsqueeze(x)))")):
            views[found.layers[0]] = None
    network.append({view: [_after(network, view, view.output, "Contiguous")] for view in views})


def _restore_upcast(network: Network) -> None:
    """An RMSNorm that is written out runs in float32, whatever the model's precision."""
    replacements: dict[Layer, list[Layer]] = {}
    for found in find(network, "Mul(x, Rsqrt(Add(ReduceMean(Pow(x, _)), _)))"):
        x, square, product = found.tensors["x"], found.first("Pow"), found.layers[0]
        upcast = _after(network, square, x, "Upcast")
        wide = network.variant(product.output, "wide")
        replacements[square] = [upcast, replace(square, inputs=(upcast.output, *square.inputs[1:]))]
        replacements[product] = [
            replace(
                product, inputs=tuple(upcast.output if name == x else name for name in product.inputs), outputs=(wide,)
            ),
            Layer(f"{product.name}/Downcast", "Downcast", (wide, x), product.outputs, product.scope),
        ]
    network.rewrite(replacements)


def _after(network: Network, site: Layer, tensor: str, kind: str) -> Layer:
    return Layer(f"{site.name}/{kind}", kind, (tensor,), (network.variant(tensor, f"{kind} {site.name}"),), site.scope)
