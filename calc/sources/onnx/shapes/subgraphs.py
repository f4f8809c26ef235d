"""Check an If, a Loop or a Scan against its definition before its subgraph runs."""

from typing import Any

from numpy.typing import NDArray

from calc.sources.onnx.program import Body, BoundNode
from calc.sources.onnx.shapes.rules.call import Mismatch


def subgraph(step: BoundNode, attribute: str, inputs: int, outputs: int) -> Body:
    """The subgraph in an attribute, which must take and return so many tensors."""
    if (body := step.bodies.get(attribute)) is None:
        raise Mismatch(f"lacks its subgraph {attribute!r}")
    # Before IR version 4, a graph's initializers follow its inputs in the same list.
    if len(body.inputs) < inputs or not all(name in body.weights for name in body.inputs[inputs:]):
        raise Mismatch(f"has a subgraph {attribute!r} with {len(body.inputs)} inputs, not {inputs}")
    if len(body.outputs) != outputs:
        raise Mismatch(f"has a subgraph {attribute!r} with {len(body.outputs)} outputs, not {outputs}")
    return body


def only_element(value: NDArray[Any], role: str) -> Any:
    if value.size != 1:
        raise Mismatch(f"needs one element as its {role}, not {value.size}")
    return value.item()
