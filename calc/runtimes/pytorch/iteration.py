"""A Loop or Scan in the graph is a Python loop: backward needs what every iteration saved."""

from collections.abc import Callable, Sequence

from calc.core.dtypes import UINT8
from calc.runtimes.pytorch.aten import pass_through
from calc.runtimes.pytorch.autograd import record, record_several
from calc.runtimes.pytorch.rules import Call
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor

_SIMULATED = 4  # iterations. What the second leaves once the third has run stands for all the others.
_MOST_STAND_INS = 256  # beyond so many iterations, one tensor stands for several


def finish_loop(
    call: Call, trip_count: int, values: dict[str, Tensor], run_body: Callable[[], None], body: range
) -> Sequence[Tensor]:
    """The loop's results, for a body that has run once."""
    layer, log = call.layer, call.process.logs[call.process.gpu]
    carried, results = layer.attributes["carried"], layer.inputs[: len(layer.outputs)]
    collected = [[values[name]] for name in results[len(carried) :]]  # in Python, lists that are stacked at the end
    call.process.kernels.repeat_layers(body, max(trip_count / _SIMULATED, 1))
    marks: list[int] = []
    stand_ins: list[Tensor] = []
    for iteration in range(2, min(trip_count, _SIMULATED) + 1):
        marks.append(len(log))
        state = [values[name] for name in results[: len(carried)]]
        if iteration == _SIMULATED:
            since, sizes = set(log[marks[0] :: 2]), call.process.buffers.sizes
            kept = [sizes[event] for event in log[marks[0] : marks[1] : 2] if event >= 0 and ~event not in since]
            stand_ins = _stand_ins(values[results[0]], kept, trip_count - _SIMULATED)
            state = [record(each.detach(), [each], pass_through, saved=stand_ins) for each in state]
        values.update(zip(carried, state, strict=True))
        del state
        run_body()
        for items, name in zip(collected, results[len(carried) :], strict=True):
            items.append(values[name])
    outputs = [_final_state(call, index, values[name]) for index, name in enumerate(results[: len(carried)])]
    for index, items in enumerate(collected, len(carried)):
        stacked = items[0].new_result(call.shapes[index])
        outputs += record_several([stacked], items, _unstacked, saved=() if carried else stand_ins)
    return outputs


def _stand_ins(like: Tensor, kept: Sequence[int], iterations: int) -> list[Tensor]:
    groups = min(iterations, _MOST_STAND_INS)
    counts = (iterations // groups + (group < iterations % groups) for group in range(groups))
    return [like.new_empty((count * size,), UINT8) for count in counts for size in kept if size]


def _final_state(call: Call, index: int, last: Tensor) -> Tensor:
    """A state that grows in each iteration ends larger than the simulated ones."""
    shape = call.shapes[index]
    return last if last.shape == shape else record(last.new_result(shape), [last])


def _unstacked(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
    return [edge and grad.view(edge.shape, edge.strides) for edge in edges]
