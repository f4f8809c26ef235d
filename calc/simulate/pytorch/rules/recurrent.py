"""Recurrent layers, from what cuDNN has to hold. It doesn't publish its sizes, so these are approximate."""

from collections.abc import Sequence

from calc.dtypes import UINT8
from calc.simulate.pytorch import aten
from calc.simulate.pytorch.autograd import needs_grad, record_several
from calc.simulate.pytorch.rules.dispatch import from_any_gradient
from calc.simulate.pytorch.rules.registry import Call, rule
from calc.simulate.pytorch.tensor import Edge, Gradients, Tensor

# For each step and hidden unit: the gates, and the further values that backward needs (the cell and hidden states;
# for a GRU, the hidden state and the reset gate's other factor).
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
STATES = {"LSTM": 2, "GRU": 2, "RNN": 1}


@rule(*GATES)
def recurrent(call: Call, *inputs: Tensor | None) -> Sequence[Tensor]:
    kind = call.layer.kind
    call.runtime.note(f"{kind} layers are approximate: cuDNN's workspace and reserve are worked out, not measured.")
    x, weight, recurrence, *others = (aten.to_half(tensor) for tensor in inputs)
    assert x and weight and recurrence
    x = aten.contiguous(x)
    directions, _, hidden = recurrence.shape
    one_value = x.dtype.bytes_for(x.shape[0] * x.shape[1] * directions * hidden)
    workspace = one_value * GATES[kind]  # the input's projection for all steps at once

    def backward(grads: Tensor | Gradients, edges: Sequence[Edge | None], *saved: Tensor) -> Gradients:
        gradients = from_any_gradient(grads, edges)
        saved[0].runtime.scratch(workspace)
        return gradients

    outputs = [x.new(shape) for shape in call.shapes]
    trains = any(map(needs_grad, (x, weight, recurrence)))
    reserve = x.new((one_value * (GATES[kind] + STATES[kind]) * trains,), UINT8)
    call.runtime.scratch(workspace)
    operands = [x, weight, recurrence, *others]
    return record_several(outputs, operands, backward, saved=[*operands, outputs[0], reserve])
