"""What a file declares of its inputs and other tensors."""

from collections.abc import Iterator, Mapping

from onnx import ValueInfoProto

from calc.errors import Error
from calc.graph.element_types import element_type
from calc.graph.model import Input
from calc.graph.program import Declared
from calc.graph.stored import checked_shape

UNNAMED = "?"
UNKNOWN_RANK = ("...",)  # the axes of an input that is declared without a shape


class Declarations(Mapping[str, Declared]):
    """Converted on demand: large files declare every tensor, and few are ever asked for."""

    def __init__(self, values: Mapping[str, ValueInfoProto]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Declared:
        return _declared(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def declared_input(value: ValueInfoProto) -> Input:
    dtype, axes = _declared(value)
    if dtype is None:
        raise Error(f"The input {value.name!r} is not declared as a tensor. Export the model with tensors as inputs.")
    if axes is None:
        return Input(value.name, dtype, UNKNOWN_RANK)
    checked_shape(tuple(axis if isinstance(axis, int) else 1 for axis in axes), value.name)
    return Input(value.name, dtype, axes)


def _declared(value: ValueInfoProto) -> Declared:
    kind = value.type
    while (wrapper := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind = getattr(kind, wrapper).elem_type
    tensor = kind.tensor_type
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Declared(dtype, None)
    axes = (
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value != -1 else str(axis.dim_param or UNNAMED)
        for axis in tensor.shape.dim
    )
    return Declared(dtype, tuple(axes))
