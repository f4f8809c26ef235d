"""The loss, which no export holds. On large logits it is often the peak."""

from collections.abc import Sequence
from functools import reduce
from math import prod

from calc.dtypes import FLOAT32, INT64
from calc.simulate.pytorch import aten
from calc.simulate.pytorch.autograd import record
from calc.simulate.pytorch.rules.normalisation import softmax
from calc.simulate.pytorch.tensor import Tensor


def likely_loss(outputs: Sequence[Tensor]) -> str:
    """One output with several classes is taken for logits."""
    first = outputs[0]
    classes = first.shape[-1 if first.rank == 3 else 1] if first.rank > 1 else 1
    return "cross-entropy" if len(outputs) == 1 and classes > 1 else "mse"


def total_loss(kind: str, outputs: Sequence[Tensor]) -> Tensor:
    losses = (_LOSSES[kind](output) for output in outputs)
    return reduce(lambda total, loss: record(total.like(), [total, loss], aten.pass_through), losses)


def _cross_entropy(logits: Tensor) -> Tensor:
    """Logits per token are upcast first, as transformers does. Autocast widens only the step after the softmax."""
    if logits.rank == 3:
        logits = aten.reshape(aten.cast(logits, FLOAT32), (prod(logits.shape[:2]), logits.shape[2]))
    target = logits.new(logits.shape[:1] + logits.shape[2:], INT64)
    log_probabilities = aten.to_float(softmax(logits, widen=False, logarithm=True))
    loss, total_weight = log_probabilities.new(()), log_probabilities.new(())
    return record(loss, [log_probabilities], saved=[log_probabilities, target, total_weight])


def _mean_squared_error(output: Tensor) -> Tensor:
    """The loss keeps memory for every squared difference, though the kernel writes those to a temporary."""
    target = output.new(output.shape)
    wide_target, wide = aten.to_float(target), aten.to_float(output)
    loss = wide.like().view((), ())
    wide.like()
    return record(loss, [wide], saved=[wide, wide_target])


def _sum(output: Tensor) -> Tensor:
    """`output.sum()`: the least that starts a backward pass."""
    return record(output.new(()), [output], lambda grad, edges: [grad.expand(edges[0].shape)])


_LOSSES = {"cross-entropy": _cross_entropy, "mse": _mean_squared_error, "none": _sum}
