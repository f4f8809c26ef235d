"""Where a network comes from: an ONNX file, the gallery, or typed layer widths."""

from calc.graph.examples import example, gallery, gallery_names
from calc.graph.loading import load
from calc.graph.perceptron import mlp

__all__ = ["example", "gallery", "gallery_names", "load", "mlp"]
