"""Recurrent layers, which cuDNN runs in one call (aten/src/ATen/native/cudnn/RNN.cpp)."""

from collections.abc import Sequence
from math import prod

from calc.core.dtypes import UINT8, Shape
from calc.devices.kernels.recurrence import CELLS, Recurrence
from calc.devices.kernels.work import KernelKind, Work
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import needs_grad, record, record_several
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.strides import contiguous
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, launch
from calc.traces.events import Part

# From cuDNN's output to one with the batch first, and to ONNX's, which has an axis for the directions. And back.
_TIME_FIRST, _DIRECTIONS_LAST = (1, 0, 2), (0, 2, 1, 3)


@rule(*CELLS)
def one_layer(call: Call, x: Tensor, *others: Tensor | None) -> Sequence[Tensor]:
    """An export has a node for each layer of a module, while cuDNN's workspace is that of the whole module."""
    weights, states = [*filter(None, others[:3])], [*filter(None, others[4:6])]
    directions, _, hidden = weights[1].shape
    stacked = sum(each.kind == call.layer.kind and each.scope == call.layer.scope for each in call.architecture.layers)
    values, (steps, _, inputs) = prod(x.shape[:2]) * directions * hidden, x.shape
    layer = Recurrence("inference", call.layer.kind, values, _element_bytes(x), steps, inputs, hidden, 1, directions)
    order = _DIRECTIONS_LAST if len(call.shape) == len(_DIRECTIONS_LAST) else tuple(range(len(call.shape)))
    return _in_cudnn(call, layer, x, states, weights, max(stacked, 1), order)


@rule("Recurrent")
def all_layers(call: Call, x: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """A captured nn.LSTM, nn.GRU or nn.RNN. cuDNN wants time first, so `batch_first` transposes both ends."""
    cell, layers = call.attribute("cell"), call.attribute("layers")
    count, transposed = 2 if cell == "LSTM" else 1, call.attribute("batch_first") and x.rank == 3
    states, weights, hidden = others[:count], others[count:], others[count - 1].shape[-1]
    x, directions = aten.permute(x, _TIME_FIRST) if transposed else x, states[0].shape[0] // layers
    steps = x.shape[0] if x.rank == 3 else x.shape[0] // max(states[0].shape[1], 1)  # a packed sequence's mean
    values = prod(x.shape[:-1]) * directions * hidden
    stack = Recurrence("inference", cell, values, _element_bytes(x), steps, x.shape[-1], hidden, layers, directions)
    return _in_cudnn(call, stack, x, states, weights, layers, _TIME_FIRST if transposed else tuple(range(x.rank)))


def _element_bytes(x: Tensor) -> int:
    return (x.process.autocast or x.dtype).bits // 8


def _in_cudnn(
    call: Call,
    stack: Recurrence,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    module_layers: int,
    order: Shape,
) -> Sequence[Tensor]:
    process, shapes = call.process, call.shapes
    process.note(f"cuDNN doesn't publish what {stack.cell} layers take. The sizes follow those on an H200.")
    flat, x, states = _flattened(weights), aten.to_half(x), [aten.to_half(each) for each in states]
    operands = [x, flat, *states]
    trains = any(map(needs_grad, operands))
    workspace = stack._replace(space="forward" if trains else "inference", layers=module_layers)
    # Every weight multiplies every token, in TF32 where a convolution would. Each step reads the weights again.
    work = Work(KernelKind.CONVOLUTION, x.dtype)
    steps = stack.layers * stack.directions * stack.steps
    stepping = Work(KernelKind.TIME_STEP, launches=steps)  # a product and the gates, launched without Python
    flops = 2 * prod(x.shape[:-1]) * stack.weights
    moved = stack.element_bytes * (2 * stack.layers * stack.values + stack.steps * stack.weights)

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        """One call for the inputs' gradients and one for the weights', each with the workspace."""
        x, flat, *states = saved[: len(edges)]
        grad = grads if isinstance(grads, Tensor) else grads[0] or saved[-2].result_like()
        packed = x.contiguous(), grad.contiguous()
        gradients: list[Tensor | None] = [x.new_empty(x.shape), None, *(each.empty_like() for each in states)]
        process.scratch(workspace._replace(space="backward"))
        del packed
        if edges[1]:
            _packed, gradients[1] = x.contiguous(), flat.empty_like()
            process.scratch(workspace._replace(space="backward"))
        launch(work, 2 * flops, 2 * moved, (grad, *saved, *gradients))
        process.launch(stepping, steps, 0)
        return gradients

    packed = x.contiguous()
    outputs = [x.new_empty(shape) for shape in (tuple(shapes[0][axis] for axis in order), *shapes[1:])]
    scratch, reserved = process.request(workspace, process.gpu), stack._replace(space="reserve")
    reserve = x.new_empty((reserved.reserve_bytes * trains,), UINT8)
    if reserve.storage.buffer is not None:
        process.buffers.workspaces[reserve.storage.buffer] = reserved  # a profile may know better
    launch(work, flops, moved, (packed, *operands, *outputs))
    process.launch(stepping, steps, 0)
    process.free(scratch, process.gpu)
    del packed
    output, *last_states = record_several(outputs, operands, backward, saved=[*operands, outputs[0], reserve])
    return [aten.permute(output, order), *last_states]


def _flattened(weights: Sequence[Tensor]) -> Tensor:
    """cuDNN takes one buffer. A module moves its weights into one for good, and autocast copies that for each call."""
    first, shape = weights[0], (sum(each.elements for each in weights),)
    process = first.process
    if any(each.storage is not first.storage for each in weights):
        flat = first.new_empty(shape)
        if all(each.is_sole_owner and _is_stored(each) for each in weights):
            flat.storage.relabel(Part.WEIGHTS)
            for each in weights:
                each.storage = flat.storage
    else:
        flat = first.view(shape, (1,))

    def split(grad: Tensor, edges: Sequence[Edge | None]) -> Gradients:
        return [edge and grad.view(edge.shape, contiguous(edge.shape)) for edge in edges]

    return record(flat.to(process.autocast or flat.dtype).detach(), weights, split)


def _is_stored(weight: Tensor) -> bool:
    buffer = weight.storage.buffer
    return buffer is not None and weight.process.buffers.parts[buffer] == Part.WEIGHTS
