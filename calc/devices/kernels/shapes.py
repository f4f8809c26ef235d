"""From a call's shapes to the work of the kernel that its library picks.

The tiles and ratios here are read from single operators on an H200 (data/measured/h200/operators.jsonl.xz).
"""

from functools import lru_cache
from math import ceil, gcd, inf, prod

from calc.core.dtypes import DType
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.work import KernelKind, Work

VECTOR_BYTES = 16

_TILE, _SPLIT_DEPTH = 128 * 256, 1024  # a block's outputs, and the depth from which a product is split among blocks
_FEW_BLOCKS = 256  # short of so many, the libraries take smaller tiles and split sooner
_STORING_DEPTH = 32  # an fp32 tile is started and stored in the time of so many steps along the depth
_THINNEST_TILE = 64 * 32  # of a product with two short sides
_SINGLE_LOADS = 2.2  # what loading half-precision numbers one by one costs, against in pairs
_SINGLE_STORES = 128  # and what storing them costs, in steps along the depth
_SHORT_ROWS = 1.3  # the planes of one image seldom fill their last tile
_INPUT_CHANNELS, _OUTPUT_CHANNELS = 8, 32  # fewer are padded to the smallest tile that tensor cores multiply
_HALF_RATE_CHANNELS = 48  # with so few outputs, gathering the input takes as long as multiplying it
_COLOUR_CHANNELS, _WIDE_DILATION = 4, 8
_PATCH_STRIDE, _LONGEST_FILTER = 4, 32  # tensor cores' kernels take no longer filter
_NO_REUSE = 2.3  # windows that hardly overlap, in patches or under a wide dilation, are each gathered anew
_STORING_TAPS = 48  # a first layer stores an output in the time of so many multiplications
_WORTH_A_COPY = {2: 200, 4: 500, 8: 500}  # by their alignment: multiplications for each element of unaligned planes
_INDEXING_TAPS = 6  # a depthwise kernel works out its addresses in the time of so many taps
_DEPTHWISE_PASSES = {"forward": 1.0, "input-gradient": 1.4, "weight-gradient": 1.8}
_ROW_START = 1024  # a block takes as long to start and to reduce as to pass over so many elements
_ATTENTION_TILE = 64
_ATTENTION_START = {KernelKind.FLASH_ATTENTION: 256, KernelKind.EFFICIENT_ATTENTION: 64}  # likewise, in keys
_READING_A_MASK = 1.8


def padding(extent: int, tile: int) -> float:
    """How many times as large it is in whole tiles."""
    return ceil(extent / tile) * tile / extent if extent else 1.0


def _blocks(outputs: int, depth: int) -> float:
    tiles = max(outputs / _TILE, 1)
    return max(tiles * max(depth / _SPLIT_DEPTH, 1), min(2 * tiles * max(4 * depth / _SPLIT_DEPTH, 1), _FEW_BLOCKS))


def product(dtype: DType, outputs: tuple[int, int, int], depth: int, alignment: int = VECTOR_BYTES) -> Work:
    """`outputs` is the batch, the rows and the columns. `alignment` is the bytes that all rows start on."""
    shortest, short, _ = sorted((*outputs[1:], depth))
    overhead = max(1.0, _THINNEST_TILE / max(shortest * short, 1))
    overhead *= 1 + _STORING_DEPTH / max(depth, _STORING_DEPTH) if dtype.bits > 16 else 1
    blocks = _blocks(prod(outputs), depth) if shortest >= _OUTPUT_CHANNELS else inf
    if alignment >= VECTOR_BYTES or dtype.bits != 16:
        return Work(KernelKind.GEMM, dtype, overhead, blocks=blocks)
    overhead *= (_SINGLE_LOADS if alignment < 4 else 1) + _SINGLE_STORES / max(depth, _SINGLE_STORES)
    return Work(KernelKind.UNALIGNED_GEMM, dtype, overhead, blocks=blocks)


