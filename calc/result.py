"""The answer to one scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calc.allocators.events import Moment
from calc.devices import Card
from calc.notes import Note
from calc.scenario import Scenario


@dataclass(frozen=True)
class Estimate:
    """With several GPUs the figures are the fullest one's, and `gpu_bytes` has each."""

    scenario: Scenario  # as asked, with the sizes, optimizer and allocator that were chosen filled in
    allocated_bytes: int
    reserved_bytes: int
    process_bytes: int
    low_bytes: int
    high_bytes: int
    capacity_bytes: int | None  # what the process may use: the card's usable memory or the budget, less `occupied`
    fits: bool | None
    verdict: str | None  # "fits", "tight" or "does not fit"
    card: Card | None
    correction: str  # which one was used, in a few words
    parts: Mapping[str, int]  # each Part, then "slack" and "context"; they add up to `process_bytes`
    peak: Moment
    gpu_bytes: tuple[int, ...]  # `process_bytes` of each GPU whose figure differs, the first GPU first
    notes: tuple[Note, ...]
