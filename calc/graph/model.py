"""An ONNX file as the rest of the package sees it: structure and sizes, without the weights' bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray

from calc.dtypes import DType, Shape
from calc.notes import Note

if TYPE_CHECKING:
    from calc.graph.sizing import Sizer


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


@dataclass(frozen=True, slots=True)
class TensorInfo:
    shape: Shape
    dtype: DType
    exact: bool = True  # otherwise the shape is a bound or an assumption
    value: NDArray[Any] | None = field(default=None, compare=False)  # where small, and known from the file and sizes
    largest: int | None = None  # of a run of positions, which may be too long to have a value
    items: "tuple[TensorInfo, ...] | None" = None  # of an ONNX sequence, whose shape is then (all their elements,)

    @property
    def known(self) -> bool:
        """Whether it has a value that rests on no guess."""
        return self.exact and self.value is not None

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(prod(self.shape))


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


@dataclass(frozen=True, slots=True)
class Input:
    """A tensor that the caller feeds, as the file declares it."""

    name: str
    dtype: DType
    axes: tuple[int | str, ...]  # an extent, or the name of a free axis ("?" where it has none)


@dataclass(frozen=True)
class Sizes:
    """The size controls that a model has, and their values. One that it lacks is None."""

    batch: int | None = None
    image: tuple[int, int] | None = None
    sequence: int | None = None
    context: int | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded file. Pass it to `calc.estimate`; its attributes other than `name` are not public."""

    name: str
    producer: str  # such as "pytorch" or "tf2onnx"; may be empty
    producer_version: str
    opset: int  # of the standard operators
    inputs: tuple[Input, ...] = field(repr=False)
    sizer: "Sizer" = field(repr=False)  # the graph itself, and what has been worked out about it


@dataclass(frozen=True, eq=False)
class SizedGraph:
    """A model at the sizes asked, as one flat list of nodes.

    Functions are inlined, an If is replaced by the branch that runs, and a Loop or Scan by one turn of its body
    followed by the node itself. Constant nodes are not listed: their outputs are among `weights`.
    """

    model: Model
    nodes: Sequence[Node]  # in the order that they run
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, Weight]  # in the file's order
    tensors: Mapping[str, TensorInfo]  # every input, weight and node output
    cache_inputs: frozenset[str]  # the inputs that carry a KV cache or a recurrent state
    cache_outputs: frozenset[str]
    trip_counts: Mapping[str, int]  # of each Loop and Scan, by its name
    sizes: Sizes
    notes: tuple[Note, ...]

    @property
    def declared(self) -> Mapping[str, tuple[int | str | None, ...]]:
        """The shapes as the file writes them, where it does. They may be stale, and None is an axis with no name."""
        return self.model.sizer.declared_shapes
