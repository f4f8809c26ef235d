"""What PyTorch reads from a card: to size its workspaces, and to choose among kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from calc.core.units import MIB
from calc.devices.card import Card

Feature = Literal["gpu", "maxwell", "volta", "ampere", "ada", "only hopper", "little shared memory", "cudnn attention"]

_FEATURES: Mapping[Feature, Callable[[tuple[int, int]], bool]] = {
    "gpu": lambda capability: capability > (0, 0),
    "maxwell": lambda capability: capability >= (5, 0),
    "volta": lambda capability: capability >= (7, 0),
    "ampere": lambda capability: capability >= (8, 0),
    "only hopper": lambda capability: capability == (9, 0),
    "ada": lambda capability: capability >= (8, 9),
    "little shared memory": lambda capability: (8, 6) <= capability <= (8, 9) or capability >= (12, 0),
    "cudnn attention": lambda capability: capability[0] in (9, 10),  # where PyTorch tries that kernel first
}


@dataclass(frozen=True)
class Hardware:
    """The defaults are an A100's."""

    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108
    threads_per_multiprocessor: int = 2048

    @classmethod
    def of(cls, card: Card | None) -> "Hardware":
        return cls(card.compute_capability, card.multiprocessors, card.threads_per_multiprocessor) if card else cls()

    def has(self, feature: Feature) -> bool:
        """A generation's name means that one or a later one."""
        return _FEATURES[feature](self.capability)

    @property
    def cublas_workspace(self) -> int:
        """aten/src/ATen/cuda/CublasHandlePool.cpp"""
        return 32 * MIB if self.capability >= (9, 0) else 8_519_680 if self.has("gpu") else 0
