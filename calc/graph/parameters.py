"""Find the weights that a file holds in unusual ways, and those that may be copies of each other."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from onnx import GraphProto

from calc.graph.element_types import element_type
from calc.graph.model import Input, Node, TensorInfo, Weight
from calc.graph.program import Body
from calc.graph.stored import checked_shape

Consumers = Mapping[str, Sequence[Node]]

_WEIGHT_SLOTS = {
    "BatchNormalization": (1, 2, 3, 4),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "InstanceNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3)),
    **dict.fromkeys(("MatMul", "PRelu"), (1,)),
}
_PARAMETER_NAME = re.compile(
    r"[._](weight|bias|running_mean|running_var)(_[a-z0-9_]+)?$|^onnx::(Conv|MatMul|LSTM|GRU)_"
)
_BUFFER_IN_SIGNATURE = re.compile(r": BUFFER target='([^'\n]*)'")


def recorded_buffers(graph: GraphProto) -> set[str]:
    """The dynamo exporter lists the model's parameters and buffers."""
    signatures = (str(each.value) for each in graph.metadata_props if "graph_signature" in str(each.key))
    return {name for signature in signatures for name in _BUFFER_IN_SIGNATURE.findall(signature)}


def adopt_stand_ins(main: Body, listed: Sequence[Input], consumers: Consumers) -> tuple[Input, ...]:
    """Add to the weights what stands for one in a file that was saved without them. Returns the real inputs."""
    _adopt_filled(main, consumers)
    fixed = {
        each.name: TensorInfo(tuple(map(int, each.axes)), each.dtype)
        for each in listed[1:]
        if each.dtype.floating and all(isinstance(axis, int) for axis in each.axes)
    }
    if not any(_PARAMETER_NAME.search(name) and _fills_weight_slot(name, consumers) for name in fixed):
        return tuple(listed)
    for name, info in fixed.items():  # torch.onnx.export(export_params=False) lists them after the real inputs
        if "." in name or _PARAMETER_NAME.search(name) or _fills_weight_slot(name, consumers) or name.endswith("token"):
            main.add_weight(Weight(name, info.shape, info.dtype, source="input"), info)
    return tuple(each for each in listed if each.name not in main.weights)


def _adopt_filled(main: Body, consumers: Consumers) -> None:
    """ONNX's own light models have a ConstantOfShape in place of each weight."""
    filled = {}
    for node, _, _ in main.steps:
        if node.op == "ConstantOfShape" and len(node.inputs) == len(node.outputs) == 1:
            extents = main.stored.get(node.inputs[0])
            dtype = element_type(node.attributes.get("value_type", 1))
            if dtype.floating and extents and extents.value is not None and not extents.dtype.floating:
                name = node.outputs[0]
                filled[name] = TensorInfo(checked_shape(tuple(extents.value.ravel().tolist()), name), dtype)
    if any(len(info.shape) > 1 and _fills_weight_slot(name, consumers) for name, info in filled.items()):
        main.steps = [step for step in main.steps if filled.keys().isdisjoint(step.node.outputs)]
        for name, info in filled.items():
            main.add_weight(Weight(name, info.shape, info.dtype, source="filled"), info)


def _fills_weight_slot(name: str, consumers: Consumers) -> bool:
    return any(node.inputs.index(name) in _WEIGHT_SLOTS.get(node.op, ()) for node in consumers.get(name, ()))


def possibly_tied(
    bodies: Sequence[Body], matrices: Collection[str], consumers: Consumers
) -> Iterator[tuple[Body, str]]:
    """Embedding tables, and the matrices that have the shape of one or of its transpose."""
    stored = [(body, name) for body in bodies for name in body.weights if name in matrices]
    tables = {
        body.weights[name].shape
        for body, name in stored
        if any(node.op in ("Gather", "EmbedLayerNormalization") for node in consumers.get(name, ()))
    }
    tables |= {shape[::-1] for shape in tables}
    return ((body, name) for body, name in stored if body.weights[name].shape in tables)
