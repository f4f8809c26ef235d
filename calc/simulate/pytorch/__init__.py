"""A tiny eager PyTorch without values: strided tensors over counted storage, an autograd tape, and autocast."""

from calc.simulate.pytorch.dynamic_shapes import trace_dynamically
from calc.simulate.pytorch.tracing import trace

__all__ = ["trace", "trace_dynamically"]
