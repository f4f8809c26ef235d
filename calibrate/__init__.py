"""Measure reference models on a device, fit a correction, and keep it fresh.

Only the measuring children import torch. They import this package too, so it loads nothing by itself.
"""
