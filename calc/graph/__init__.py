"""Where a network comes from: an ONNX file, a language model's config, the gallery, or typed layer widths."""

from calc.graph.examples import example, from_hub, gallery, gallery_names
from calc.graph.loading import load
from calc.sources.perceptron import mlp

__all__ = ["example", "from_hub", "gallery", "gallery_names", "load", "mlp"]
