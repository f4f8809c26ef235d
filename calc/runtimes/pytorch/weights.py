"""How a parameter or a buffer is laid out on the card."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from calc.core.dtypes import FLOAT16, FLOAT32, INT4, INT8, UINT8, DType, Shape
from calc.network.layers import ParameterOrBuffer

Layout = tuple[Shape, DType]


class Format(NamedTuple):
    """Of quantised weights."""

    dtype: DType
    block: int  # weights for each scale, or 0 for one to each output
    scales: tuple[tuple[DType, int], ...]  # what is kept for the blocks, and for how many of them at a time


FORMATS = {
    "int8": Format(INT8, 0, ((FLOAT32, 1),)),
    "fp8": Format(DType("float8", 8), 0, ((FLOAT32, 1),)),
    "int4": Format(INT4, 64, ((FLOAT32, 1),)),
    "int4-double": Format(INT4, 64, ((UINT8, 1), (FLOAT32, 256))),  # the scales are quantised too
    "gptq-int4": Format(INT4, 128, ((FLOAT16, 1), (INT4, 1))),  # a scale and a zero point
    "mxfp4": Format(DType("float4", 4), 32, ((UINT8, 1),)),
}


class WeightTypes(NamedTuple):
    stored_float: DType
    float_type: DType  # what the model is cast to
    resized: Mapping[str, Shape]  # constants that have a size baked in, and change with it

    def of(self, stored: ParameterOrBuffer) -> Layout:
        shape = stored.shape if stored.parameter else self.resized.get(stored.name, stored.shape)
        if stored.quantised:
            return shape, FORMATS[stored.quantised].dtype
        return shape, self.float_type if stored.dtype == self.stored_float and not stored.keeps_type else stored.dtype


def scales_of(stored: ParameterOrBuffer) -> list[Layout]:
    """What quantisation keeps beside a weight."""
    if not stored.quantised:
        return []
    _, usual, scales = FORMATS[stored.quantised]
    blocks = -(-prod(stored.shape) // (stored.block or usual or min(stored.shape[-2:])))
    return [((-(-blocks // shared),), dtype) for dtype, shared in scales]
