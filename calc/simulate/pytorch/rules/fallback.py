"""Layers with no rule of their own."""

from collections.abc import Sequence

from calc.simulate.pytorch.autograd import Edge, Gradients, fresh_gradients, record_several
from calc.simulate.pytorch.rules.registry import RULES, Call, Rule
from calc.simulate.pytorch.tensor import Tensor


def rule_for(kind: str) -> Rule:
    return RULES.get(kind, unknown)


def unknown(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    call.runtime.note(
        f"There is no rule for {call.layer.kind}. It is counted as one kernel that keeps its inputs for backward."
    )
    return one_kernel(call, *inputs)


def one_kernel(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    outputs = [call.new(index) for index in range(len(call.layer.outputs))]
    return record_several(outputs, inputs, from_any_gradient, saved=inputs)


def from_any_gradient(grads: Tensor | Gradients, edges: Sequence[Edge | None], *_: object) -> Gradients:
    return fresh_gradients(grads if isinstance(grads, Tensor) else next(filter(None, grads)), edges)
