"""A tiny eager PyTorch without values: strided tensors over counted storage, an autograd tape, and autocast."""

from calc.runtimes.pytorch.tracing import trace

__all__ = ["trace"]
