"""Qwen3.5's linear attention, the gated delta rule, as transformers runs it without flash-linear-attention."""

from collections.abc import Sequence

from calc.allocators.allocator import round_up
from calc.devices.work import Kind, Work
from calc.dtypes import FLOAT32
from calc.simulate.pytorch import aten
from calc.simulate.pytorch.autograd import needs_grad, record
from calc.simulate.pytorch.rules.decoder import normalised
from calc.simulate.pytorch.rules.elementwise import apply, plus, times
from calc.simulate.pytorch.rules.linear import matmul
from calc.simulate.pytorch.rules.reductions import summed
from calc.simulate.pytorch.rules.registry import Call, rule
from calc.simulate.pytorch.rules.views import narrow, split_last
from calc.simulate.pytorch.tensor import Edge, Gradients, Tensor

_CHUNK = 64  # tokens
_KERNELS_PER_CHUNK, _STATE_PASSES = 12, 10  # of the loop; the times that they read or write the state
_MOST_STAND_INS = 16  # beyond so many chunks, one tensor stands for what several of them keep


@rule("CausalConv")
def causal_convolution(call: Call, x: Tensor, weight: Tensor, past: Tensor | None = None) -> Sequence[Tensor]:
    """A depthwise convolution along the tokens, and SiLU. The cache keeps the last few inputs."""

    def backward(grad: Tensor, edges: Sequence[Edge | None], x: Tensor) -> Gradients:
        _packed = x.contiguous()
        return [edge and grad.new(edge.shape) for edge in edges]

    state = [] if past is None else [past if past.elements else x.new(call.shapes[1])]
    x, weight = aten.to_half(aten.transpose(x)), aten.to_half(weight)
    packed, (batch, channels, tokens) = x.contiguous(), x.shape
    padded = record(packed.new((batch, channels, tokens + weight.shape[-1] - 1)), [x, weight], backward, saved=[x])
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
        _states = [past.like() for _ in range(3)]  # decayed, the update, and their sum
        return value.new(call.shape), value.new((0,)), past
    piece, last_state = _chunked(query, key, value, beta, decay)
    state = [] if past is None else [past if past.elements else last_state.like()]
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
        return record(x.new((*chunks, x.shape[3] if x.rank == 4 else 1), FLOAT32), [x])

    query, key, value = (record(x.new((batch, heads, tokens, x.shape[3]), FLOAT32), [x]) for x in (query, key, value))
    query = _unit_length(query)
    key = _unit_length(key)
    query = times(query)
    query, key, value, beta, decay = map(in_chunks, (query, key, value, beta, decay))
    weighted_values, weighted_keys = times(value, beta), times(key, beta)
    pairwise = apply("Exp", record(decay.new((*chunks, _CHUNK)), [decay]))
    system = times(matmul(weighted_keys, aten.transpose(key)), pairwise)
    within = times(matmul(query, aten.transpose(key)), pairwise)
    decayed_keys = times(weighted_keys, decay)
    new_values, carried_keys = _solved(system, weighted_values), _solved(system, decayed_keys)
    output = new_values.like()
    query = times(query, decay)
    key = times(key, decay)
    state = value.new((batch, heads, key.shape[-1], value.shape[-1]))
    output = _scanned(output, state, new_values, [aten.to_half(x) for x in (carried_keys, query, within, key)])
    return record(result.new(result.shape), [output]), state


def _unit_length(x: Tensor) -> Tensor:
    return times(x, apply("Rsqrt", plus(summed(times(x, x), (3,), (*x.shape[:3], 1)))))


def _solved(system: Tensor, right: Tensor) -> Tensor:
    solution = right.like(FLOAT32)
    return record(solution, [system, right], saved=[system, solution])


def _scanned(output: Tensor, state: Tensor, new_values: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """The loop as one call. Backward needs the state before each chunk, and each chunk's corrected values."""

    def backward(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
        _one_chunks = grad.like(), grad.like()  # a chunk's gradient is written into zeros of the whole size
        grad.runtime.launch(
            work._replace(launches=2 * work.launches), 2 * operations, 2 * moved + count * 4 * grad.bytes
        )
        return [edge and grad.new(edge.shape, edge.dtype) for edge in edges]

    # One chunk's corrected values and what it reads from the state; the state decayed, its update, and their sum.
    _steps = [output.new((output.elements // output.shape[2],)) for _ in range(2)] + [state.like() for _ in range(3)]
    count, kept = output.shape[2], list[Tensor]()
    # Each chunk multiplies by the state three times, and by its own scores once.
    work = Work(Kind.PRODUCT, factors[0].dtype, launches=_KERNELS_PER_CHUNK * count)
    operations = 2 * output.elements * (3 * state.shape[-2] + _CHUNK)
    moved = _STATE_PASSES * count * state.bytes + sum(each.bytes for each in (output, new_values, *factors))
    state.runtime.launch(work, operations, moved)
    if needs_grad(new_values):
        groups, half = min(count, _MOST_STAND_INS), state.runtime.autocast
        for size in (count // groups + (group < count % groups) for group in range(groups)):
            kept += state.blank((size, *state.shape)), state.blank((size, output.elements // count), half)
            kept += [state.blank((2, size, *state.shape), half)] if half else []
    return record(output, [new_values, *factors], backward, saved=[*factors, *kept])
