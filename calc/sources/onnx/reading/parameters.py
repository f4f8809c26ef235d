"""Find the weights that a file holds in unusual ways, and those that may be copies of each other."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from onnx import GraphProto

from calc.core.errors import Error
from calc.network.shapes import Input, TensorInfo
from calc.sources.onnx.element_types import element_type
from calc.sources.onnx.graph import Node, Weight
from calc.sources.onnx.program import Body
from calc.sources.onnx.reading.stored_tensors import checked_shape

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
_OWN_PARAMETER_NAME = re.compile(r"(token|pos\w*_embed\w*|weight|bias)$")  # of the outermost module: they have no path


def check_weights_declared(graph: GraphProto) -> None:
    """With export_params=False the dynamo exporter writes nothing of the weights but their names."""
    if parameters := recorded_names(graph, "PARAMETER"):
        parameters -= {each.name for each in graph.input}
    if parameters and not graph.initializer and any(not parameters.isdisjoint(node.input) for node in graph.node):
        raise Error(
            "The file names its weights but gives no shapes for them, as the dynamo exporter does with "
            "export_params=False. Export it without that option: the .onnx.data file can stay behind."
        )


def recorded_names(graph: GraphProto, kind: str) -> set[str]:
    """The dynamo exporter lists the model's parameters and buffers."""
    signatures = (str(each.value) for each in graph.metadata_props if "graph_signature" in str(each.key))
    return {name for signature in signatures for name in re.findall(rf": {kind} target='([^'\n]*)'", signature)}


def adopt_stand_ins(main: Body, listed: Sequence[Input], consumers: Consumers, from_pytorch: bool) -> tuple[Input, ...]:
    """Add to the weights what stands for one in a file that was saved without them. Returns the real inputs."""
    _adopt_filled(main, consumers)
    for each in _parameters_among(
        listed, consumers, from_pytorch and not any(w.initializer for w in main.weights.values())
    ):
        info = TensorInfo(tuple(map(int, each.axes)), each.dtype)
        main.add_weight(Weight(each.name, info.shape, info.dtype, source="input"), info)
    return tuple(each for each in listed if each.name not in main.weights)


def _parameters_among(listed: Sequence[Input], consumers: Consumers, stores_none: bool) -> list[Input]:
    """torch.onnx.export(export_params=False) lists them after the real inputs, each with a fixed shape."""
    fixed = [each for each in listed[1:] if each.dtype.floating and _is_fixed(each)]
    in_slots = [each for each in fixed if _fills_weight_slot(each.name, consumers)]
    has_batch = bool(listed) and not _is_fixed(listed[0])
    bare = stores_none and any(has_batch or len(each.axes) == 2 or _is_kernel(each, consumers) for each in in_slots)
    if not bare and not any(_PARAMETER_NAME.search(each.name) for each in in_slots):
        return []
    first = next(
        at
        for at, each in enumerate(fixed)
        if each in in_slots or "." in each.name or _OWN_PARAMETER_NAME.search(each.name) or (bare and has_batch)
    )
    return fixed[first:]


def _is_fixed(each: Input) -> bool:
    return all(isinstance(axis, int) for axis in each.axes)


def _is_kernel(each: Input, consumers: Consumers) -> bool:
    return any(node.op in ("Conv", "ConvTranspose") for node in consumers[each.name])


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
