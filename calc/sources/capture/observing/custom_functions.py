"""A custom autograd.Function: its forward as calls without gradients, then one layer that stands for its backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from calc.sources.capture.observing import derivatives
from calc.sources.capture.observing.observer import Observer
from calc.sources.capture.observing.operators import Translation
from calc.sources.capture.observing.tensors import stand_in
from calc.sources.capture.recording import Attribute
from calc.sources.recordings.guest.dispatching import operands, with_operands


class _Context(torch.autograd.function.FunctionCtx):
    to_save: tuple[Any, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def call(observer: Observer, function: Any, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """In place of the Function's `forward`."""
    if observer.autograd_is_on:  # torch.library gives an operator its derivative through a Function
        return forward(*arguments, **keywords)
    grad_enabled = observer.grad_enabled
    if function is torch.utils.checkpoint.CheckpointFunction:
        observer.guesses["A reentrant checkpoint is counted as one with use_reentrant=False."] = None
        with observer.tape.checkpointing():
            torch.set_grad_enabled(grad_enabled)  # `apply` puts it back
            return arguments[1](*arguments[3:])
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    context, arguments = _Context(), arguments[takes_context:]
    context.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in arguments)
    observer.grad_enabled = False
    if takes_context:
        result = forward(context, *arguments, **keywords)
    else:
        result = forward(*arguments, **keywords)
        function.setup_context(context, arguments, result)
    observer.grad_enabled = grad_enabled
    if not (grad_enabled and any(context.needs_input_grad)):
        return result
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.enable_grad():
        return _with_history(observer, function, context, arguments, result)


def _with_history(observer: Observer, function: Any, context: _Context, arguments: tuple[Any, ...], result: Any) -> Any:
    variables, results = observer.tape.variables, operands(result)
    saved = [each for each in operands([*vars(context).values()]) if id(each) in variables]
    inputs, outputs = (*arguments, *saved, *results), [stand_in(each) for each in results]
    attributes: dict[str, Attribute] = {"operator": function.__name__, "results": len(results)}
    attributes["keeps"] = tuple(range(len(arguments), len(arguments) + len(saved)))
    if observer.differentiates:
        seeds = [stand_in(each) if isinstance(each, Tensor) else None for each in _as_tuple(result)]
        sizes = [each.numel() if id(each) in variables else 0 for each in inputs]
        try:
            attributes |= derivatives.of_backward(partial(_backward, function, context, seeds), sizes)
        except Exception:  # it is the user's code, and may need values
            text = f"The backward of {function.__name__} could not be observed. It is counted as one kernel."
            observer.guesses[text] = None
    observer.depends_on_types = True
    observer.tape.add(function.__name__, Translation("Observed", inputs, attributes), outputs)
    for output, source in zip(outputs, results, strict=True):
        if (variable := variables.get(id(source))) and variable.known:
            variables[id(output)].real = variable.real
    remaining = iter(outputs)
    return with_operands(result, lambda _: next(remaining))


def _backward(function: Any, context: _Context, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    with torch.no_grad():
        return _as_tuple(function.backward(context, *seeds))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
