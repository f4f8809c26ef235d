"""Exporters spell attention out as MatMul, Softmax, MatMul. The fused kernel keeps no square matrix."""

from dataclasses import dataclass, replace

from calc.layers.network import NUMBER, Layer, Network
from calc.layers.patterns import match
from calc.notes import Note
from calc.text import counted

_BETWEEN_PRODUCTS = ("Add", "Mul", "Div", "Where", "Cast", "Downcast", "Reshape", "Dropout")
_LONGEST_CHAIN = 8  # layers on either side of the softmax: a scale, a bias, a mask, casts and reshapes


@dataclass(frozen=True)
class SpeltOut:
    """One attention, as its layers."""

    scores: Layer
    softmax: Layer
    mix: Layer
    mask: str

    def was_fused(self, network: Network) -> bool:
        """Both exporters write the fused call with the query and the key each scaled first."""
        if self.softmax.origin.function:
            return self.softmax.origin.function == "scaled_dot_product_attention"
        return all(match(network, operand, "Mul(x, _)") for operand in self.scores.inputs)


def spelt_out_attentions(network: Network) -> list[SpeltOut]:
    found = []
    for softmax in network.of_kind("Softmax"):
        before, mix = _scores(network, softmax.inputs[0], _LONGEST_CHAIN), _mix(network, softmax)
        if before and mix:
            found.append(SpeltOut(before[0], softmax, mix, before[1]))
    return found


def recover_attention(network: Network, asked: str | None) -> None:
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
        network.notes.append(Note(text, guess=network.graph.model.producer != "pytorch", setting="attention"))


def before_repetition(network: Network, tensor: str) -> str:
    """Keys or values as they were before each head was repeated for its group of queries."""
    found = match(network, tensor, "Reshape(Expand(Unsqueeze(x)))")
    return found.tensors["x"] if found else tensor


def _rebuild_merged_masks(network: Network) -> None:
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


def _is_parameter(network: Network, tensor: str) -> bool:
    return tensor in network.stored and network.stored[tensor].trainable


def _scores(network: Network, tensor: str, steps: int) -> tuple[Layer, str] | None:
    """The product of queries and keys that a tensor comes from, and the mask applied on the way."""
    if product := network.producer(tensor, "MatMul"):
        return product, NUMBER
    layer = network.producer(tensor, *_BETWEEN_PRODUCTS)
    for operand in layer.inputs if layer and steps else ():
        if layer and _feeds_only(network, operand) and (found := _scores(network, operand, steps - 1)):
            return found[0], next((other for other in layer.inputs if other not in (operand, NUMBER)), found[1])
    return None


def _feeds_only(network: Network, tensor: str) -> bool:
    """One layer computes on it. A Downcast may also read its type."""
    return sum(layer.inputs[0] == tensor or layer.kind != "Downcast" for layer in network.consumers(tensor)) == 1


def _mix(network: Network, softmax: Layer) -> Layer | None:
    """The product of the probabilities and the values."""
    tensor = softmax.output
    for _ in range(_LONGEST_CHAIN):
        followers = [layer for layer in network.consumers(tensor) if layer.kind != "IsNaN"]
        if len(followers) != 1 or tensor in network.outputs:
            break
        if followers[0].kind == "MatMul" and followers[0].inputs[0] == tensor:
            return followers[0]
        if followers[0].kind not in _BETWEEN_PRODUCTS:
            break
        tensor = followers[0].output
    return None


def _as_one_call(network: Network, attention: SpeltOut, varying: set[str]) -> list[Layer]:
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


def _unscaled(network: Network, tensor: str) -> str:
    found = match(network, tensor, "Mul(x, _)")
    return found.tensors["x"] if found else tensor


def _untransposed(network: Network, tensor: str, site: Layer) -> tuple[str, list[Layer]]:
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
