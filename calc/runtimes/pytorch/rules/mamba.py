"""Mamba 2, as transformers runs it without mamba-ssm's kernels: in float32, and all chunks at once."""

from collections.abc import Sequence

from calc.allocators.allocator import round_up
from calc.core.dtypes import FLOAT32, Shape
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.decoder import normalised
from calc.runtimes.pytorch.rules.elementwise import apply, plus, times
from calc.runtimes.pytorch.rules.linear import matmul
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.rules.views import split_last
from calc.runtimes.pytorch.tensor import Tensor


@rule("MambaScan")
def mamba_scan(
    call: Call, mixed: Tensor, steps: Tensor, a_log: Tensor, dt_bias: Tensor, skip: Tensor, past: Tensor | None = None
) -> Sequence[Tensor]:
    """mamba2_chunk_scan. Its einsums copy their operands into the order of a batched product."""
    batch, tokens, heads, width = call.shape
    groups, state, chunk = (call.attribute(name) for name in ("key_heads", "key_width", "chunk"))
    x, b, c = split_last(mixed, heads * width, groups * state, groups * state)
    if past and past.elements and tokens == 1:
        _states = [past.result_like() for _ in range(4)]  # the decay, the input's share, the decayed state, their sum
        return x.new_result(call.shape), past
    count = round_up(tokens, chunk) // chunk
    rows = batch, count, heads, chunk

    def laid_out(shape: Shape, *sources: Tensor) -> Tensor:
        return record(sources[0].new_result(shape, FLOAT32), sources)

    def copied(each: Tensor) -> Tensor:
        return each if call.process.autocast else aten.clone(each)  # there, the cast is the copy

    steps = laid_out((*rows, 1), apply("Softplus", plus(steps, dt_bias)), a_log)
    x, b, c = laid_out((*rows, width), x), laid_out((*rows, state), b), laid_out((*rows, state), c)
    residual = times(aten.clone(x), laid_out((heads, 1, 1), skip))
    x = times(x, steps)
    x, b, c = map(aten.clone, (x, b, c))
    decay = apply("Exp", laid_out((*rows, chunk), laid_out((*rows, chunk), steps)))
    scores = matmul(copied(c), aten.transpose(copied(b)))
    weights = times(scores, decay)
    within = matmul(copied(weights), copied(x))
    decayed = times(b, steps)
    states = matmul(aten.transpose(copied(x)), copied(decayed))
    states = laid_out((batch, heads, count + 1, width * state), states)
    carried = matmul(laid_out((batch, heads, count + 1, count + 1), steps), copied(states))
    del states
    before = record(carried.new_result((batch, count, heads, state, width)), [carried])
    read = matmul(copied(c), before)
    del before
    across = times(read, steps)
    output = plus(aten.clone(plus(within, across)), residual)
    kept = [] if past is None else [past if past.elements else output.new_result(call.shapes[1], FLOAT32)]
    return record(output.view(call.shape, (tokens * heads * width, heads * width, width, 1)), [output]), *kept


@rule("MambaNorm")
def mamba_norm(call: Call, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Unlike the delta rule's, it gates first."""
    gated = times(aten.cast(aten.reshape(x, gate.shape), FLOAT32), apply("Silu", aten.cast(gate, FLOAT32)))
    return aten.cast(times(weight, aten.cast(normalised(gated), x.dtype)), weight.dtype)
