"""How a parameter or a buffer is laid out on the card."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from calc.dtypes import FLOAT32, INT4, INT8, DType, Shape
from calc.network.layers import Stored

_INT4_BLOCK = 64  # weights for each scale, as in bitsandbytes


class WeightTypes(NamedTuple):
    stored_float: DType
    float_type: DType  # what the model is cast to
    resized: Mapping[str, Shape]  # constants that have a size baked in, and change with it

    def of(self, stored: Stored) -> tuple[Shape, DType]:
        shape = stored.shape if stored.parameter else self.resized.get(stored.name, stored.shape)
        if stored.quantised:
            return shape, INT8 if stored.quantised == "int8" else INT4
        return shape, self.float_type if stored.dtype == self.stored_float and not stored.keeps_type else stored.dtype


def scales_of(stored: Stored) -> list[tuple[Shape, DType]]:
    """What quantisation keeps beside a weight."""
    if stored.quantised == "int8":
        return [((max(stored.shape),), FLOAT32)]
    return [((-(-prod(stored.shape) // _INT4_BLOCK),), FLOAT32)] if stored.quantised else []
