"""Read ONNX without its weights, and give every tensor a shape for the sizes asked."""

from calc.graph.examples import example, gallery, gallery_names, mlp
from calc.graph.failures import CannotRun
from calc.graph.loading import load
from calc.graph.model import Input, Model, Node, SizedGraph, Sizes, TensorInfo, Weight
from calc.graph.sizing import at_sizes, sizes, tensors

__all__ = [
    "CannotRun",
    "Input",
    "Model",
    "Node",
    "SizedGraph",
    "Sizes",
    "TensorInfo",
    "Weight",
    "at_sizes",
    "example",
    "gallery",
    "gallery_names",
    "load",
    "mlp",
    "sizes",
    "tensors",
]
