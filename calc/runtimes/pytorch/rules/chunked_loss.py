"""TRL's output layer and cross-entropy in one, which holds one tile of the logits (trl/kernels/chunked_logprob.py)."""

from collections.abc import Sequence

from calc.core.dtypes import FLOAT32
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor

_TILE_TOKENS, _TILE_WORDS = 4096, 32768


@rule("ChunkedCrossEntropy")
def chunked_cross_entropy(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    """Backward computes each tile again, and sums both gradients in float32."""
    process, (words, width) = call.process, weight.shape
    tokens, compute = x.shape[0] * max(x.shape[1] - 1, 1), process.autocast or x.dtype
    rows, tiles = min(tokens, _TILE_TOKENS), -(-tokens // _TILE_TOKENS) * -(-words // _TILE_WORDS)

    def tiled(hidden: Tensor, weight: Tensor, products: int, slices: int) -> list[Tensor]:
        """What is live during a pass over the tiles."""
        live = [hidden.new_empty((rows, _TILE_WORDS), compute)]
        live += [hidden.new_empty((rows, width), compute) for _ in range(hidden.dtype != compute)]
        widths = [min(words, _TILE_WORDS), min(max(words - _TILE_WORDS, 0), _TILE_WORDS)][:slices]
        casts = [hidden.new_empty((each, width), compute) for each in widths if weight.dtype != compute]
        process.use_cublas()
        moved = products * (tiles * live[0].bytes + -(-tokens // _TILE_TOKENS) * weight.bytes)
        work = Work(KernelKind.GEMM, compute, launches=(products + 1) * tiles)
        process.launch(work, products * 2 * tokens * words * width, moved)
        return [*live, *casts[-1:]]

    def backward(grad: Tensor, edges: Sequence[Edge | None], hidden: Tensor, weight: Tensor) -> Gradients:
        sums = [edge and grad.new_result(edge.shape, FLOAT32) for edge in edges]
        _live = tiled(hidden, weight, 1 + sum(map(bool, edges)), slices=2)  # the next slice is cast before one is freed
        return [edge and each and each.to(edge.dtype) for edge, each in zip(edges, sums, strict=True)]

    hidden = record(x.new_result((tokens, width)), [x])  # those that have a label
    tiled(hidden, weight, products=1, slices=1)
    return record(hidden.new_result((), FLOAT32), [hidden, weight], backward, saved=[hidden, weight])
