"""Run a layer by its rule, or as one plain kernel where it has none."""

from collections.abc import Sequence

from calc.core.dtypes import BFLOAT16, FLOAT16
from calc.network.layers import OPAQUE
from calc.runtimes.pytorch.autograd import fresh_gradients, record_several
from calc.runtimes.pytorch.rules.registry import RULES, Call
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor

_COUNTED = "It is counted as one kernel that keeps its inputs for backward."


def run(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    """A layer's outputs, by its rule if it has one that applies."""
    attributes = call.layer.attributes
    by_rule = (
        _in_own_modes if "no_grad" in attributes or "autocast" in attributes else RULES.get(call.layer.kind, unknown)
    )
    try:
        result = by_rule(call, *inputs)
    except (IndexError, ValueError, ZeroDivisionError):
        if not any(call.tensors[name].borrowed for name in call.shaped_like if name):
            raise
        call.process.note(f"{call.layer.kind} can't take the shapes that were assumed. {_COUNTED}")
        result = one_kernel(call, *inputs)
    outputs = [result] if isinstance(result, Tensor) else [*result]
    if len(outputs) >= len(call.shaped_like):
        return outputs
    # Further outputs that ONNX offers and PyTorch's call has not, such as Dropout's mask.
    for index, name in enumerate(call.layer.outputs[len(outputs) :], len(outputs)):
        is_used = name in call.architecture.readers or name in call.architecture.outputs
        outputs.append(call.new_result(index) if is_used else outputs[0])
    return outputs


def _in_own_modes(call: Call, *inputs: Tensor | None) -> Tensor | Sequence[Tensor]:
    """The model's code runs this layer under no_grad, or sets autocast for it."""
    process, autocast = call.process, call.attribute("autocast")
    before = process.grad_enabled, process.autocast
    process.grad_enabled &= not call.attribute("no_grad")
    if autocast:
        process.autocast = {"float16": FLOAT16, "bfloat16": BFLOAT16}.get(autocast)
    result = RULES.get(call.layer.kind, unknown)(call, *inputs)
    process.grad_enabled, process.autocast = before
    return result


def unknown(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    kind = call.layer.kind.removeprefix(OPAQUE)
    call.process.note(f"There is no rule for {kind}. {_COUNTED}")
    return one_kernel(call, *inputs)


def one_kernel(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    outputs = [call.new_result(index) for index in range(len(call.layer.outputs))]
    return record_several(outputs, inputs, from_any_gradient, saved=inputs)


def from_any_gradient(grads: Tensor | Gradients, edges: Sequence[Edge | None], *_: object) -> Gradients:
    return fresh_gradients(grads if isinstance(grads, Tensor) else next(filter(None, grads)), edges)
