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

    def pieces(self, stored: Stored) -> list[tuple[Shape, DType]]:
        """The tensor itself, then what its quantisation adds."""
        shape = self.resized.get(stored.name, stored.shape)
        if stored.quantised == "int8":
            return [(shape, INT8), ((max(shape),), FLOAT32)]
        if stored.quantised:
            return [(shape, INT4), ((-(-prod(shape) // _INT4_BLOCK),), FLOAT32)]
        follows = stored.dtype == self.stored_float and not stored.keeps_type
        return [(shape, self.float_type if follows else stored.dtype)]