def convolution(call: Convolution, dtype: DType, native: bool) -> Work:
    """`native` is a depthwise one that runs PyTorch's own kernel."""
    outputs, inputs, taps = call.weight[0] // call.groups, call.weight[1], max(prod(call.weight[2:]), 1)
    if call.depthwise:
        overhead = (1 + _INDEXING_TAPS / taps) * _DEPTHWISE_PASSES[call.direction]
        if not native:  # strides defeat its reuse of what it has loaded
            strided = 1 if call.direction == "forward" else max(call.strides)
            return Work(KernelKind.CUDNN_DEPTHWISE, dtype, overhead * strided * (call.element_bytes / 2) ** 0.5)
        visited = prod(call.strides) if call.direction == "input-gradient" else 1  # a thread for each input
        return Work(KernelKind.DEPTHWISE, dtype, overhead * visited)
    if call.direction != "forward" and max(call.dilations, default=1) >= _WIDE_DILATION:
        return Work(KernelKind.DIRECT_CONVOLUTION, dtype, _NO_REUSE)
    overhead = padding(outputs, _OUTPUT_CHANNELS)
    if inputs <= _COLOUR_CHANNELS and call.groups == 1:
        overhead *= 1 + _STORING_TAPS / max(inputs * taps, 1)
        patches = max(call.strides) >= _PATCH_STRIDE and not call.channels_last
        return Work(KernelKind.DIRECT_CONVOLUTION, dtype, overhead * (_NO_REUSE if patches else 1))
    if max(call.weight[2:]) > _LONGEST_FILTER:
        return Work(KernelKind.DIRECT_CONVOLUTION, dtype, overhead * _NO_REUSE)
    over_planes, alignment = is_plain_product(call), _plane_alignment(call)
    if over_planes and dtype.bits == 16 and alignment < VECTOR_BYTES:
        return Work(KernelKind.UNALIGNED_GEMM, dtype, overhead * _SHORT_ROWS * (_SINGLE_LOADS if alignment < 4 else 1))
    overhead *= padding(inputs, _INPUT_CHANNELS) * (1 + (_HALF_RATE_CHANNELS / max(outputs, _OUTPUT_CHANNELS)) ** 2)
    transposes = dtype.bits > 16 and (over_planes or call.direction == "weight-gradient")
    is_older = call.groups > 1 or has_odd_channels(call) or transposes
    kind = KernelKind.OLDER_CONVOLUTION if is_older else KernelKind.CONVOLUTION
    return Work(kind, dtype, overhead, blocks=_blocks(prod(call.output), inputs * taps))


def is_plain_product(call: Convolution) -> bool:
    """Whether cuDNN multiplies contiguous planes as they are."""
    if not call.pointwise or call.direction == "weight-gradient" or call.channels_last:
        return False
    return prod(call.weight) <= sum(call.weight[:2]) * _WORTH_A_COPY.get(_plane_alignment(call), inf)


def _plane_alignment(call: Convolution) -> int:
    return gcd(VECTOR_BYTES, prod(call.input[2:]) * call.element_bytes)


def has_odd_channels(call: Convolution) -> bool:
    """Whether cuDNN pads them in a copy, so that each pixel starts on a whole vector."""
    return any(each[1] * call.element_bytes % VECTOR_BYTES for each in (call.input, call.output))


def attention(kind: KernelKind, dtype: DType, scores: tuple[int, int], width: int, causal: bool, masked: bool) -> Work:
    """`scores` is the queries by the keys. A causal mask skips the tiles above the diagonal."""
    queries, keys = scores
    if queries == 1:
        return Work(kind, dtype)
    overhead = prod(padding(each, _ATTENTION_TILE) for each in (queries, keys, width))
    overhead *= _READING_A_MASK if masked and kind == KernelKind.FLASH_ATTENTION else 1
    return Work(kind, dtype, overhead * ((0.5 if causal else 1) + _ATTENTION_START[kind] / max(keys, 1)))


@lru_cache(maxsize=256)
def row_norm(width: int) -> tuple[Work, Work]:
    """Of the forward kernel, and of each of backward's two, which pass over a row twice."""
    start = _ROW_START / max(width, 1)
    return Work(KernelKind.ROW_NORM, overhead=1 + start), Work(KernelKind.ROW_NORM, overhead=2 + start / 2)
