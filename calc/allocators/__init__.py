"""Replay allocation events through a framework's allocator. Knows nothing of models."""

from calc.allocators.events import Buffer, Event, Moment, Part, Phase
from calc.allocators.replay import Replay, replay

__all__ = ["Buffer", "Event", "Moment", "Part", "Phase", "Replay", "replay"]
