"""The tape and the backward pass, freeing things when PyTorch's engine does (torch/csrc/autograd/engine.cpp)."""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from calc.core.dtypes import Shape
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.tensor import (
    Backward,
    Edge,
    Function,
    Gradients,
    Tensor,
    elementwise_kernel,
    pointwise,
    reduce,
)
from calc.traces.events import LAYER, Part


class Accumulator(Function):
    """A parameter's gradient: a leaf of the tape."""

    __slots__ = ("_strides", "grad")

    def __init__(self, parameter: Tensor) -> None:
        super().__init__(parameter.storage.process, fresh_gradients, (), 1)
        self.grad: Tensor | None = None
        self._strides = parameter.strides
        parameter.edge = Edge(self, 0, parameter)

    def accumulate(self) -> None:
        grad = self.gradients[0]
        self.gradients[0], self.order = None, 0
        if grad and self.grad is None:
            # A gradient that is laid out like its parameter is taken over, any other is copied.
            self.grad = grad if grad.has_strides(self._strides) else grad.new_result(grad.shape)
            self.grad.storage.relabel(Part.GRADIENTS)
        elif grad and self.grad:
            elementwise_kernel(self.grad, self.grad, grad)


def fresh_gradients(grad: Tensor, edges: Sequence[Edge | None], *_: object) -> Gradients:
    """The usual backward: one kernel for each input, and no temporaries."""
    return [edge and grad.new_result(edge.shape, edge.dtype) for edge in edges]


def record(
    output: Tensor, inputs: Sequence[Tensor | None], backward: Backward = fresh_gradients, saved: Gradients = ()
) -> Tensor:
    """Put a call on the tape if any input needs a gradient."""
    process = output.storage.process
    if process.grad_enabled and output.dtype.floating and (function := _recorded(process, inputs, backward, saved, 1)):
        output.edge = Edge(function, 0, output)
    return output


def record_several(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], backward: Backward, saved: Gradients = ()
) -> Sequence[Tensor]:
    """With more than one output, `backward` gets a list of gradients, None for an output that had none."""
    process = outputs[0].storage.process
    if process.grad_enabled and (function := _recorded(process, inputs, backward, saved, len(outputs))):
        for index, output in enumerate(outputs):
            if output.dtype.floating:
                output.edge = Edge(function, index, output)
    return outputs


def _recorded(
    process: Process, inputs: Gradients, backward: Backward, saved: Gradients, outputs: int
) -> Function | None:
    edges = [tensor and tensor.edge for tensor in inputs]
    if not any(edges):
        return None
    order = process.recorded + 1
    for edge in edges:
        if edge and not edge.function.order:
            edge.function.order = order
            order += 1
    function = Function(process, backward, edges, outputs)
    process.recorded = function.order = order
    if saved:
        function.saved = [tensor and tensor.detach() for tensor in saved]
        if process.on_record:
            process.on_record(function)
        for tensor in function.saved:
            if tensor:
                process.saved_by.setdefault(tensor.storage.buffer, function.moment)
    return function


def needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.edge is not None and tensor.storage.process.grad_enabled


def when_backward_returns_here(process: Process, hook: Callable[[], None]) -> None:
    """Call it after the gradients of everything recorded later, and before those of anything recorded so far."""
    if process.grad_enabled:
        process.backward_hooks.append(
            (process.recorded, partial(_at_layer, process, process.moment // LAYER - 1, hook))
        )


def _at_layer(process: Process, index: int, hook: Callable[[], None]) -> None:
    process.enter_layer(index)
    hook()


def run_backward(loss: Tensor) -> None:
    process, hooks = loss.process, loss.process.backward_hooks
    assert loss.edge
    seed = loss.result_like()  # the caller holds it until the pass ends
    ready: list[tuple[int, Function]] = []
    _deliver(seed.detach(), loss.edge, ready)
    phase = process.moment % LAYER
    before = process.thread, process.gpu, process.grad_enabled
    process.thread, process.part, process.grad_enabled = "autograd", Part.TEMPORARIES, False
    while ready:
        function = heapq.heappop(ready)[1]
        process.gpu = function.gpu
        while hooks and hooks[-1][0] >= function.order:
            hooks.pop()[1]()
        if isinstance(function, Accumulator):
            function.accumulate()
            continue
        process.moment = function.moment - function.moment % LAYER + phase  # the layer that recorded it
        gradients = _call(function)
        function.saved, function.recompute, function.order = (), None, 0
        for index, edge in enumerate(function.inputs):
            if edge and gradients[index]:
                _deliver(gradients[index], edge, ready)
            gradients[index] = None
    while hooks:
        hooks.pop()[1]()
    process.thread, process.gpu, process.grad_enabled = before


def _call(function: Function) -> list[Any]:
    if function.recompute:
        function.saved = function.recompute()
    incoming, function.gradients = function.gradients, [None] * len(function.gradients)
    results = list(function.backward(incoming if function.several else incoming[0], function.inputs, *function.saved))
    results += [None] * (len(function.inputs) - len(results))
    for index, edge in enumerate(function.inputs):
        if edge is None or (grad := results[index]) is None:
            results[index] = None
            continue
        # The engine undoes broadcasting and promotion. Each edge gets a tensor of its own, so sharing can be counted.
        results[index] = grad = grad.detach() if grad.shape == edge.shape else _sum_to(grad, edge.shape)
        if grad.dtype is not edge.dtype and grad.dtype != edge.dtype:
            results[index] = grad = grad.result_like(edge.dtype)
    return results


def _sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting."""
    added = x.rank - len(shape)
    axes = [axis for axis in range(x.rank) if axis < added or shape[axis - added] != x.shape[axis]]
    total = reduce(x, axes, shape)
    return total.view(shape, total.strides) if added > 0 else total


def _deliver(grad: Tensor, edge: Edge, ready: list[tuple[int, Function]]) -> None:
    """A second gradient is added in place only where nothing else can see the first."""
    waiting = edge.function.gradients
    if not any(waiting):
        heapq.heappush(ready, (-edge.function.order, edge.function))
    earlier = waiting[edge.index]
    if earlier is None:
        waiting[edge.index] = grad
    elif not (earlier.is_sole_owner and earlier.is_dense):
        waiting[edge.index] = pointwise(earlier, grad)
    else:
        elementwise_kernel(earlier, earlier, grad)
