"""The kinds of work that kernels do. Each runs at a rate of its own."""

from enum import StrEnum
from typing import NamedTuple

from calc.core.dtypes import FLOAT32, DType


class KernelKind(StrEnum):
    # These count the elements that they read and write as their operations.
    ELEMENTWISE = "stream"  # elementwise over packed tensors, with vector loads
    STRIDED = "strided"  # works out each element's address: broadcasts, casts, reductions, norms, pooling, gathers
    RELAYOUT = "relayout"  # cuDNN's copies to channels-last and back, which only tensor cores need
    TRANSFER = "transfer"  # to other GPUs, while other kernels run
    # These count a multiplication and an addition as two.
    GEMM = "product"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    FLASH_ATTENTION = "flash attention"
    EFFICIENT_ATTENTION = "efficient attention"


ARITHMETIC = (
    KernelKind.GEMM,
    KernelKind.CONVOLUTION,
    KernelKind.DEPTHWISE,
    KernelKind.FLASH_ATTENTION,
    KernelKind.EFFICIENT_ATTENTION,
)


class Work(NamedTuple):
    kind: KernelKind
    dtype: DType = FLOAT32
    overhead: float = 1.0  # operations run for each one counted: more for padded tiles, fewer under a causal mask
    launches: float = 1.0  # what it costs the host, against a call from Python that launches one kernel


ELEMENTWISE, STRIDED, TRANSFER = map(Work, (KernelKind.ELEMENTWISE, KernelKind.STRIDED, KernelKind.TRANSFER))
FOREACH = Work(KernelKind.ELEMENTWISE, launches=0.5)  # one parameter's share of an optimizer's kernels over lists
