"""Inference under ONNX Runtime's CUDA provider, with its default settings. docs/allocators.md gives the limits.

The stages: `known_shapes`, `simplify`, `fusions` with `transposes` and `splits`, `placement`, `plan`, `session`.
"""
