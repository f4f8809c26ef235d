"""Shapes from the libraries: onnx for the standard operators, onnx-shape-inference for ONNX Runtime's own."""

from functools import cache
from typing import Any

import onnx
from onnx import NodeProto, helper, numpy_helper

from calc.core.units import format_shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import CODES, element_type
from calc.sources.onnx.shapes.rules.call import Mismatch, NodeCall, Unknown


def from_libraries(call: NodeCall) -> list[TensorInfo]:
    node = anonymous_node(call)
    found = _from_onnx(call, node) or _from_registry(call, node)
    if found is None:
        known = onnx.defs.has(call.node.op, call.node.domain) or _registry().has(call.node.domain, call.node.op)
        raise Unknown("has a size that the file leaves open" if known else "is an operator that is not known")
    return found


def anonymous_node(call: NodeCall) -> NodeProto:
    """The node with its inputs named i0, i1, ... and its outputs o0, o1, ..."""
    return NodeProto(
        op_type=call.node.op,
        domain=call.node.domain,
        input=[f"i{position}" if tensor else "" for position, tensor in enumerate(call.inputs)],
        output=[f"o{position}" if name else "" for position, name in enumerate(call.node.outputs)],
        attribute=call.operation.proto.attribute,
    )


def _from_onnx(call: NodeCall, node: NodeProto) -> list[TensorInfo] | None:
    given = {name: tensor for name, tensor in zip(node.input, call.inputs, strict=True) if tensor}
    types = {name: helper.make_tensor_type_proto(CODES[each.dtype], each.shape) for name, each in given.items()}
    values = {name: numpy_helper.from_array(each.value) for name, each in given.items() if each.value is not None}
    opset = call.operation.opset
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        imports = [helper.make_opsetid(node.domain, opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=imports)
    except onnx.shape_inference.InferenceError as error:
        if "ShapeInferenceError" in str(error) and all(each.dtype.floating for each in given.values()):
            shapes = " and ".join(format_shape(each.shape) for each in given.values())
            raise Mismatch(f"can't run on {shapes}") from None
        return None
    except Exception:  # a schema that is missing or not met, in whichever way the C++ reports it
        return None
    found = []
    for name in node.output:
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        extents = tensor.shape.dim
        if name and not (tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in extents)):
            return None
        found.append(TensorInfo(tuple(axis.dim_value for axis in extents), element_type(tensor.elem_type or 1)))
    return found


@cache
def _registry() -> Any:
    import onnx_shape_inference  # it brings in SymPy, which takes half a second and most files never need

    onnx_shape_inference.registry.collect()
    return onnx_shape_inference.registry


def _from_registry(call: NodeCall, proto: NodeProto) -> list[TensorInfo] | None:
    infer = _registry().get(proto.domain, proto.op_type, call.operation.opset)
    if infer is None:
        return None
    import onnx_ir as ir
    from onnx_shape_inference import ShapeInferenceContext

    def value(name: str, tensor: TensorInfo) -> ir.Value:
        kind = ir.TensorType(ir.DataType(CODES[tensor.dtype]))
        constant = None if tensor.value is None else ir.Tensor(tensor.value)
        return ir.Value(name=name, shape=ir.Shape(tensor.shape), type=kind, const_value=constant)

    try:
        inputs = [value(name, each) if each else None for name, each in zip(proto.input, call.inputs, strict=True)]
        attributes = [ir.serde.deserialize_attribute(each) for each in proto.attribute]
        outputs = [ir.Value(name=name) for name in proto.output]
        node = ir.Node(proto.domain, proto.op_type, inputs, attributes, outputs=outputs)
        infer(ShapeInferenceContext({proto.domain: call.operation.opset}, policy="override"), node)
    except Exception:  # an alpha library, on input that nobody has checked
        return None
    found = []
    for output in outputs:
        if not output.name:
            found.append(call.like(()))
        elif output.shape is None or output.dtype is None or not output.shape.is_static():
            return None
        else:
            found.append(TensorInfo(tuple(output.shape.numpy()), element_type(output.dtype.value)))
    return found
