"""The rows of the weight and layer tables."""

from dataclasses import dataclass

from calc.core.dtypes import Shape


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
