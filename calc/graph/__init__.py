"""From a path, a Hub id, a name in the gallery or typed layer widths to a model."""

from calc.graph.examples import example, gallery, gallery_names
from calc.graph.loading import is_remote, load, named
from calc.sources.perceptron import mlp

__all__ = ["example", "gallery", "gallery_names", "is_remote", "load", "mlp", "named"]
