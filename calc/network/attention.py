"""Find attention that is written step by step, as MatMul, Softmax, MatMul."""

from dataclasses import dataclass

from calc.network.draft import Draft
from calc.network.layers import NUMBER, Layer
from calc.network.patterns import match

_BETWEEN_PRODUCTS = ("Add", "Mul", "Div", "Where", "Cast", "Downcast", "Reshape", "Dropout")
_LONGEST_CHAIN = 8  # layers on either side of the softmax: a scale, a bias, a mask, casts and reshapes


@dataclass(frozen=True)
class SpeltOut:
    """One attention, as its layers."""

    scores: Layer
    softmax: Layer
    mix: Layer
    mask: str

    def was_fused(self, network: Draft) -> bool:
        """Both exporters write the fused call with the query and the key each scaled first."""
        if self.softmax.origin.function:
            return self.softmax.origin.function == "scaled_dot_product_attention"
        return all(match(network, operand, "Mul(x, _)") for operand in self.scores.inputs)


def spelt_out_attentions(network: Draft) -> list[SpeltOut]:
    found = []
    for softmax in network.of_kind("Softmax"):
        before, mix = _scores(network, softmax.inputs[0], _LONGEST_CHAIN), _mix(network, softmax)
        if before and mix:
            found.append(SpeltOut(before[0], softmax, mix, before[1]))
    return found


def before_repetition(network: Draft, tensor: str) -> str:
    """Keys or values as they were before each head was repeated for its group of queries."""
    found = match(network, tensor, "Reshape(Expand(Unsqueeze(x)))")
    return found.tensors["x"] if found else tensor


def _scores(network: Draft, tensor: str, steps: int) -> tuple[Layer, str] | None:
    """The product of queries and keys that a tensor comes from, and the mask applied on the way."""
    if product := network.producer(tensor, "MatMul"):
        return product, NUMBER
    layer = network.producer(tensor, *_BETWEEN_PRODUCTS)
    for operand in layer.inputs if layer and steps else ():
        if layer and _feeds_only(network, operand) and (found := _scores(network, operand, steps - 1)):
            return found[0], next((other for other in layer.inputs if other not in (operand, NUMBER)), found[1])
    return None


def _feeds_only(network: Draft, tensor: str) -> bool:
    """One layer computes on it. A Downcast may also read its type."""
    return sum(layer.inputs[0] == tensor or layer.kind != "Downcast" for layer in network.consumers(tensor)) == 1


def _mix(network: Draft, softmax: Layer) -> Layer | None:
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
