"""A mixture of experts, as transformers runs it: every token is copied for each of its experts, the copies are sorted,
and one grouped product serves all the experts (transformers/integrations/moe.py). So routing changes no size."""

from collections.abc import Callable, Mapping, Sequence

from calc.core.dtypes import FLOAT32, INT64, Shape
from calc.core.units import MIB
from calc.devices.kernels.experts import ExpertCopies
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record
from calc.runtimes.pytorch.rules.elementwise import apply, plus, square, times
from calc.runtimes.pytorch.rules.linear import matmul, project
from calc.runtimes.pytorch.rules.normalisation import softmax
from calc.runtimes.pytorch.rules.reductions import summed
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.rules.views import cat, narrow, pieces_of, split_last
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, result_type

_CHUNK_BYTES = 256 * MIB  # in training, the experts' results are weighed and summed so much at a time
_MOST_CHUNKS = 32  # that are simulated


@rule("Router")
def router(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *lora: Tensor | None) -> Sequence[Tensor]:
    """Each token's share for each of its experts, and which those are."""
    weight = _adapted(weight, *lora)
    if call.attribute("scores_in_float32"):
        x, weight = aten.cast(x, FLOAT32), aten.cast(weight, FLOAT32)
    logits = project(x, weight, bias)
    scores = softmax(logits, widen=True)
    chosen = scores.new_result(call.shape, INT64)
    shares = record(scores.new_result(call.shape), [scores], saved=[chosen])
    return shares if call.attribute("shares_in_float32") else aten.cast(shares, logits.dtype), chosen


@rule("Experts")
def experts(call: Call, x: Tensor, shares: Tensor, chosen: Tensor, *weights: Tensor | None) -> Tensor:
    """After the weights may come LoRA's two factors for each."""
    gate_up, gate_up_bias, down, down_bias, *lora = weights
    assert gate_up and down
    order, owners = chosen.new_result((chosen.elements,)), chosen.new_result((chosen.elements,))
    selected = _rows(x, order)
    if gate_up.dtype.floating and not any(map(needs_grad, (x, *weights))):
        _copy_for_each_token(chosen, gate_up, down)
    gate_up = _adapted(gate_up, *lora[:2])
    biases = gate_up_bias and _rows(gate_up_bias, owners)
    rows = _grouped(selected, gate_up, biases)
    rows = _ACTIVATIONS[call.attribute("activation")](rows)
    down = _adapted(down, *lora[2:])
    biases = down_bias and _rows(down_bias, owners)
    rows = _grouped(rows, down, biases)
    rows = record(rows.result_like(), [rows], saved=[order, rows])  # back in the tokens' order
    mixed = _weighted_sum(
        aten.reshape(rows, (shares.elements // shares.shape[-1], shares.shape[-1], x.shape[-1])), shares
    )
    return aten.reshape(aten.cast(mixed, x.dtype), x.shape)


def _copy_for_each_token(chosen: Tensor, *projections: Tensor) -> None:
    count, top_k, dtype = projections[0].shape[0], chosen.shape[-1], projections[0].dtype
    sizes = [each.bytes // count for each in projections]
    routing = chosen.elements // top_k, top_k, count
    chosen.process.scratch(*(ExpertCopies(size, sum(sizes), dtype, *routing) for size in sizes))


@rule("DenseExperts")
def dense_experts(call: Call, x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Llama 4's: every token is repeated for every expert. The weights are (experts, inputs, outputs)."""

    def product(rows: Tensor, weight: Tensor) -> Tensor:
        return matmul(rows, weight if weight.dtype.floating else rows.new_result(weight.shape))

    shape = (gate_up.shape[0], x.elements // x.shape[-1], x.shape[-1])
    rows = times(record(x.new_result(shape), [x]), record(scores.new_result((*shape[:2], 1)), [scores]))
    both = product(rows, gate_up)
    results = product(_gate(both), down)
    return aten.reshape(summed(results, (0,), shape[1:]), x.shape)


@rule("SquaredRelu")
def squared_relu(call: Call, x: Tensor) -> Tensor:
    return square(apply("Relu", x))


def _adapted(weight: Tensor, down: Tensor | None = None, up: Tensor | None = None) -> Tensor:
    """PEFT adapts a parameter that is no Linear layer by adding B @ A to a copy of it, which backward then needs."""
    if not (down and up):
        return weight
    factors = aten.cast(down, weight.dtype), aten.cast(up, weight.dtype)
    return record(weight.result_like(), factors, saved=factors)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return record(table.new_result((indices.elements, table.shape[-1])), [table], saved=[indices])


def _grouped(rows: Tensor, weight: Tensor, biases: Tensor | None) -> Tensor:
    """grouped_mm, which autocast leaves alone. `weight` is (experts, outputs, inputs)."""

    (count, outputs, inputs), tokens, weight_bytes = weight.shape, rows.shape[0], weight.bytes
    chosen = 1 - (1 - 1 / count) ** tokens  # the share of the experts that are read, if routing is even

    def product(like: Tensor, shape: Shape) -> Tensor:
        moved = like.dtype.bytes_for(tokens * (inputs + outputs)) + chosen * weight_bytes
        like.process.launch(Work(KernelKind.GEMM, like.dtype), 2 * tokens * inputs * outputs, moved)
        return like.new_empty(shape)

    def backward(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor | None) -> Gradients:
        grad.process.use_cublas()
        of_weight = edges[1] and product(grad, edges[1].shape)
        return [edges[0] and product(grad, edges[0].shape), of_weight, grad]

    rows = aten.cast(rows, weight.dtype) if weight.dtype.floating else rows
    output = product(rows, (tokens, outputs))
    rows.process.use_cublas()
    saved = [rows if needs_grad(weight) else None, weight if needs_grad(rows) else None]
    return record(output, [rows, weight, biases], backward, saved)


def _gate(gate_up: Tensor) -> Tensor:
    gate, up = split_last(gate_up, *[gate_up.shape[-1] // 2] * 2)
    return times(apply("Silu", gate), up)


def _clamped_gate(gate_up: Tensor) -> Tensor:
    """gpt-oss's."""
    gate, up = (apply("Clip", narrow(gate_up, gate_up.shape[-1] // 2)) for _ in range(2))
    gated = times(gate, apply("Sigmoid", times(gate)))
    return times(plus(up), gated)


_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "gated": _gate,
    "clamped": _clamped_gate,
    "squared": lambda rows: square(apply("Relu", rows)),
}


def _weighted_sum(rows: Tensor, shares: Tensor) -> Tensor:
    def mixed(rows: Tensor, shares: Tensor) -> Tensor:
        return aten.cast(summed(times(rows, shares), (1,), rows.shape[::2]), rows.dtype)

    tokens, shares = rows.shape[0], aten.reshape(shares, (*rows.shape[:2], 1))
    chunk = max(_CHUNK_BYTES // result_type(rows, shares).bytes_for(rows.elements // tokens), tokens // _MOST_CHUNKS, 1)
    if tokens <= chunk or not (needs_grad(rows) or needs_grad(shares)):
        return mixed(rows, shares)
    counts = [min(chunk, tokens - start) for start in range(0, tokens, chunk)]
    pieces = (pieces_of(x, [(count, *x.shape[1:]) for count in counts]) for x in (rows, shares))
    return cat([*map(mixed, *pieces)], axis=0)
