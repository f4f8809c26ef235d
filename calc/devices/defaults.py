"""The correction for a device that nobody has calibrated. data/scripts/derive_defaults.py derives its figures."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from calc.core.bundled import DATA
from calc.core.notes import Note
from calc.core.units import GIB, MIB
from calc.devices.card import HOST, Card
from calc.devices.correction import Correction, Margin
from calc.devices.kernels.convolution import Convolution

SHIPPED = DATA / "default_correction.json"

# What a graph can't show, as a share of the reserved bytes: about the 90th percentile of the simulation's error on
# other architectures (docs/accuracy.md). The reference models hide nothing, so no calibration reveals it.
_SIMULATION_MARGIN = 0.03
# Where an arena doubles, one buffer can cost a whole region: the worst miss under doubling in docs/allocators.md.
_OTHER_FRAMEWORKS_MARGIN = 0.20

# A cautious guess. The base changes by hundreds of MiB with the build of PyTorch, and the factor with the C library.
_HOST_BASE_BYTES, _HOST_FACTOR = GIB, 1.5

_BORROWED = Note(
    "The context and workspaces are a guess from PyTorch's, since no published runs of this framework back them.",
    guess=True,
)
_FROM_TRAINING = Note("The workspaces of any convolutions are carried over from published training runs.", guess=True)
_CATALOGUE_GUESSES = {"usable_bytes": "usable memory", "multiprocessors": "multiprocessor count"}


@dataclass(frozen=True)
class Defaults:
    reported_context_mib: Mapping[str, int]  # by card: the most that its users have reported
    reported_context_margin_mib: int
    # For other cards. The driver sets aside a stack for each thread that can be resident.
    context_base_mib: int
    context_bytes_per_thread: int
    context_margin_mib: int
    workspace_multiple: float  # of `Convolution.likely_scratch_bytes`
    margin_of_reserved: float
    margin_of_scratch: float

    def correction(self, card: Card | None, allocator: str, mode: str) -> Correction:
        context, context_margin, notes = self._context(card)
        if not allocator.startswith("pytorch"):
            context_margin = max(context_margin, self.context_margin_mib * MIB)
            notes.append(_BORROWED)
        elif mode == "infer" and self.workspace_multiple:
            notes.append(_FROM_TRAINING)
        for field in card.guessed if card else ():
            notes.append(Note(f"This card's {_CATALOGUE_GUESSES[field]} is estimated from similar cards.", guess=True))
        of_reserved = max(self.margin_of_reserved, simulation_margin(allocator))
        return Correction(
            "shipped default" if card else "shipped default for a typical card",
            card.usable_bytes if card else None,
            context,
            workspace=self._workspace,
            below=Margin(context_margin, of_reserved, self.workspace_multiple),  # cuDNN may need no workspace at all
            above=Margin(context_margin, of_reserved, self.margin_of_scratch),
            notes=tuple(notes),
        )

    def _context(self, card: Card | None) -> tuple[int, int, list[Note]]:
        if card is None:
            reports = sorted(self.reported_context_mib.values())
            typical = reports[len(reports) // 2]
            note = Note("No card is named, so the CUDA context is a typical one.", guess=True, setting="gpu")
            return typical * MIB, self.context_margin_mib * MIB, [note]
        if reported := self.reported_context_mib.get(card.id):
            return reported * MIB, self.reported_context_margin_mib * MIB, []
        stacks = self.context_bytes_per_thread * card.multiprocessors * card.threads_per_multiprocessor
        note = Note("This card's CUDA context is estimated from other cards'. `calibrate` measures it.", guess=True)
        return (self.context_base_mib + stacks // MIB) * MIB, self.context_margin_mib * MIB, [note]

    def _workspace(self, call: Convolution) -> int:
        return int(self.workspace_multiple * call.likely_scratch_bytes)


@cache
def shipped() -> Defaults:
    return Defaults(**json.loads(SHIPPED.read_text(encoding="utf-8")))


@lru_cache(1024)
def default_correction(card: Card | None, allocator: str, mode: str) -> Correction:
    if card and card.id == HOST:
        return Correction(
            "shipped default for host memory",
            card.usable_bytes,
            _HOST_BASE_BYTES,
            _HOST_FACTOR,
            below=Margin(_HOST_BASE_BYTES * 3 // 4, _HOST_FACTOR - 1),
            above=Margin(0, _HOST_FACTOR - 1),
            notes=(Note("Host memory is a guess until `calibrate --gpu cpu` has measured this machine.", guess=True),),
            on_host=True,
        )
    return shipped().correction(card, allocator, mode)


def simulation_margin(allocator: str) -> float:
    """No range is narrower than this share of the reserved bytes."""
    return _SIMULATION_MARGIN if allocator.startswith("pytorch") else _OTHER_FRAMEWORKS_MARGIN
