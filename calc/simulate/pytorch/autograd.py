"""The tape and the backward pass, freeing things when PyTorch's engine does (torch/csrc/autograd/engine.cpp)."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, final

from calc.allocators.events import Moment, Part, Phase
from calc.simulate.pytorch.reduction import sum_to
from calc.simulate.pytorch.runtime import Runtime
from calc.simulate.pytorch.tensor import Tensor, pointwise

Gradients = Sequence[Tensor | None]
# Called with the output's gradient, the inputs' edges (None where no gradient is wanted), and what was saved.
# It must close over no tensor: whatever it needs is saved, so that it is counted and freed.
Backward = Callable[..., Gradients]


class Function:
    """One node of the tape."""

    __slots__ = ("backward", "gpu", "gradients", "inputs", "layer", "order", "recompute", "saved", "several")

    def __init__(self, runtime: Runtime, backward: Backward, inputs: Sequence["Edge | None"], outputs: int) -> None:
        self.backward, self.inputs, self.layer, self.gpu = backward, inputs, runtime.moment.layer, runtime.gpu
        self.gradients: list[Tensor | None] = [None] * outputs
        self.saved: Sequence[Tensor | None] = ()
        self.several = outputs > 1
        self.order = 0  # the engine runs the latest first; 0 for a parameter that this pass has not used yet
        self.recompute: Callable[[], Gradients] | None = None  # stands for `saved` under checkpointing


@final
class Edge:
    """A tensor as the tape knows it: no memory, only where its gradient goes and what that looks like."""

    __slots__ = ("dtype", "function", "index", "shape", "strides")

    def __init__(self, function: Function, index: int, tensor: Tensor) -> None:
        self.function, self.index = function, index
        self.shape, self.strides, self.dtype = tensor.shape, tensor.strides, tensor.dtype


class Accumulator:
    """A parameter's gradient."""

    def __init__(self, parameter: Tensor) -> None:
        self.grad: Tensor | None = None
        self._strides = parameter.strides
        parameter.edge = Edge(Function(parameter.runtime, self._accumulate, (), 1), 0, parameter)

    def _accumulate(self, grad: Tensor, _: object) -> Gradients:
        if self.grad is None:
            # A gradient that is laid out like its parameter is taken over, any other is copied.
            self.grad = grad if grad.has_strides(self._strides) else grad.new(grad.shape)
            self.grad.storage.relabel(Part.GRADIENTS)
        return ()


def fresh_gradients(grad: Tensor, edges: Sequence[Edge | None], *_: object) -> Gradients:
    """The usual backward: one kernel for each input, and no temporaries."""
    return [edge and grad.new(edge.shape, edge.dtype) for edge in edges]


def record(
    output: Tensor, inputs: Sequence[Tensor | None], backward: Backward = fresh_gradients, saved: Gradients = ()
) -> Tensor:
    """Put a call on the tape if any input needs a gradient."""
    if output.storage.runtime.grad_enabled and output.dtype.floating:
        record_several((output,), inputs, backward, saved)
    return output


def record_several(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], backward: Backward, saved: Gradients = ()
) -> Sequence[Tensor]:
    """With more than one output, `backward` gets a list of gradients, None for an output that had none."""
    runtime = outputs[0].storage.runtime
    edges = [tensor and tensor.edge for tensor in inputs]
    if not runtime.grad_enabled or not any(edges):
        return outputs
    function = Function(runtime, backward, edges, len(outputs))
    for each in (*(edge.function for edge in edges if edge and not edge.function.order), function):
        runtime.recorded = each.order = runtime.recorded + 1
    function.saved = [tensor and tensor.detach() for tensor in saved]
    for index, output in enumerate(outputs):
        if output.dtype.floating:
            output.edge = Edge(function, index, output)
    if runtime.on_record:
        runtime.on_record(function)
    for tensor in filter(None, function.saved):
        runtime.saved_by.setdefault(tensor.storage.buffer, function.layer)
    return outputs


def needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.edge is not None and tensor.storage.runtime.grad_enabled


def when_backward_returns_here(runtime: Runtime, hook: Callable[[], None]) -> None:
    """Call it after the gradients of everything recorded later, and before those of anything recorded so far."""
    if runtime.grad_enabled:
        runtime.backward_hooks.append((runtime.recorded, hook))


def run_backward(loss: Tensor) -> None:
    runtime, hooks = loss.runtime, loss.runtime.backward_hooks
    assert loss.edge
    seed = loss.like()  # the caller holds it until the pass ends
    ready: list[tuple[int, Function]] = []
    _deliver(seed.detach(), loss.edge, ready)
    before = runtime.thread, runtime.gpu, runtime.grad_enabled
    runtime.thread, runtime.part, runtime.grad_enabled = "autograd", Part.TEMPORARIES, False
    while ready:
        function = heapq.heappop(ready)[1]
        runtime.gpu = function.gpu
        while hooks and hooks[-1][0] >= function.order:
            hooks.pop()[1]()
        if function.inputs and function.layer != runtime.moment.layer:
            runtime.moment = Moment(runtime.moment.step, Phase.BACKWARD, function.layer)
        gradients = _call(function)
        function.saved, function.recompute, function.order = (), None, 0
        for edge in function.inputs:
            if gradients[0] and edge:
                _deliver(gradients[0], edge, ready)
            del gradients[0]
    while hooks:
        hooks.pop()[1]()
    runtime.thread, runtime.gpu, runtime.grad_enabled = before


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
        results[index] = grad = grad.detach() if grad.shape == edge.shape else sum_to(grad, edge.shape)
        results[index] = grad = grad.to(edge.dtype)
    return results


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
