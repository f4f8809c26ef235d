"""What a file declares of its inputs and other tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain

from onnx import GraphProto, ValueInfoProto

from calc.core.errors import Error
from calc.network.shapes import Input
from calc.sources.onnx.element_types import BY_CODE
from calc.sources.onnx.graph import Declared
from calc.sources.onnx.reading.stored_tensors import checked_shape

UNNAMED = "?"
UNKNOWN_RANK = ("...",)  # the axes of an input that is declared without a shape


def declarations(graphs: Sequence[tuple[GraphProto, Mapping[str, str]]]) -> Callable[[str], Declared]:
    """Converted on demand: large files declare every tensor, and few are ever asked for.

    Each graph comes with the unique names of its tensors.
    """

    @cache
    def values() -> Mapping[str, ValueInfoProto]:
        return {
            names[value.name]: value
            for graph, names in graphs
            for value in chain(graph.value_info, graph.output, graph.input)
            if names.get(value.name)
        }

    return cache(lambda name: _declared(values()[name]) if name in values() else Declared(None, None))


def declared_input(value: ValueInfoProto) -> Input:
    dtype, axes = _declared(value)
    if dtype is None:
        raise Error(
            f"The input {value.name!r} is not a tensor of a known type. Export the model with tensors as inputs."
        )
    if axes is None:
        return Input(value.name, dtype, UNKNOWN_RANK)
    checked_shape(tuple(axis if isinstance(axis, int) else 1 for axis in axes), value.name)
    return Input(value.name, dtype, axes)


def _declared(value: ValueInfoProto) -> Declared:
    kind = value.type
    while (wrapper := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind = getattr(kind, wrapper).elem_type
    tensor = kind.tensor_type
    dtype = BY_CODE.get(tensor.elem_type)
    if not tensor.HasField("shape"):
        return Declared(dtype, None)
    axes = (
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value != -1 else str(axis.dim_param or UNNAMED)
        for axis in tensor.shape.dim
    )
    return Declared(dtype, tuple(axes))
