"""The outputs of one node, from its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.limits import HIGHEST_RANK, MOST_ELEMENTS
from calc.sources.onnx.shapes.constant_folding import with_values
from calc.sources.onnx.shapes.rules import RULES, Mismatch, NodeCall
from calc.sources.onnx.shapes.rules.libraries import from_libraries


def infer(call: NodeCall) -> Sequence[TensorInfo]:
    """One tensor for each of the node's outputs. Raises Mismatch or Unknown."""
    node = call.node
    if not node.outputs:
        return ()
    rule = RULES.get(f"{node.domain}.{node.op}" if node.domain else node.op, from_libraries)
    found = rule(call)
    outputs = [found] if isinstance(found, TensorInfo) else found[: len(node.outputs)]
    if len(outputs) < len(node.outputs):
        raise Mismatch("has more outputs than its operator gives")
    for output in outputs:
        check_possible(output)
    if not node.domain:
        outputs = with_values(call, outputs)
    if call.bound or not call.exact:
        return [replace(output, exact=False) for output in outputs]
    return outputs


def check_possible(tensor: TensorInfo) -> None:
    shape = tensor.shape
    if len(shape) > HIGHEST_RANK:
        raise Mismatch(f"would make a tensor with {len(shape)} axes")
    if not all(type(extent) is int and 0 <= extent <= MOST_ELEMENTS for extent in shape) or prod(shape) > MOST_ELEMENTS:
        raise Mismatch(f"would make the impossible shape {format_shape(shape)}")
