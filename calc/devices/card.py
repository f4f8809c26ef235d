"""A device that a job can run on."""

from dataclasses import dataclass
from datetime import date

HOST = "cpu"


@dataclass(frozen=True, slots=True)
class Card:
    """A GPU from the catalogue or from a calibration, or this machine's own memory."""

    id: str  # what `Scenario.gpu` takes
    name: str
    total_bytes: int  # as nvidia-smi shows
    usable_bytes: int  # what CUDA offers: the total less the driver's share
    compute_capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    calibrated: date | None = None
    guessed: tuple[str, ...] = ()  # the fields above that are estimated, not observed


def has_bf16(card: Card | None) -> bool:
    """It came with Ampere. Older cards emulate it, slowly and without fused attention."""
    return card is not None and card.compute_capability >= (8, 0)
