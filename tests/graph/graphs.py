"""Small graphs written as text, and ONNX Runtime as the judge of their shapes."""

import numpy as np
import onnx
import onnx.parser

from calc.graph import load
from calc.runtimes.registry import at_sizes
from calc.scenario import Scenario


def proto(text, opset=18, **weights):
    """`weights` are float initializers, given as shapes, or any arrays."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "custom" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    for name, weight in weights.items():
        array = np.ones(weight, np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def model(text, opset=18, **weights):
    return load(proto(text, opset, **weights).SerializeToString())


def sized(loaded, **settings):
    return at_sizes(loaded, Scenario(**settings))


def shape(loaded, name="y", **settings):
    """The shape of a tensor, which must be exact."""
    tensor = sized(loaded, **settings).tensors[name]
    assert tensor.exact
    return tensor.shape


def measured_shapes(model_proto, graph):
    """Run the model on inputs of the sized graph's shapes, and give the shape of every tensor of its main graph."""
    import onnxruntime

    exposed = onnx.ModelProto()
    exposed.CopyFrom(model_proto)
    del exposed.graph.value_info[:], exposed.graph.output[:]
    names = [name for node in exposed.graph.node for name in node.output if name]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options, providers=["CPUExecutionProvider"])
    feeds = {name: np.ones(graph.tensors[name].shape, graph.tensors[name].dtype.name) for name in graph.inputs}
    results = zip(names, session.run(names, feeds), strict=True)
    return {name: result.shape for name, result in results if isinstance(result, np.ndarray)}
