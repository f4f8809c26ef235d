"""A Loop or Scan in the graph is a Python loop: backward needs what every iteration saved."""

from collections.abc import Callable, Sequence

from calc.allocators.events import Buffer
from calc.dtypes import UINT8
from calc.layers import Layer
from calc.simulate.pytorch.autograd import Edge, Gradients, record, record_several
from calc.simulate.pytorch.rules import Call
from calc.simulate.pytorch.tensor import Tensor

_SIMULATED = 4  # iterations. What the second leaves once the third has run stands for all the others.
_MOST_STAND_INS = 256  # beyond so many iterations, one tensor stands for several


def finish_loop(call: Call, values: dict[str, Tensor], run_body: Callable[[], None]) -> Sequence[Tensor]:
    """The loop's results, for a body that has run once."""
    layer, events = call.layer, call.runtime.devices[call.runtime.gpu]
    trip_count = call.graph.trip_counts[layer.attributes["node"]]
    carried, results = layer.attributes["carried"], layer.inputs[: len(layer.outputs)]
    collected = [[values[name]] for name in results[len(carried) :]]  # in Python, lists that are stacked at the end
    marks: list[int] = []
    stand_ins: list[Tensor] = []
    for iteration in range(2, min(trip_count, _SIMULATED) + 1):
        marks.append(len(events))
        state = [values[name] for name in results[: len(carried)]]
        if iteration == _SIMULATED:
            freed = {event.buffer for event in events[marks[0] :] if not event.allocates}
            kept = [event.buffer for event in events[marks[0] : marks[1]] if event.buffer not in freed]
            stand_ins = _stand_ins(values[results[0]], kept, trip_count - _SIMULATED)
            state = [record(each.detach(), [each], _passed_on, saved=stand_ins) for each in state]
        values.update(zip(carried, state, strict=True))
        del state
        run_body()
        for items, name in zip(collected, results[len(carried) :], strict=True):
            items.append(values[name])
    outputs = [_final_state(call, index, values[name]) for index, name in enumerate(results[: len(carried)])]
    for index, items in enumerate(collected, len(carried)):
        stacked = items[0].new(call.shapes[index])
        outputs += record_several([stacked], items, _unstacked, saved=() if carried else stand_ins)
    return outputs


def body_of(loop: Layer, before: Sequence[Layer], in_file: Callable[[str], str]) -> int:
    """Where its body starts among the layers before it."""
    made = loop.attributes["body"]
    return next((index for index, layer in enumerate(before) if in_file(layer.output) in made), len(before))


def _stand_ins(like: Tensor, kept: Sequence[Buffer], iterations: int) -> list[Tensor]:
    groups = min(iterations, _MOST_STAND_INS)
    counts = (iterations // groups + (group < iterations % groups) for group in range(groups))
    return [like.new((count * buffer.size,), UINT8) for count in counts for buffer in kept]


def _final_state(call: Call, index: int, last: Tensor) -> Tensor:
    """A state that grows in each iteration ends larger than the simulated ones."""
    shape = call.shapes[index]
    return last if last.shape == shape else record(last.new(shape), [last])


def _passed_on(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
    return [grad]


def _unstacked(grad: Tensor, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
    return [edge and grad.view(edge.shape, edge.strides) for edge in edges]
