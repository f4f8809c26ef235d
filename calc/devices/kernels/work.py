"""The kinds of work that kernels do. Each runs at a rate of its own."""

from enum import StrEnum
from math import inf
from typing import NamedTuple

from calc.core.dtypes import FLOAT32, DType


class KernelKind(StrEnum):
    # These only move bytes.
    ELEMENTWISE = "stream"  # elementwise over packed tensors, with vector loads
    FOREACH = "foreach"  # one parameter's share of an optimizer's kernels over lists
    FUSED = "fused"  # what torch.compile makes of elementwise kernels and reductions
    TRANSFER = "transfer"  # to other GPUs, while other kernels run
    # These count elements as their operations.
    STRIDED = "strided"  # works out each element's address: broadcasts, casts, gathers. It counts a read and a write
    RELAYOUT = "relayout"  # cuDNN's copies to channels-last and back, which only tensor cores need
    REDUCTION = "reduction"
    ROW_NORM = "row norm"  # a block for each row
    CHANNEL_NORM = "channel norm"  # a block for each channel or group
    POOLING = "pooling"
    INTERPOLATION = "interpolation"
    SCATTER = "scatter"  # atomic additions
    TIME_STEP = "time step"  # of a recurrent layer, which waits for the one before. It counts steps
    # These count a multiplication and an addition as two.
    GEMM = "product"
    UNALIGNED_GEMM = "unaligned product"  # its rows don't start on 16 bytes, so it can't load whole vectors
    CONVOLUTION = "convolution"
    # Groups, odd channels and TF32 operands that need transposing take kernels with Ampere's instructions.
    OLDER_CONVOLUTION = "older convolution"
    DIRECT_CONVOLUTION = "direct convolution"  # of a shape that tensor cores are no use for
    DEPTHWISE = "depthwise"  # PyTorch's own
    CUDNN_DEPTHWISE = "cudnn depthwise"
    FLASH_ATTENTION = "flash attention"
    EFFICIENT_ATTENTION = "efficient attention"


PRODUCTS = (KernelKind.GEMM, KernelKind.UNALIGNED_GEMM)
CONVOLUTIONS = (
    KernelKind.CONVOLUTION,
    KernelKind.OLDER_CONVOLUTION,
    KernelKind.DIRECT_CONVOLUTION,
    KernelKind.DEPTHWISE,
    KernelKind.CUDNN_DEPTHWISE,
)
ATTENTIONS = (KernelKind.FLASH_ATTENTION, KernelKind.EFFICIENT_ATTENTION)
ARITHMETIC = (*PRODUCTS, *CONVOLUTIONS, *ATTENTIONS)


class Work(NamedTuple):
    """A kernel, as far as its rate depends on its shape."""

    kind: KernelKind
    dtype: DType = FLOAT32
    overhead: float = 1.0  # operations run for each one counted: more for padded tiles, fewer under a causal mask
    launches: float = 1.0  # calls that it stands for
    blocks: float = inf  # the multiprocessors that it can keep busy
    dispatch: float = 1.0  # what a call costs the host, against one from eager Python


ELEMENTWISE, STRIDED, TRANSFER = map(Work, (KernelKind.ELEMENTWISE, KernelKind.STRIDED, KernelKind.TRANSFER))
REDUCTION, POOLING = map(Work, (KernelKind.REDUCTION, KernelKind.POOLING))
IN_VECTORS = Work(KernelKind.STRIDED, overhead=0.4)  # one address serves several elements
TRANSPOSING = Work(KernelKind.STRIDED, overhead=1.7)  # neighbouring threads read from far apart
FOREACH = Work(KernelKind.FOREACH, launches=0.5)
