"""ONNX's element types, and which tensors are small enough to have their values followed."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from calc.core.dtypes import BOOL, FLOAT32, FLOAT64, DType, Shape
from calc.core.errors import Error
from calc.sources.onnx.limits import MOST_FOLDED_FLOATS, MOST_FOLDED_INTEGERS

_IRREGULAR = {
    "FLOAT": FLOAT32,
    "DOUBLE": FLOAT64,
    "BOOL": BOOL,
    "STRING": DType("string", 64),  # a pointer: the text itself stays on the host
}


def _from_name(name: str) -> DType:
    """The first number in a name such as UINT4 or FLOAT8E4M3FN is its width."""
    width = name.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ").partition("E")[0]
    return _IRREGULAR.get(name) or DType(name.lower(), int(width), floating="INT" not in name)


BY_CODE: Mapping[int, DType] = {code: _from_name(name) for name, code in TensorProto.DataType.items() if code}
CODES: Mapping[DType, int] = {dtype: code for code, dtype in BY_CODE.items()}
NUMPY_TYPES: Mapping[DType, np.dtype[Any]] = {
    dtype: np.dtype(dtype.name)
    for dtype in CODES
    if dtype.name in ("bool", "float16", "float32", "float64") or (dtype.bits >= 8 and "int" in dtype.name)
}


def element_type(code: int) -> DType:
    if code not in BY_CODE:
        raise Error(f"The file uses element type {code}, which is not known. If it is sound, upgrade the onnx package.")
    return BY_CODE[code]


def is_small(shape: Shape, dtype: DType) -> bool:
    most = MOST_FOLDED_FLOATS if dtype.floating else MOST_FOLDED_INTEGERS
    return dtype in NUMPY_TYPES and prod(extent or 1 for extent in shape) <= most
