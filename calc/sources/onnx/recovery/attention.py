"""Exporters spell attention out as MatMul, Softmax, MatMul. The fused kernel keeps no square matrix."""

from dataclasses import replace

from calc.core.notes import Note
from calc.core.text import counted
from calc.network.attention import SpeltOut, before_repetition, spelt_out_attentions
from calc.network.layers import NUMBER, Layer
from calc.network.patterns import match
from calc.sources.onnx.recovery.export import Export


def recover_attention(network: Export, asked: str | None) -> None:
    spelt_out = spelt_out_attentions(network)
    fused = [each for each in spelt_out if asked == "fused" or each.was_fused(network)]
    if fused:
        varying = network.downstream(lambda name: name in network.graph.inputs or _is_parameter(network, name))
        network.rewrite({each.mix: _as_one_call(network, each, varying) for each in fused})
        _rebuild_merged_masks(network)
    calls = network.of_kind("Attention")
    for layer in calls:
        layer.attributes = {**layer.attributes, "eager": asked == "eager"}
    if asked and (calls or spelt_out):
        network.notes.append(Note(f"As asked, attention is {asked}.", setting="attention"))
    elif calls:
        text = (
            f"Attention runs fused (scaled_dot_product_attention) in {counted(len(calls), 'layer')}, as the file shows."
        )
        network.notes.append(Note(text, setting="attention"))
    if not asked and (eager := len(spelt_out) - len(fused)):
        text = f"Attention runs step by step in {counted(eager, 'layer')}, as written. Fused needs less."
        network.notes.append(Note(text, guess=network.graph.producer != "pytorch", setting="attention"))


def _rebuild_merged_masks(network: Export) -> None:
    """A mask that each layer builds anew from a shared bias is written once, in the first layer's module."""
    first_of: dict[Layer, Layer] = {}
    replacements = {}
    for layer in network.of_kind("Attention"):
        built = network.producer(layer.inputs[3], "Where") if len(layer.inputs) > 3 else None
        if built and built.scope and first_of.setdefault(built, layer).scope == built.scope:
            own, packed = (network.variant(built.output, f"{label} {layer.name}") for label in ("for", "packed for"))
            replacements[layer] = [
                replace(built, name=f"{layer.name}/Mask", outputs=(own,), scope=layer.scope),
                Layer(f"{layer.name}/Contiguous", "Contiguous", (own,), (packed,), layer.scope),
                replace(layer, inputs=(*layer.inputs[:3], packed)),
            ]
    network.rewrite(replacements)


def _is_parameter(network: Export, tensor: str) -> bool:
    return tensor in network.state_dict and network.state_dict[tensor].trainable


def _as_one_call(network: Export, attention: SpeltOut, varying: set[str]) -> list[Layer]:
    query, transposed_key = (_unscaled(network, operand) for operand in attention.scores.inputs)
    key, layers = _untransposed(network, transposed_key, attention.mix)
    value, mask = attention.mix.inputs[1], attention.mask
    if boolean := match(network, mask, "Where(x, _, _)"):
        mask = boolean.tensors["x"]
    causal = mask != NUMBER and mask not in varying
    if mask not in varying:
        # A mask that depends on nothing but the sizes is the export's spelling of is_causal, and without a mask
        # the kernel shares keys among a group of queries by itself.
        mask, key, value = NUMBER, before_repetition(network, key), before_repetition(network, value)
    name = f"{attention.softmax.name.rpartition('/')[0] or attention.softmax.name}/Attention"
    inputs, attributes = (query, key, value, mask), {"is_causal": causal}
    return [*layers, replace(attention.mix, name=name, kind="Attention", inputs=inputs, attributes=attributes)]


def _unscaled(network: Export, tensor: str) -> str:
    found = match(network, tensor, "Mul(x, _)")
    return found.tensors["x"] if found else tensor


def _untransposed(network: Export, tensor: str, site: Layer) -> tuple[str, list[Layer]]:
    rank = len(network.shape(tensor))
    found = match(network, tensor, "Reshape(Transpose(Reshape(x)))")
    if found and found.layers[0].origin.function == "scaled_dot_product_attention":
        return found.tensors["x"], []
    order = tuple(range(rank))
    if (transpose := network.producer(tensor, "Transpose")) and "perm" in transpose.attributes:
        tensor, order = transpose.inputs[0], transpose.attributes["perm"]
    order = (*order[:-2], *order[:-3:-1])
    if order == tuple(range(rank)):
        return tensor, []
    key = network.variant(site.output, "key")
    return key, [Layer(f"{site.name}/Key", "Transpose", (tensor,), (key,), site.scope, {"perm": order})]
