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
    **{  # a scale and a zero point
        f"gptq-{dtype}": Format(dtype, 128, ((FLOAT16, 1), (dtype, 1)))
        for dtype in (DType("int2", 2), DType("int3", 3), INT4, INT8)
    },
    "nvfp4": Format(DType("float4", 4), 16, ((UINT8, 1),)),
    "mxfp8": Format(DType("float8", 8), 32, ((UINT8, 1),)),
    "mxfp4": Format(DType("float4", 4), 32, ((UINT8, 1),)),
}


class WeightTypes(NamedTuple):
    stored_float: DType
    float_type: DType  # what the model is cast to
    resized: Mapping[str, Shape]  # constants that have a size baked in, and change with it
    expands: bool = False  # the loader expands all that is quantised
    adapter_type: DType | None = None  # where LoRA's weights are not left in float32

    def is_quantised(self, stored: ParameterOrBuffer) -> bool:
        """Once the model runs."""
        return bool(stored.quantised) and not (self.expands or stored.expands)

    def scales_of(self, stored: ParameterOrBuffer) -> list[Layout]:
        return scales_of(stored) if self.is_quantised(stored) else []

    def of(self, stored: ParameterOrBuffer) -> Layout:
        shape = stored.shape if stored.parameter else self.resized.get(stored.name, stored.shape)
        if stored.quantised and self.is_quantised(stored):
            return shape, FORMATS[stored.quantised].dtype
        if self.adapter_type and ".lora_" in stored.name:
            return shape, self.adapter_type
        return shape, self.float_type if stored.dtype == self.stored_float and not stored.keeps_type else stored.dtype


def scales_of(stored: ParameterOrBuffer) -> list[Layout]:
    """What quantisation keeps beside a weight."""
    if not stored.quantised:
        return []
    dtype, usual, scales = FORMATS[stored.quantised]
    if stored.stored_bits:
        return [((max(round(prod(stored.shape) * (stored.stored_bits - dtype.bits) / 8), 0),), UINT8)]
    blocks = -(-prod(stored.shape) // (stored.block or usual or min(stored.shape[-2:])))
    return [((-(-blocks // shared),), dtype) for dtype, shared in scales]


def packed_bytes(stored: ParameterOrBuffer) -> int:
    """Of a quantised weight, with its scales."""
    layouts = [(stored.shape, FORMATS[str(stored.quantised)].dtype), *scales_of(stored)]
    return sum(dtype.bytes_for(prod(shape)) for shape, dtype in layouts)
