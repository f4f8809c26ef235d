"""The vocabulary of a trace: what is asked of the allocator, what for, and when."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from calc.devices.kernels.attention import CudnnAttention
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.experts import ExpertCopies
from calc.devices.kernels.recurrence import Recurrence
from calc.devices.kernels.reduction import Reduction


class Part(StrEnum):
    """What a piece of memory is for."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    KV_CACHE = "kv_cache"
    TEMPORARIES = "temporaries"


class Phase(StrEnum):
    LOAD = "load"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    VALIDATION = "validation"


class Moment(NamedTuple):
    """Where in the job an event happens."""

    step: int  # 0 while loading, then from 1
    phase: Phase
    layer: str = ""


class Cublas(NamedTuple):
    """The workspace that a thread takes at its first matrix product."""


class PerMultiprocessor(NamedTuple):
    """The scratch of a kernel that runs one program on each."""

    size: int


# A request whose size depends on the card.
Workspace: TypeAlias = Convolution | Recurrence | CudnnAttention | ExpertCopies | Reduction | Cublas | PerMultiprocessor


# A moment as one integer: the layer's index from 1 (or 0 for none), then the step, then the phase.
PHASES = tuple(Phase)
STEP = 8
MOST_STEPS = 1 << 24
LAYER = STEP * MOST_STEPS
_BETWEEN_PASSES = (Phase.LOAD, Phase.OPTIMIZER)  # their layer only says whose parameter it is


def encode(step: int, phase: Phase, layer: int = -1) -> int:
    if not 0 <= step < MOST_STEPS:
        raise OverflowError(f"A moment has no room for step {step}.")
    return (layer + 1) * LAYER + step * STEP + PHASES.index(phase)


def decode(code: int, layer_names: Sequence[str]) -> Moment:
    layer, phase = code // LAYER - 1, PHASES[code % STEP]
    return Moment(code % LAYER // STEP, phase, "" if layer < 0 or phase in _BETWEEN_PASSES else layer_names[layer])
