"""The loss, which no export holds. On large logits it is often the peak."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from calc.core.dtypes import FLOAT32, INT64
from calc.network.architecture import Architecture
from calc.network.layers import OWN_LOSS
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record
from calc.runtimes.pytorch.rules.normalisation import softmax
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, pointwise

_ON_SCORES = ("binary-cross-entropy", "focal")  # a detector's boxes get a regression loss beside these


def total_loss(asked: str | None, outputs: Mapping[str, Tensor], network: Architecture) -> Tensor:
    if network.loss == OWN_LOSS:
        text = "The module computes its own loss" + (f", so {asked} is not added." if asked else ".")
        next(iter(outputs.values())).process.note(text, guess=False)
        return reduce(_add, (_total(each) if each.shape else each for each in outputs.values()))
    if network.pretrained and not asked:
        return _cross_entropy(next(iter(outputs.values())))
    kind = asked or _likely_loss(list(outputs.values()), network)
    text = f"The loss is {_LOSSES[kind].title}, {'as asked' if asked else 'going by the outputs'}."
    next(iter(outputs.values())).process.note(text, guess=not asked, setting="loss")
    boxes = outputs.keys() - network.scores if network.scores and kind in _ON_SCORES else ()
    losses = (_LOSSES["mse" if name in boxes else kind].compute(output) for name, output in outputs.items())
    return reduce(_add, losses)


def _likely_loss(outputs: Sequence[Tensor], network: Architecture) -> str:
    """One output with several classes is taken for logits. Volumes are nearly always segmented with a Dice term."""
    first, assumptions = outputs[0], outputs[0].process.assumptions
    if network.loss:
        return "focal" if network.loss == "focal" or assumptions.in_worst_case("a focal loss") else network.loss
    if any(layer.kind == "Tanh" and layer.outputs[0] in network.outputs for layer in network.layers[-len(outputs) :]):
        return "mse"  # a generator's pixels: no logits are squashed like this
    classes = first.shape[-1 if first.rank == 3 else 1] if first.rank > 1 else 1
    dense = all(output.rank > 3 and prod(output.shape[2:]) > 1 for output in outputs)
    if dense and ((first.rank == 5 and classes > 1) or assumptions.in_worst_case("a Dice term in the loss")):
        return "dice-cross-entropy"
    return "cross-entropy" if len(outputs) == 1 and classes > 1 else "mse"


def _add(a: Tensor, b: Tensor) -> Tensor:
    return record(a.result_like(), [a, b], aten.pass_through)


def _total(x: Tensor) -> Tensor:
    """`x.sum()`: the least that starts a backward pass."""
    return record(x.new_result(()), [x], lambda grad, edges: [grad.expand(edges[0].shape)])


def _cross_entropy(logits: Tensor) -> Tensor:
    """Logits per token are upcast first, as transformers does. Autocast widens only the step after the softmax."""
    if logits.rank == 3:
        logits = aten.reshape(aten.cast(logits, FLOAT32), (prod(logits.shape[:2]), logits.shape[2]))
    target = logits.new_empty(logits.shape[:1] + logits.shape[2:], INT64)
    log_probabilities = aten.to_float(softmax(logits, widen=False, logarithm=True))
    loss, total_weight = log_probabilities.new_result(()), log_probabilities.new_empty(())
    return record(loss, [log_probabilities], saved=[log_probabilities, target, total_weight])


def _mean_squared_error(output: Tensor) -> Tensor:
    """The loss keeps memory for every squared difference, though the kernel writes those to a temporary."""
    target = output.new_empty(output.shape)
    wide_target, wide = aten.to_float(target), aten.to_float(output)
    loss = wide.result_like().view((), ())
    wide.result_like()
    return record(loss, [wide], saved=[wide, wide_target])


def _dice_cross_entropy(logits: Tensor) -> Tensor:
    """MONAI's DiceCELoss, on labels of one channel that it makes one-hot. One class takes the binary terms."""
    labels = logits.new_result((*logits.shape[:1], 1, *logits.shape[2:]), logits.process.float_type)
    binary = logits.shape[1:2] <= (1,)
    probabilities = softmax(logits, widen=logits.process.autocast is not None and not binary)
    one_hot = labels if binary else logits.new_result(logits.shape, FLOAT32)
    labels.result_like(INT64)
    overlap = _total(record(pointwise(probabilities, one_hot), [probabilities], _times, saved=[one_hot, labels]))
    dice = _add(overlap, _total(probabilities))
    return _add(dice, _binary_cross_entropy(logits) if binary else _cross_entropy(logits))


def _binary_cross_entropy(logits: Tensor) -> Tensor:
    """With logits. A temporary holds the log-sigmoids."""

    def backward(grad: Tensor, edges: Sequence[Edge], wide: Tensor, target: Tensor) -> Gradients:
        difference = wide.result_like()
        return [difference.result_like()]

    target = logits.result_like()
    wide_target, wide = aten.to_float(target), aten.to_float(logits)
    steps = wide.result_like(), wide.result_like()
    return record(steps[0].new_result(()), [wide], backward, saved=[wide, wide_target])


def _focal(logits: Tensor) -> Tensor:
    """torchvision's sigmoid_focal_loss, which is written step by step.

    Backward needs the probabilities, the target and its complement, the cross-entropy, `1 - p_t`, its power, and alpha.
    """

    def backward(
        grad: Tensor, edges: Sequence[Edge], wide: Tensor, _: Tensor, target: Tensor, *__: Tensor
    ) -> Gradients:
        steps = wide.result_like(), target.result_like(), target.result_like()
        return [steps[0].result_like()]

    target, probabilities = logits.result_like(), logits.result_like()
    wide_target, wide = aten.to_float(target), aten.to_float(logits)
    steps = [like.result_like() for like in (target, wide, target, wide, target)]
    return record(wide.new_result(()), [wide], backward, saved=[wide, wide_target, target, probabilities, *steps])


def _times(grad: Tensor, edges: Sequence[Edge], factor: Tensor, *_: Tensor) -> Gradients:
    return [pointwise(factor, grad)]


class Loss(NamedTuple):
    title: str
    compute: Callable[[Tensor], Tensor]


_LOSSES = {
    "cross-entropy": Loss("cross-entropy", _cross_entropy),
    "dice-cross-entropy": Loss("Dice plus cross-entropy", _dice_cross_entropy),
    "binary-cross-entropy": Loss("binary cross-entropy", _binary_cross_entropy),
    "focal": Loss("a focal loss", _focal),
    "mse": Loss("mean squared error", _mean_squared_error),
    "none": Loss("a plain sum", _total),
}
