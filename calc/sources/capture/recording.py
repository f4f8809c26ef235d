"""What a capture holds. Its fields and kinds are stored by name: a change needs a new version and a migration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Annotated, Any, NamedTuple

from calc.core.dtypes import DType, Shape

Extent = int | str  # a number, or the name of a free axis or of a formula
Attribute = bool | int | str | tuple[int, ...]

# The precisions in which a module is observed, since its code may cast, or branch on types.
FULL, HALF, AUTOCAST = "fp32", "half", "autocast"

KINDS = frozenset({
    "ActiveDropout", "Add", "Affine", "Assign", "Attention", "AveragePool", "BatchNormalization", "BatchedGemm", "Cast",
    "Clip", "Clone", "Concat", "Conv", "ConvTranspose", "DepthToSpace", "Detach", "Div", "Elu", "Embedding",
    "EmbeddingBag", "Exp", "Expand", "FusedCell", "FusedRMSNorm", "Gelu", "GlobalAveragePool", "Glu",
    "GroupNormalization", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "LayerNormalization",
    "LeakyRelu", "Linear", "LogSoftmax", "MaskedSoftmax", "MatMul", "MaxPool", "Mish", "Mul", "Neg", "Observed",
    "Overwrite", "Pad", "Recurrent", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize", "Roll", "Select",
    "Sigmoid", "Silu", "Slice", "Softmax", "Softplus", "Split", "Stack", "Sub", "Tanh", "ToHalf", "Transpose", "Unbind",
})  # fmt: skip


@cache
def dtype_named(name: str) -> DType:
    """From PyTorch's name, whose first number is the width. No element takes less than a byte."""
    if not (found := re.fullmatch(r"bool|[a-z]+([1-8]|16|32|64|128)(?!\d)\w*", name)):
        raise ValueError(f"{name} is no type")
    return DType(name, max(8, int(found[1] or 8)), "float" in name or "complex" in name)


class _ByName:
    """Has pydantic read a type from its name, without the cost of importing pydantic here."""

    def __get_pydantic_core_schema__(self, *_: object) -> Any:
        return {"type": "function-plain", "function": {"type": "no-info", "function": dtype_named}}


StoredType = Annotated[DType, _ByName()]


class Formula(NamedTuple):
    """A sum of products of extents, divided and rounded down."""

    terms: tuple[tuple[Extent, ...], ...]
    divisor: int = 1
    exact: bool = True

    def value(self, known: Mapping[str, int]) -> int:
        return sum(prod(evaluated(term, known)) for term in self.terms) // self.divisor


class Weight(NamedTuple):
    shape: Shape
    dtype: StoredType
    parameter: bool
    frozen: bool


class Result(NamedTuple):
    """An input, or a tensor that a step makes."""

    name: str
    shape: tuple[Extent, ...]
    dtype: StoredType
    dropped_after: int | None = None  # the step after which Python lets go of it


class RecordedCall(NamedTuple):
    """One call, as a kind of layer that the simulator has a rule for."""

    name: str
    kind: str
    scope: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[Result, ...]
    attributes: Mapping[str, Attribute]
    in_place: bool = False
    site: int = 0  # equal for the calls that one place in the code makes, on one call stack


class Repetition(NamedTuple):
    """The last trip of a Python loop whose trip count follows a free axis."""

    axis: str
    start: int
    stop: int


@dataclass(frozen=True)
class ForwardPass:
    """One forward pass."""

    inputs: tuple[Result, ...]
    steps: tuple[RecordedCall, ...]
    answers: tuple[str, ...]  # what the loss reads
    held: tuple[str, ...]  # all else that outlives the pass
    own_loss: bool
    formulas: Mapping[str, Formula]  # each reads free axes and earlier formulas
    free: Mapping[str, int]  # the axes that may change, each with the step in which it was seen to
    repetitions: tuple[Repetition, ...] = ()
    guesses: tuple[str, ...] = ()
    samples: tuple[tuple[str, ...], ...] = ()  # the inputs of each, where they come in lists with an item a sample


@dataclass(frozen=True)
class Recording:
    torch_version: str
    float_type: StoredType  # of most weights
    weights: Mapping[str, Weight]
    example: Mapping[str, int]  # the extent of each axis that may be free
    programs: tuple[ForwardPass, ...]
    variants: Mapping[str, Mapping[str, int]]  # by mode and then by precision, a program's index
    failures: Mapping[str, str]  # for a mode that has no program, the layer that failed
    marked_blocks: tuple[str, ...] = ()  # the modules that its library checkpoints


def evaluated(extents: Sequence[Extent], known: Mapping[str, int]) -> Shape:
    return tuple([known[each] if isinstance(each, str) else each for each in extents])
