"""Recurrent layers, whose workspaces and reserve the card decides."""

from collections.abc import Sequence
from math import prod

from calc.devices.recurrence import GATES, Recurrence
from calc.dtypes import UINT8
from calc.simulate.pytorch import aten
from calc.simulate.pytorch.autograd import needs_grad, record_several
from calc.simulate.pytorch.rules.dispatch import from_any_gradient
from calc.simulate.pytorch.rules.registry import Call, rule
from calc.simulate.pytorch.tensor import Edge, Gradients, Tensor


@rule(*GATES)
def one_layer(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    x, *others = (aten.to_half(tensor) for tensor in inputs)
    assert x and others[1]
    x = aten.contiguous(x)
    directions, _, hidden = others[1].shape
    return _in_cudnn(call, call.layer.kind, 1, prod(x.shape[:2]) * directions * hidden, x, [x, *others])


@rule("Recurrent")
def all_layers(call: Call, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """A captured nn.LSTM, nn.GRU or nn.RNN, which cuDNN runs in one call."""
    operands = [aten.to_half(each) for each in (x, *others)]
    packed = operands[0].like() if call.attribute("batch_first") else operands[0].contiguous()
    return _in_cudnn(call, call.attribute("cell"), call.attribute("layers"), prod(call.shape), packed, operands)


def _in_cudnn(call: Call, cell: str, layers: int, values: int, x: Tensor, operands: Gradients) -> Sequence[Tensor]:
    """`values` are in one layer's output."""
    runtime = call.runtime
    runtime.note(f"{cell} layers are approximate: cuDNN doesn't publish the sizes of its workspace and reserve.")
    outputs, trains = [x.new(shape) for shape in call.shapes], any(map(needs_grad, operands))
    space = Recurrence("forward" if trains else "inference", cell, values, x.dtype.bits // 8)

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
        gradients = from_any_gradient(grads, edges)
        runtime.scratch(space._replace(space="backward"))
        return gradients

    reserved = space._replace(space="reserve", values=layers * values)
    reserve = x.new((reserved.likely_bytes * trains,), UINT8)
    if reserve.storage.buffer is not None:
        runtime.buffers.workspaces[reserve.storage.buffer] = reserved
    runtime.scratch(space)
    return record_several(outputs, operands, backward, saved=[*operands, outputs[0], reserve])
