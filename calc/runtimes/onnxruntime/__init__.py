"""Inference under ONNX Runtime's CUDA provider, with its default settings. docs/allocators.md gives the rules."""

from calc.runtimes.onnxruntime.tracing import only_runs_here, trace

__all__ = ["only_runs_here", "trace"]
