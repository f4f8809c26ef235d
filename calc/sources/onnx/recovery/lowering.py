"""The first pass: nodes become layers, and what Python computed on the host falls away."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

from calc.network.layers import NUMBER, Layer, ParameterOrBuffer, shared_scope
from calc.sources.onnx.graph import Node, SizedGraph, Weight
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.kinds import kind_of
from calc.sources.onnx.recovery.scopes import name_of, origin_of, scope_of

# How many of an operator's inputs are data. The rest are axes, bounds and shapes.
_DATA_INPUTS = {
    **dict.fromkeys(("Shape", "Size", "ConstantOfShape", "Range"), 0),
    **dict.fromkeys(
        (
            "Reshape", "Expand", "Squeeze", "Unsqueeze", "Slice", "Split", "Tile", "Pad", "Resize", "Upsample", "Clip",
            "Trilu", "TopK", "CumSum", "Dropout", "OneHot", "CastLike", "SplitToSequence", "SequenceAt", "Select",
            "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2",
            "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp",
        ),
        1,
    ),
}  # fmt: skip
_TAKE_NUMBERS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Where", "And", "Or", "Xor"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)
_ARGUMENTS = {"Slice": ("", "", "axes", "steps"), "Reduce": ("axes",)}
_BUFFER_NAME = re.compile(r"running_(mean|var)$|inv_freq$|mask$|(^|[._])pe$")


def lower(graph: SizedGraph) -> Export:
    stored = {name: _stored(weight, graph) for name, weight in graph.weights.items()}
    on_host = {name for name, each in stored.items() if not each.trainable and prod(each.shape) == 1}
    layers: list[Layer] = []
    same_as: dict[str, str] = {}
    carried = {name for node in graph.nodes if node.name in graph.trip_counts for name in node.attributes["carried"]}
    for position, node in enumerate(graph.nodes):
        if not any(node.outputs):
            continue
        layer = _layer(node, graph, on_host)
        if node.name in graph.trip_counts:
            _describe_loop(layer, node, graph.nodes[position - node.attributes["body_nodes"] : position])
        layer.inputs = tuple(same_as.get(name, name) for name in layer.inputs)
        if node.op in ("Shape", "Size") or _is_arithmetic_on_numbers(layer, graph, on_host):
            on_host.update(node.outputs)
        if layer.output in carried:
            layers.append(replace(layer, kind="Carry"))
        elif layer.kind == "Identity" and (twin := stored.get(node.inputs[0])) and _is_coincidence(layer, twin):
            stored[layer.output] = ParameterOrBuffer(layer.output, twin.shape, twin.dtype, parameter=True)
        elif _changes_nothing(layer, graph):
            same_as[layer.output] = layer.inputs[0]
        else:
            layers.append(layer)
    _mark_statistics(layers, stored)
    _fill_scopes(layers)
    recast = {
        same_as[node.outputs[0]] for node in graph.nodes if node.op == "Cast" and same_as.keys() & node.outputs[:1]
    }
    outputs = tuple(same_as.get(name, name) for name in graph.outputs)
    return Export(graph, layers, stored, outputs, graph=graph, recast=recast)


def _stored(weight: Weight, graph: SizedGraph) -> ParameterOrBuffer:
    """PyTorch writes parameters as initializers and its code's constants as nodes; other exporters mix the two."""
    several = prod(weight.shape) > 1
    from_pytorch = graph.producer == "pytorch"
    learnt = weight.source != "constant" and (several or "." in weight.name) if from_pytorch else several
    parameter = learnt and weight.dtype.floating and not (weight.buffer or _BUFFER_NAME.search(weight.name))
    return ParameterOrBuffer(weight.name, weight.shape, weight.dtype, parameter)


def _layer(node: Node, graph: SizedGraph, on_host: set[str]) -> Layer:
    kind = kind_of(node, graph.opset)
    if kind == "Gather" and node.inputs[1] in on_host and not graph.tensors[node.inputs[1]].shape:
        kind = "Select"
    data = _DATA_INPUTS.get(kind, len(node.inputs))
    inputs = node.inputs[:data]
    if kind in _TAKE_NUMBERS:
        inputs = tuple(NUMBER if name in on_host and _is_single(name, graph) else name for name in inputs)
    scope = scope_of(node)
    origin = origin_of(node, scope)
    return Layer(name_of(node), kind, inputs, node.outputs, scope, node.attributes, node.inputs[data:], origin)


def resolve_arguments(network: Export) -> None:
    """What newer opsets give as an input becomes an attribute, as in the older ones, where its value is known."""
    for layer in network.layers:
        named = _ARGUMENTS.get("Reduce" if layer.kind.startswith("Reduce") else layer.kind, ())
        for attribute, name in zip(named, layer.arguments, strict=False):
            if attribute and name and (value := network.graph.tensors[name].value) is not None:
                layer.attributes = {attribute: tuple(value.ravel().tolist()), **layer.attributes}


def _describe_loop(layer: Layer, node: Node, body: Sequence[Node]) -> None:
    """Its inputs become the body's results, and then all that the body reads from outside: each iteration needs it."""
    made = frozenset(name for each in body for name in each.outputs)
    invariant = (name for each in body for name in each.inputs if name and name not in made)
    layer.inputs = (*node.inputs[-len(node.outputs) :], *dict.fromkeys(invariant))
    layer.attributes = {"node": node.name, "body": made, "carried": node.attributes["carried"]}


def _is_single(tensor: str, graph: SizedGraph) -> bool:
    return prod(graph.tensors[tensor].shape) == 1


def _is_arithmetic_on_numbers(layer: Layer, graph: SizedGraph, on_host: set[str]) -> bool:
    if layer.kind in ("Range", "ConstantOfShape", "Expand", "Tile"):  # their size follows from a value
        return layer.kind == "ConstantOfShape" and not graph.tensors[layer.output].shape
    return bool(layer.inputs) and all(name == NUMBER or name in on_host for name in layer.inputs)


def _is_coincidence(identity: Layer, twin: ParameterOrBuffer) -> bool:
    """The older exporter writes equal parameters once. Two nameless matrices are equal only by being the same one."""
    return twin.parameter and (len(twin.shape) < 2 or not identity.output.startswith("onnx::"))


def _fill_scopes(layers: list[Layer]) -> None:
    """A node that an exporter's optimiser made has no scope. It ran in the module that its neighbours share."""
    known = [index for index, layer in enumerate(layers) if layer.origin.name or "/" in layer.name]
    for before, after in pairwise(known):
        for layer in layers[before + 1 : after]:
            layer.scope = shared_scope(layers[before].scope, layers[after].scope)


def _changes_nothing(layer: Layer, graph: SizedGraph) -> bool:
    if layer.kind in ("Cast", "CastLike"):
        return graph.tensors[layer.inputs[0]].dtype == graph.tensors[layer.output].dtype
    return layer.kind == "Identity"


def _mark_statistics(layers: list[Layer], stored: dict[str, ParameterOrBuffer]) -> None:
    for layer in layers:
        for name in layer.inputs[3:] if layer.kind == "BatchNormalization" else ():
            if each := stored.get(name):
                stored[name] = replace(each, parameter=False)
