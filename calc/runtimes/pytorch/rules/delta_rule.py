"""Qwen3.5's linear attention, the gated delta rule, as transformers runs it without flash-linear-attention."""

from collections.abc import Sequence

from calc.allocators.allocator import round_up
from calc.core.dtypes import FLOAT32
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.rules.decoder import normalised
from calc.runtimes.pytorch.rules.elementwise import apply, plus, times
from calc.runtimes.pytorch.rules.linear import matmul
from calc.runtimes.pytorch.rules.reductions import summed
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.rules.views import narrow, split_last
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor

_CHUNK = 64  # tokens
_KERNELS_PER_CHUNK, _STATE_PASSES = 12, 10  # of the loop; the times that they read or write the state
_MOST_STAND_INS = 16  # beyond so many chunks, one tensor stands for what several of them keep


@rule("CausalConv")
def causal_convolution(call: Call, x: Tensor, weight: Tensor, past: Tensor | None = None) -> Sequence[Tensor]:
    """A depthwise convolution along the tokens, and SiLU. The cache keeps the last few inputs."""

    def backward(grad: Tensor, edges: Sequence[Edge | None], x: Tensor) -> Gradients:
        _packed = x.contiguous()
        return [edge and grad.new_result(edge.shape) for edge in edges]

    state = [] if past is None else [past if past.elements else x.new_result(call.shapes[1])]
    x, weight = aten.to_half(aten.transpose(x)), aten.to_half(weight)
    packed, (batch, channels, tokens) = x.contiguous(), x.shape
    padded = record(
        packed.new_result((batch, channels, tokens + weight.shape[-1] - 1)), [x, weight], backward, saved=[x]
    )
    del packed
    return aten.transpose(apply("Silu", narrow(padded, tokens))), *state


@rule("GatedDeltaRule")
def gated_delta_rule(
    call: Call, mixed: Tensor, beta: Tensor, decay: Tensor, a_log: Tensor, dt_bias: Tensor, past: Tensor | None = None
) -> Sequence[Tensor]:
    """Its result twice, since the module holds on to the piece that it concatenates, and the state for the cache."""
    batch, tokens, heads, width = call.shape
    key_heads, key_width = call.attribute("key_heads"), call.attribute("key_width")
    query, key, value = split_last(mixed, key_heads * key_width, key_heads * key_width, heads * width)
    query, key = (aten.reshape(x, (batch, tokens, key_heads, key_width)) for x in (query, key))
    value = aten.reshape(value, call.shape)
    beta = apply("Sigmoid", beta)
    decay = times(a_log, apply("Softplus", plus(aten.cast(decay, FLOAT32), dt_bias)))
    if past and past.elements and tokens == 1:
        _states = [past.result_like() for _ in range(3)]  # decayed, the update, and their sum
        return value.new_result(call.shape), value.new_result((0,)), past
    piece, last_state = _chunked(query, key, value, beta, decay)
    state = [] if past is None else [past if past.elements else last_state.result_like()]
    return aten.clone(piece), piece, *state


@rule("GatedRMSNorm")
def gated_rms_norm(call: Call, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    output = times(weight, aten.cast(normalised(x), x.dtype))
    output = times(output, apply("Silu", aten.cast(aten.reshape(gate, x.shape), FLOAT32)))
    return aten.reshape(aten.cast(output, x.dtype), call.shape)


def _chunked(query: Tensor, key: Tensor, value: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """torch_chunk_gated_delta_rule: all chunks at once in float32, and then a loop over them."""
    (batch, tokens, heads, _), result = value.shape, value.detach()
    chunks = (batch, heads, round_up(tokens, _CHUNK) // _CHUNK, _CHUNK)

    def in_chunks(x: Tensor) -> Tensor:
        return record(x.new_result((*chunks, x.shape[3] if x.rank == 4 else 1), FLOAT32), [x])

    query, key, value = (
        record(x.new_result((batch, heads, tokens, x.shape[3]), FLOAT32), [x]) for x in (query, key, value)
    )
    query = _unit_length(query)
    key = _unit_length(key)
    query = times(query)
    query, key, value, beta, decay = map(in_chunks, (query, key, value, beta, decay))
    weighted_values, weighted_keys = times(value, beta), times(key, beta)
    pairwise = apply("Exp", record(decay.new_result((*chunks, _CHUNK)), [decay]))
    system = times(matmul(weighted_keys, aten.transpose(key)), pairwise)
    within = times(matmul(query, aten.transpose(key)), pairwise)
    decayed_keys = times(weighted_keys, decay)
    new_values, carried_keys = _solved(system, weighted_values), _solved(system, decayed_keys)
    output = new_values.result_like()
    query = times(query, decay)
    key = times(key, decay)
    state = value.new_result((batch, heads, key.shape[-1], value.shape[-1]))
    output = _scanned(output, state, new_values, [aten.to_half(x) for x in (carried_keys, query, within, key)])
    return record(result.new_result(result.shape), [output]), state


def _unit_length(x: Tensor) -> Tensor:
    return times(x, apply("Rsqrt", plus(summed(times(x, x), (3,), (*x.shape[:3], 1)))))


def _solved(system: Tensor, right: Tensor) -> Tensor:
    solution = right.result_like(FLOAT32)
    return record(solution, [system, right], saved=[system, solution])


def _scanned(output: Tensor, state: Tensor, new_values: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """The loop as one call. Backward needs the state before each chunk, and each chunk's corrected values."""

    def backward(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
        _one_chunks = grad.result_like(), grad.result_like()  # a chunk's gradient goes into zeros of the whole size
        grad.process.launch(work._replace(launches=2 * work.launches), 2 * flops, 2 * moved + count * 4 * grad.bytes)
        return [edge and grad.new_result(edge.shape, edge.dtype) for edge in edges]

    # One chunk's corrected values and what it reads from the state; the state decayed, its update, and their sum.
    _steps = [output.new_result((output.elements // output.shape[2],)) for _ in range(2)] + [
        state.result_like() for _ in range(3)
    ]
    count, kept = output.shape[2], list[Tensor]()
    # Each chunk multiplies by the state three times, and by its own scores once.
    work = Work(KernelKind.GEMM, factors[0].dtype, launches=_KERNELS_PER_CHUNK * count)
    flops = 2 * output.elements * (3 * state.shape[-2] + _CHUNK)
    moved = _STATE_PASSES * count * state.bytes + sum(each.bytes for each in (output, new_values, *factors))
    state.process.launch(work, flops, moved)
    if needs_grad(new_values):
        groups, half = min(count, _MOST_STAND_INS), state.process.autocast
        for size in (count // groups + (group < count % groups) for group in range(groups)):
            kept += state.new_empty((size, *state.shape)), state.new_empty((size, output.elements // count), half)
            kept += [state.new_empty((2, size, *state.shape), half)] if half else []
    return record(output, [new_values, *factors], backward, saved=[*factors, *kept])
