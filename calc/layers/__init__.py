"""Recover the layers that the framework ran from what the exporter wrote, one pass per file."""

from calc.layers.network import Layer, Network, Stored
from calc.layers.recovery import recover

__all__ = ["Layer", "Network", "Stored", "recover"]
