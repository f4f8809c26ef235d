"""What a network is made of: calls into the framework, and the parameters and buffers that they read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calc.core.dtypes import DType, Shape

OPAQUE = "unknown "  # before the operator's name, so that no rule matches
NUMBER = ""  # stands among a layer's inputs for a Python number, or for an operand that is left out
OWN_LOSS = "own"  # as a network's loss: its outputs are the loss already
# In the attributes of a layer whose derivative was observed, in place of an operand or of an allocation.
SCALAR, PASSED_ON, NO_GRADIENT = -1, -1, -2
VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Select", "Split"})
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
NORMALISATIONS = frozenset(
    {"BatchNormalization", "LayerNormalization", "GroupNormalization", "InstanceNormalization", "RMSNormalization"}
)
_ASSIGNMENT = re.compile(r"([\w, ]+)(?:: [^=(]+ )?[-+*/]?=(?!=)")


class Statement(NamedTuple):
    """A line of a module's `forward`. It is only ever read as text."""

    place: str
    line: str

    @property
    def targets(self) -> list[str]:
        """The variables that it assigns."""
        assignment = _ASSIGNMENT.match(self.line)
        return [name.strip() for name in assignment[1].split(",")] if assignment else []


class Origin(NamedTuple):
    """The Python that made a layer, where the source records it."""

    name: str = ""  # of the call's result: the nodes that spell out one call share it
    function: str = ""  # such as "gelu"
    arguments: tuple[str, ...] = ()  # the names of its tensor arguments
    asks_float32: bool = False
    statements: tuple[Statement, ...] = ()  # one for the model, and one for each module of the scope

    @property
    def line(self) -> str:
        """Of the innermost module; empty where the file has no stack traces."""
        return self.statements[-1].line if self.statements else ""


@dataclass(slots=True, eq=False)
class Layer:
    """One call into the framework. It holds no sizes, so that one network serves every batch."""

    name: str
    kind: str  # named as in ONNX where that has the operator, like Conv; else as in PyTorch, like Linear
    inputs: tuple[str, ...]  # the tensors that it computes on
    outputs: tuple[str, ...]
    scope: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()  # inputs that only steer it: axes, bounds, a target shape
    origin: Origin = Origin()  # noqa: RUF009 (immutable)
    in_place: bool = False

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""


@dataclass(frozen=True, slots=True)
class ParameterOrBuffer:
    """A parameter or a buffer."""

    name: str
    shape: Shape
    dtype: DType
    parameter: bool
    frozen: bool = False
    quantised: str | None = None  # one of Scenario's `quantize`, or a checkpoint's format
    block: int = 0  # quantised weights for each scale, where that is not the format's usual number
    stored_bits: float = 0  # for each quantised weight, scales included, where the checkpoint's headers say
    expands: bool = False  # it is loaded quantised, and then decompressed for good
    unused: bool = False  # it asks for a gradient, but the loss does not depend on it
    keeps_type: bool = False  # it is not cast with the model
    merged_from: int = 0  # how many tensors the checkpoint has in its place, for each expert

    @property
    def trainable(self) -> bool:
        return self.parameter and not self.frozen


def shared_scope(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    depth = 0
    while depth < min(len(first), len(second)) and first[depth] == second[depth]:
        depth += 1
    return first[:depth]
