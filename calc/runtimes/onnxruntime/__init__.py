"""Inference under ONNX Runtime's CUDA provider, with its default settings. docs/allocators.md gives the rules."""
