"""Will this model fit on that GPU, and if not, what should change?

    model = calc.load("resnet50.onnx")
    calc.estimate(model, calc.Scenario(mode="train", batch=32, gpu="t4")).verdict

The names here are the public interface. They are imported on first use, so that `vramplan --help` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from calc.core.errors import Error
from calc.scenario import Scenario

if TYPE_CHECKING:
    from calc import advice as advice
    from calc import graph as graph
    from calc import tables as tables
    from calc.advice.searches.limits import largest_batch, recommended_batch
    from calc.engine.result import Estimate, Verdict
    from calc.estimation import estimate, estimate_together
    from calc.graph import load
    from calc.network.model import Model, sizes
    from calc.runtimes.registry import tensors
    from calc.sources.capture.observing import capture

_HOMES = {
    "Estimate": "calc.engine.result",
    "Model": "calc.network.model",
    "Verdict": "calc.engine.result",
    "capture": "calc.sources.capture.observing",
    "estimate": "calc.estimation",
    "estimate_together": "calc.estimation",
    "largest_batch": "calc.advice.searches.limits",
    "load": "calc.graph",
    "recommended_batch": "calc.advice.searches.limits",
    "sizes": "calc.network.model",
    "tensors": "calc.runtimes.registry",
}

__all__ = [
    "Error", "Estimate", "Model", "Scenario", "Verdict", "capture", "estimate", "estimate_together", "largest_batch",
    "load", "recommended_batch", "sizes", "tensors",
]  # fmt: skip

if not TYPE_CHECKING:  # or a misspelt name would pass the type checker

    def __getattr__(name):
        if name in ("advice", "graph", "tables"):
            return import_module(f"calc.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'calc' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
