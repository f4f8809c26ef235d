"""Recurrent layers, whose workspaces and reserve the card decides."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from calc.core.dtypes import UINT8
from calc.devices.kernels.recurrence import GATES, Recurrence
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record_several
from calc.runtimes.pytorch.rules.dispatch import from_any_gradient
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor

_LAUNCHES_PER_STEP = 0.5  # a product and the gates, which cuDNN launches without Python


class _Size(NamedTuple):
    cell: str
    layers: int
    steps: int
    values: int  # in one layer's output
    weights: int  # elements, of all the layers


@rule(*GATES)
def one_layer(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    x, *others = (aten.to_half(tensor) for tensor in inputs)
    assert x and others[1]
    x = aten.contiguous(x)
    directions, _, hidden = others[1].shape
    weights = sum(each.elements for each in others[:2] if each)
    size = _Size(call.layer.kind, 1, x.shape[0], prod(x.shape[:2]) * directions * hidden, weights)
    return _in_cudnn(call, size, x, [x, *others])


@rule("Recurrent")
def all_layers(call: Call, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """A captured nn.LSTM, nn.GRU or nn.RNN, which cuDNN runs in one call."""
    operands = [aten.to_half(each) for each in (x, *others)]
    packed = operands[0].result_like() if call.attribute("batch_first") else operands[0].contiguous()
    steps = x.shape[1 if call.attribute("batch_first") and x.rank == 3 else 0]
    weights = sum(each.elements for each in others if each.rank == 2)
    size = _Size(call.attribute("cell"), call.attribute("layers"), steps, prod(call.shape), weights)
    return _in_cudnn(call, size, packed, operands)


def _in_cudnn(call: Call, size: _Size, x: Tensor, operands: Gradients) -> Sequence[Tensor]:
    process, (cell, layers, steps, values, weights) = call.process, size
    process.note(f"{cell} layers are approximate: cuDNN doesn't publish the sizes of its workspace and reserve.")
    outputs, trains = [x.new_empty(shape) for shape in call.shapes], any(map(needs_grad, operands))
    space = Recurrence("forward" if trains else "inference", cell, values, x.dtype.bits // 8)
    # Every weight multiplies every token, in TF32 where a convolution would. Each step reads the weights again.
    work = Work(KernelKind.CONVOLUTION, x.dtype, launches=_LAUNCHES_PER_STEP * layers * steps)
    flops, moved = 2 * prod(x.shape[:-1]) * weights, space.element_bytes * (2 * layers * values + steps * weights)
    process.launch(work, flops, moved)

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], *_: Tensor) -> Gradients:
        gradients = from_any_gradient(grads, edges)
        process.scratch(space._replace(space="backward"))
        process.launch(work, 2 * flops, 2 * moved)
        return gradients

    reserved = space._replace(space="reserve", values=layers * values)
    reserve = x.new_empty((reserved.likely_bytes * trains,), UINT8)
    if reserve.storage.buffer is not None:
        process.buffers.workspaces[reserve.storage.buffer] = reserved
    process.scratch(space)
    return record_several(outputs, operands, backward, saved=[*operands, outputs[0], reserve])
