"""Small graphs with the awkward traits that advice has to cope with."""

from onnx import TensorProto, helper


def _file(nodes, shape, weights):
    stored = [
        TensorProto(name=name, dims=dims, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
        for name, dims in weights.items()
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)] for name, dims in (("x", shape), ("y", None))
    ]
    graph = helper.make_graph(nodes, "graph", *ends, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def needs_multiples_of_32():
    nodes = [
        helper.make_node("Conv", ["x", "down"], ["small"], "down", strides=[32, 32]),
        helper.make_node("ConvTranspose", ["small", "up"], ["large"], "up", strides=[32, 32]),
        helper.make_node("Add", ["x", "large"], ["y"], "skip"),
    ]
    return _file(nodes, ["batch", 3, "height", "width"], {"down": (8, 3, 32, 32), "up": (8, 3, 32, 32)})


def with_layer_named(name):
    return _file([helper.make_node("MatMul", ["x", name], ["y"], name)], ["batch", 64], {name: (64, 32)})


def runs_just_above_multiples_of_32():
    """Its two branches agree where the side leaves a remainder below 8."""
    nodes = [
        helper.make_node("Conv", ["x", "wide"], ["a"], "wide", strides=[32, 32]),
        helper.make_node("Conv", ["x", "narrow"], ["b"], "narrow", strides=[32, 32]),
        helper.make_node("Concat", ["a", "b"], ["y"], "join", axis=1),
    ]
    return _file(nodes, ["batch", 3, "height", "width"], {"wide": (8, 3, 32, 32), "narrow": (8, 3, 8, 8)})
