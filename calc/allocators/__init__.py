"""Replay a trace's requests through a framework's allocator. Knows nothing of models."""

from calc.allocators.history import History
from calc.allocators.replay import replay

__all__ = ["History", "replay"]
