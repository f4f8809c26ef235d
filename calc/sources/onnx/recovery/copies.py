"""Copies and casts that change no value, so that the export left them out."""

from collections.abc import Iterator
from dataclasses import replace

from calc.network.layers import VIEWS, Layer, Origin
from calc.network.patterns import find, match
from calc.sources.onnx.recovery.export import Export


def restore_copies(network: Export) -> None:
    _restore_contiguous(network)
    _restore_upcast(network)
    _restore_second_centring(network)
    _restore_wide_softmax(network)
    _restore_padding(network)


def packed_projections(network: Export) -> Iterator[Layer]:
    """The views from which nn.MultiheadAttention unpacks its query, key and value."""
    for layer in network.of_kind("Select"):
        tensor = network.source(layer.inputs[0], through=frozenset({"Contiguous"}))
        if found := match(network, tensor, "Squeeze(Transpose(Unsqueeze(x)))"):
            yield found.layers[0]


def _restore_padding(network: Export) -> None:
    """PyTorch's convolutions pad both ends alike. Other padding was a copy that the exporter folded into them."""
    replacements = {}
    for layer in network.of_kind("Conv") if network.graph.producer == "pytorch" else ():
        pads = layer.attributes.get("pads", ())
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        if before != after or "".join(layer.origin.arguments[:1]).startswith(("pad", "constant_pad")):
            pad = _after(network, layer, layer.inputs[0], "ZeroPad")
            pad.attributes = {"added": tuple(map(sum, zip(before, after, strict=True)))}
            replacements[layer] = [pad, replace(layer, inputs=(pad.output, *layer.inputs[1:]))]
    network.rewrite(replacements)


def _restore_contiguous(network: Export) -> None:
    views: dict[Layer, None] = {}
    for layer in network.layers:
        if layer.origin.function == "_unsafe_view":  # that clone is Reshape's own copy
            continue
        # The dynamo exporter's metadata still names the clone that a call read.
        for argument, tensor in zip(layer.origin.arguments, layer.inputs, strict=False):
            view = network.producer(tensor, *VIEWS) if argument.startswith("clone") else None
            if view and view.origin != layer.origin and len(view.outputs) == 1:
                views[view] = None
    views |= dict.fromkeys(packed_projections(network))
    network.append({view: [_after(network, view, view.output, "Contiguous")] for view in views})


def _restore_upcast(network: Export) -> None:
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


def _restore_second_centring(network: Export) -> None:
    """A norm written by hand has `x - mean` twice, for the variance and for the result. Exporters merge the two."""
    replacements = {}
    for found in find(network, "Div(Sub(x, mean), Sqrt(Add(ReduceMean(Pow(Sub(x, mean), _)), _)))"):
        quotient, first = found.layers[0], found.first("Sub")
        if len(network.consumers(first.output)) > 1:
            second = replace(first, outputs=(network.variant(first.output, "again"),), origin=quotient.origin)
            replacements[quotient] = [second, replace(quotient, inputs=(second.output, quotient.inputs[1]))]
    network.rewrite(replacements)


def _restore_wide_softmax(network: Export) -> None:
    """`softmax(x, dtype=torch.float32).to(x.dtype)`"""
    additions = {}
    for layer in network.of_kind("Softmax"):
        if layer.origin.asks_float32 or ".float()" in layer.origin.line or layer.output in network.recast:
            layer.attributes = {**layer.attributes, "in_float32": True}
            additions[layer] = [_after(network, layer, layer.output, "Downcast")]
            additions[layer][0].inputs += layer.inputs
    network.append(additions)


def _after(network: Export, site: Layer, tensor: str, kind: str) -> Layer:
    output, origin = network.variant(tensor, f"{kind} {site.name}"), Origin(statements=site.origin.statements)
    return Layer(f"{site.name}/{kind}", kind, (tensor,), (output,), site.scope, origin=origin)
