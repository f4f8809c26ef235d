"""The correction for a device that nobody has calibrated. data/scripts/derive_defaults.py derives its figures."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from calc.core.bundled import DATA
from calc.core.notes import Note
from calc.core.text import in_a_row
from calc.core.units import GIB, MIB
from calc.devices.card import HOST, Card
from calc.devices.correction import Correction, Handles, Margin
from calc.devices.hardware import Hardware
from calc.devices.kernels.rates import published_peaks
from calc.devices.kernels.workspace import nearest_architecture, shipped_rules

SHIPPED = DATA / "default_correction.json"
MEASURED = Hardware((9, 0), 132)  # the H200, whose chip is also the H100 SXM's and the NVLs'

# What a graph can't show, as a share of the reserved bytes: about the 90th percentile of the simulation's error on
# other architectures (docs/accuracy.md). The reference models hide nothing, so no calibration reveals it.
_SIMULATION_MARGIN = 0.03
# Where an arena doubles, one buffer can cost a whole region: the worst miss as shipped, on the test double.
_OTHER_FRAMEWORKS_MARGIN = 0.20
# The H200's contexts are within 10 MiB of the estimate, and an H100's with another driver is within 20.
_MEASURED_CONTEXT_MARGIN = 24 * MIB

# A cautious guess. The base changes by hundreds of MiB with the build of PyTorch, and the factor with the C library.
_HOST_BASE_BYTES, _HOST_FACTOR = GIB, 1.5

_BORROWED = Note(
    "The context and workspaces are a guess from PyTorch's, since no published runs of this framework back them.",
    guess=True,
)
_ESTIMATED = Note("This card's CUDA context is estimated from other cards'. `calibrate` measures it.", guess=True)
_TYPICAL = Note("No card is named, so the CUDA context and cuDNN's workspaces are typical ones.", True, "gpu")
_CATALOGUE_GUESSES = {
    "compute_capability": "generation",
    "usable_bytes": "usable memory",
    "multiprocessors": "multiprocessor count",
}


class Context(NamedTuple):
    bytes: int  # of a job that calls every library
    margin_bytes: int
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Defaults:
    # Measured on an H200: the context without any library, and what each adds for a thread that calls it.
    bare_context_mib: int
    handle_mib: Mapping[str, int]
    reported_context_mib: Mapping[str, int]  # by card: the most that its users have reported
    reported_context_margin_mib: int
    # For other cards. The driver sets aside a stack for each thread that can be resident.
    context_base_mib: int
    context_bytes_per_thread: int
    context_margin_mib: int
    # From the H200's jobs, by mode, with each model left out of the workspaces' rules.
    margin_of_reserved: Mapping[str, float]
    margin_of_scratch: Mapping[str, float]
    margin_when_full: float
    published_margin_of_reserved: float  # for other chips, from others' runs

    def correction(self, card: Card | None, allocator: str, mode: str) -> Correction:
        hardware = Hardware.of(card)
        handles = self.handles(hardware, mode)
        context, context_margin, notes = self._context(card, handles)
        of_reserved = max(self.margin_of_reserved[mode], simulation_margin(allocator))
        if hardware != MEASURED:
            of_reserved = max(of_reserved, self.published_margin_of_reserved)
        is_pytorch = allocator.startswith("pytorch")
        if not is_pytorch:
            context_margin, handles = max(context_margin, self.context_margin_mib * MIB), Handles()
            notes += (_BORROWED,)
        if guessed := [_CATALOGUE_GUESSES[field] for field in card.guessed] if card else []:
            verb = "is" if len(guessed) == 1 else "are"
            notes += (Note(f"This card's {in_a_row(guessed)} {verb} estimated from similar cards.", guess=True),)
        margin = Margin(context_margin, of_reserved, self.margin_of_scratch[mode])
        return Correction(
            "shipped default" if card else "shipped default for a typical card",
            card.usable_bytes if card else None,
            context,
            workspace=shipped_rules(hardware.capability),
            below=margin,
            above=margin,
            notes=notes,
            handles=handles,
            when_full=Margin(context_margin, self.margin_when_full) if is_pytorch else None,
            workspace_note=_workspace_note(card) if card else None,
            bandwidth=peaks.bandwidth if card and (peaks := published_peaks().get(card.id)) else 0.0,
        )

    def handles(self, hardware: Hardware, mode: str) -> Handles:
        """Backward runs on a thread of its own. A handle of cuBLAS's grows with its workspace."""
        threads, cublas = 2 if mode == "train" else 1, self.handle_mib["cublas"] * MIB
        cublas = cublas * hardware.cublas_workspace // MEASURED.cublas_workspace // MIB * MIB
        return Handles(threads * cublas, threads * self.handle_mib["cudnn"] * MIB)

    def _context(self, card: Card | None, handles: Handles) -> Context:
        if card is None:
            reports = sorted(self.reported_context_mib.values())
            return Context(reports[len(reports) // 2] * MIB, self.context_margin_mib * MIB, (_TYPICAL,))
        if Hardware.of(card) == MEASURED:
            return Context(self.bare_context_mib * MIB + sum(handles), _MEASURED_CONTEXT_MARGIN)
        if reported := self.reported_context_mib.get(card.id):
            return Context(reported * MIB, self.reported_context_margin_mib * MIB)
        stacks = self.context_bytes_per_thread * card.multiprocessors * card.threads_per_multiprocessor
        # The line runs through older cards' reports, small handles and all. On the H200 it gives the bare context.
        large_handles = sum(handles) if card.compute_capability >= MEASURED.capability else 0
        context = (self.context_base_mib + stacks // MIB) * MIB + large_handles
        return Context(context, self.context_margin_mib * MIB, (_ESTIMATED,))


def _workspace_note(card: Card) -> Note | None:
    major, minor = nearest = nearest_architecture(card.compute_capability)
    if card.compute_capability == MEASURED.capability:
        return None
    release = shipped_rules(nearest).cudnn
    if nearest == card.compute_capability:
        return Note(f"Workspaces follow what cuDNN {release} plans for this architecture. `calibrate` measures them.")
    return Note(f"Workspaces are guessed from cuDNN {release}'s for compute capability {major}.{minor}.", guess=True)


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
