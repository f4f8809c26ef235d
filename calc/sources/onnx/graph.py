"""An ONNX file as the rest of the package sees it: structure and sizes, without the weights' bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from calc.core.dtypes import DType, Shape
from calc.network.shapes import Shapes


class Declared(NamedTuple):
    """What the file says of a tensor, where it does. It may be stale."""

    dtype: DType | None
    axes: tuple[int | str, ...] | None


@dataclass(slots=True, eq=False)
class Node:
    """Never changed. It is not frozen only because that would add a tenth to the time that opening a file takes."""

    name: str  # as in the file; one that is missing or repeated is made unique
    op: str
    domain: str  # "" for the standard operators
    inputs: tuple[str, ...]  # "" where an optional one is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # ints, floats, strings, and tuples of them
    metadata: Mapping[str, str]  # the exporter's own record, such as PyTorch's module scopes


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A tensor that the file stores: an initializer, a Constant, or what stands for one."""

    name: str
    shape: Shape
    dtype: DType
    # For an embedding table, and matrices of its shape or the transposed one, where the bytes are at hand: a few
    # elements. One matrix's `sample` equals another's `transposed_sample` if it is its transpose.
    sample: bytes | None = None
    transposed_sample: bytes | None = None
    # How the file holds it. "filled" is a ConstantOfShape, and "input" a parameter that was exported without data.
    source: Literal["initializer", "constant", "filled", "input"] = "initializer"
    external_offset: int | None = None  # in its external data file; None where the bytes are in the model's own
    overridable: bool = False  # also listed among the inputs, so a runtime can't treat it as a constant
    buffer: bool = False  # the exporter recorded that it is not learnt

    @property
    def initializer(self) -> bool:
        """Whether it is, or stands for, one of the model's parameters and buffers rather than a literal."""
        return self.source != "constant"


@dataclass(frozen=True, eq=False)
class SizedGraph(Shapes):
    """A file at the sizes asked, as one flat list of nodes.

    Functions are inlined, an If is replaced by the branch that runs, and a Loop or Scan by one iteration of its body
    followed by the node itself. Constant nodes are not listed: their outputs are among `weights`.
    """

    producer: str  # such as "pytorch" or "tf2onnx"; may be empty
    opset: int  # of the standard operators
    nodes: Sequence[Node]  # in the order that they run
    weights: Mapping[str, Weight]  # in the file's order
    declared: Callable[[str], Declared]
