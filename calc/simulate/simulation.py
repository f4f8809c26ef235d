"""What every framework's simulation returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from calc.allocators.events import Event
from calc.devices.convolution import Convolution
from calc.dtypes import Shape
from calc.notes import Note


@dataclass(frozen=True, slots=True)
class WeightRow:
    name: str
    module: str  # a dotted path; empty where the file doesn't tell
    layer: str  # the first that uses it
    shape: Shape
    dtype: str
    parameters: int
    bytes: int
    trainable: bool


@dataclass(frozen=True, slots=True)
class LayerRun:
    """One layer in a forward pass. Its events carry its name in their moment."""

    name: str
    module: str
    kind: str
    shape: Shape  # of its first output
    dtype: str
    output_bytes: int  # newly allocated: none for a view or a result written in place
    saved_bytes: int  # kept for backward, each storage counted at the first layer that keeps it
    exact: bool


@dataclass(frozen=True)
class Simulation:
    devices: Sequence[Sequence[Event]]  # one list for each GPU whose events differ, the first GPU first
    weights: Sequence[WeightRow]
    layers: Sequence[LayerRun]
    convolutions: Sequence[Convolution]  # each distinct call once
    notes: tuple[Note, ...]
    doubts: tuple[str, ...] = ()  # the costlier readings that the file can't rule out
    unseen_bytes: int = 0  # what the model's code may hold on to without the file showing it
