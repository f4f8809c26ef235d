"""Measure reference models on a device, fit a correction, and keep it fresh.

Only the measuring children import torch. They may run in another Python (`--python`), so what they import (`worker`,
`messages`, `references`, `models` and `frameworks`) needs nothing but the framework and Python 3.10's own library.
"""
