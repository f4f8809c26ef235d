"""The tensors that a file stores: their sizes, the values of small ones, and a few elements of large ones."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, numpy_helper

from calc.core.dtypes import FLOAT32, INT64, Shape
from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import NUMPY_TYPES, element_type, is_small
from calc.sources.onnx.limits import HIGHEST_RANK, MOST_ELEMENTS
from calc.sources.onnx.reading.validation import damaged
from calc.sources.onnx.reading.wire_format import SKIPPED_AT, Buffer

_LITERALS = {"value_int": INT64, "value_ints": INT64, "value_float": FLOAT32, "value_floats": FLOAT32}
_SAMPLED_FRACTIONS = ((0.13, 0.71), (0.29, 0.17), (0.43, 0.89), (0.61, 0.37), (0.79, 0.53), (0.97, 0.07))


class Store:
    """Reads stored tensors while the file is open. `folder` is the only place where external data may be."""

    def __init__(self, buffer: Buffer, folder: Path | None) -> None:
        self._buffer = buffer
        self._folder = folder

    def info(self, tensor: TensorProto, name: str) -> TensorInfo:
        shape, dtype = checked_shape(tuple(tensor.dims), name), element_type(tensor.data_type)
        value = self._value(tensor, shape, NUMPY_TYPES[dtype]) if is_small(shape, dtype) else None
        return TensorInfo(shape, dtype, value=value)

    def constant(self, attribute: AttributeProto, name: str) -> TensorInfo:
        """The output of a Constant node."""
        if attribute.name == "value":
            return self.info(attribute.t, name)
        if attribute.name == "sparse_value":
            sparse = attribute.sparse_tensor
            return TensorInfo(checked_shape(tuple(sparse.dims), name), element_type(sparse.values.data_type))
        single = not str(attribute.name).endswith("s")
        if attribute.name not in _LITERALS:
            return TensorInfo(() if single else (len(attribute.strings),), element_type(TensorProto.STRING))
        dtype = _LITERALS[attribute.name]
        one, many = (attribute.f, attribute.floats) if dtype.floating else (attribute.i, attribute.ints)
        value = np.array(one if single else list(many), NUMPY_TYPES[dtype])
        return TensorInfo(value.shape, dtype, value=value if is_small(value.shape, dtype) else None)

    def samples(self, matrix: TensorProto) -> tuple[bytes | None, bytes | None]:
        """A few elements, and those that the matrix's transpose has in the same places. Never from external data."""
        rows, columns = matrix.dims
        width = element_type(matrix.data_type).bits // 8
        start = _offset(matrix, SKIPPED_AT)
        if start is None or not width:
            return None, None

        def element(down: float, across: float) -> bytes:
            offset = start + (int(down * rows) * columns + int(across * columns)) * width
            return bytes(self._buffer[offset : offset + width])

        sample = b"".join(element(down, across) for down, across in _SAMPLED_FRACTIONS)
        if not any(sample):  # zeros prove nothing
            return None, None
        return sample, b"".join(element(across, down) for down, across in _SAMPLED_FRACTIONS)

    def _value(self, tensor: TensorProto, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._external(tensor, prod(shape) * dtype.itemsize)
            elif not (raw := tensor.raw_data):
                return numpy_helper.to_array(tensor)
            return np.frombuffer(raw, dtype.newbyteorder("<")).reshape(shape)
        except (OSError, RuntimeError, TypeError, ValueError):  # the bytes are absent: the shape still counts
            return None

    def _external(self, tensor: TensorProto, length: int) -> bytes:
        if self._folder is None:
            return b""
        location = Path(_entries(tensor).get("location", ""))
        if location.anchor or ".." in location.parts:
            return b""
        path = (self._folder / location).resolve()  # a link may not lead outside either
        if not (path.is_relative_to(self._folder) and path.is_file()):
            return b""
        with path.open("rb") as file:
            file.seek(external_offset(tensor) or 0)
            return file.read(length)


def checked_shape(shape: Shape, name: str) -> Shape:
    if len(shape) > HIGHEST_RANK or min(shape, default=0) < 0 or prod(shape) > MOST_ELEMENTS:
        raise damaged(f"The tensor {name!r} has the impossible shape {list(shape[: HIGHEST_RANK + 1])}.")
    return shape


def external_offset(tensor: TensorProto) -> int | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return _offset(tensor, "offset") or 0


def _offset(tensor: TensorProto, key: str) -> int | None:
    text = _entries(tensor).get(key, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}
