"""The kinds of work that kernels do. Each runs at a rate of its own."""

from enum import StrEnum
from typing import NamedTuple

from calc.dtypes import FLOAT32, DType


class Kind(StrEnum):
    # These count the elements that they read and write as their operations.
    STREAM = "stream"  # elementwise over packed tensors, with vector loads
    STRIDED = "strided"  # works out each element's address: broadcasts, casts, reductions, norms, pooling, gathers
    RELAYOUT = "relayout"  # cuDNN's copies to channels-last and back, which only tensor cores need
    TRANSFER = "transfer"  # to other GPUs, while other kernels run
    # These count a multiplication and an addition as two.
    PRODUCT = "product"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    FLASH_ATTENTION = "flash attention"
    EFFICIENT_ATTENTION = "efficient attention"


ARITHMETIC = (Kind.PRODUCT, Kind.CONVOLUTION, Kind.DEPTHWISE, Kind.FLASH_ATTENTION, Kind.EFFICIENT_ATTENTION)


class Work(NamedTuple):
    kind: Kind
    dtype: DType = FLOAT32
    overhead: float = 1.0  # operations run for each one counted: more for padded tiles, fewer under a causal mask
    launches: float = 1.0  # what it costs the host, against a call from Python that launches one kernel


STREAM, STRIDED, TRANSFER = map(Work, (Kind.STREAM, Kind.STRIDED, Kind.TRANSFER))
FOREACH = Work(Kind.STREAM, launches=0.5)  # one parameter's share of an optimizer's kernels over lists
