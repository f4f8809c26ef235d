"""Which nodes the rules may take at their word. Any other is opaque: it allocates its outputs, and that is all."""

from functools import lru_cache

from onnx import defs

from calc.network.layers import OPAQUE
from calc.sources.onnx.graph import Node

LEAST_INPUTS = {"FusedMatMul": 2, "FusedConv": 2}  # of ONNX Runtime's own operators; the others' rules read one

_Type = defs.OpSchema.AttrType
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
_PYTHON_TYPES = {_Type.INT: int, _Type.INTS: tuple, _Type.STRING: str}


def kind_of(node: Node, opset: int) -> str:
    if node.domain not in ("", "com.microsoft"):
        return OPAQUE + node.op
    if "body_nodes" in node.attributes and node.op in ("Loop", "Scan"):  # the walk has checked it
        return "Loop"
    schema = _schema(node.op, opset)
    if schema is None or (node.domain and node.op == "Attention"):
        least = LEAST_INPUTS.get(node.op, 1)
        sound = len(node.inputs) >= least and all(node.inputs[:least])
    else:
        sound = _follows(node, schema)
    return node.op if sound and any(node.outputs) else OPAQUE + node.op


@lru_cache(maxsize=1024)
def _schema(op: str, opset: int) -> defs.OpSchema | None:
    if not defs.has(op):
        return None
    opset = max(1, min(opset, defs.onnx_opset_version()))
    return defs.get_schema(op, opset) if defs.has(op, opset) else defs.get_schema(op)


def _follows(node: Node, schema: defs.OpSchema) -> bool:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return False
    if not all(node.inputs):
        optional = {index for index, each in enumerate(schema.inputs) if each.option == _OPTIONAL}
        if not all(name or index in optional for index, name in enumerate(node.inputs)):
            return False
    declared = schema.attributes if node.attributes else {}
    return all(
        isinstance(value, _PYTHON_TYPES.get(declared[name].type, object))
        for name, value in node.attributes.items()
        if name in declared
    )
