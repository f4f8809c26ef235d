"""Grow a decision tree whose leaves are plans, from convolutions with known workspaces.

The candidates are whole numbers of copies, so that a leaf is exact where it is right: the allocator turns a small
error in one size into other segments for the rest of the job.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calc.devices import Convolution
from calc.devices.kernels.workspace import Plan, Tree, traits

Array = NDArray[Any]

PLANS = 60  # that a tree may choose from
THRESHOLDS = 32  # that are tried for each trait
FEWEST_IN_LEAF = 3
NEGLIGIBLE_BYTES = 4e6  # beside the allocator's segments of 20 MiB
EXACTNESS = 0.4  # the power of a relative error. Below 1, being exact on most beats being close on all
SOFTNESS = 0.05  # a split that only brings a second plan closer counts too, as it prepares the next


class Example(NamedTuple):
    call: Convolution
    workspace_bytes: int
    weight: float
    models: frozenset[str]  # whose layers it comes from


class Learner:
    def __init__(self, examples: Sequence[Example]) -> None:
        self._weights = np.array([each.weight for each in examples], np.float32)
        self._weights /= self._weights.mean()
        self._sizes = np.array([each.workspace_bytes for each in examples], float)
        self._units = np.array([Plan.units(each.call) for each in examples])
        self._scales = np.maximum([sum(each.call.tensor_bytes) for each in examples], self._sizes) + NEGLIGIBLE_BYTES
        table = np.array([[*traits(each.call).values()] for each in examples], float)
        columns = dict(zip(traits(examples[0].call), table.T, strict=True))
        self._questions = [(name, each) for name, column in columns.items() for each in _thresholds(column)]
        self._answers = np.stack([columns[name] <= threshold for name, threshold in self._questions], 1)

    def learn(self, rows: Array, leaf_cost: float) -> tuple[list[list[float]], Tree]:
        """Plans and a tree, from those rows of the examples. A leaf has to save `leaf_cost` wholly wrong examples."""
        plans = self._useful_plans(rows)
        return plans.tolist(), self._grow(rows, self._costs(plans, np.arange(len(self._sizes))), leaf_cost)[1]

    def _costs(self, plans: Array, rows: Array) -> Array:
        errors = abs(self._units[rows] @ plans.T - self._sizes[rows, None]) / self._scales[rows, None]
        return np.minimum(errors, 2).astype(np.float32) ** EXACTNESS * self._weights[rows, None]

    def _useful_plans(self, rows: Array) -> Array:
        """One by one, the candidate that best explains what the others leave."""
        candidates, sample = np.array(_candidates()), rows[:: max(len(rows) // 6000, 1)]
        costs, least, chosen = self._costs(candidates, sample), np.full(len(sample), np.inf, np.float32), []
        for _ in range(PLANS):
            chosen.append(np.minimum(costs, least[:, None]).sum(0).argmin())
            least = np.minimum(least, costs[:, chosen[-1]])
        return candidates[chosen]

    def _grow(self, rows: Array, costs: Array, leaf_cost: float) -> tuple[float, Tree]:
        """Split while anything is wrong, and on the way back keep only the splits that pay."""
        own, weights, answers = costs[rows], self._weights[rows], self._answers[rows].astype(np.float32)
        totals, counts = own.sum(0), answers.sum(0)
        leaf = float(totals.min()), int(totals.argmin())
        allowed = np.flatnonzero((counts >= FEWEST_IN_LEAF) & (counts <= len(rows) - FEWEST_IN_LEAF))
        if leaf[0] < leaf_cost or not len(allowed):
            return leaf
        below, weight_below = (answers.T @ own)[allowed], (weights @ answers)[allowed]
        scores = _soft_least(below, weight_below) + _soft_least(totals - below, weights.sum() - weight_below)
        question = allowed[scores.argmin()]
        yes = self._answers[rows, question]
        (one, up_to), (other, above) = (self._grow(part, costs, leaf_cost) for part in (rows[yes], rows[~yes]))
        split = one + other + leaf_cost
        return (split, [*self._questions[question], up_to, above]) if split < leaf[0] else leaf


def _soft_least(costs: Array, weights: Array) -> Array:
    """For each row, a smooth minimum over the plans."""
    least, temperature = costs.min(1), SOFTNESS * np.maximum(weights, 1e-6)
    return least - temperature * np.log(np.exp((least[:, None] - costs) / temperature[:, None]).sum(1))


def _thresholds(column: Array) -> list[float]:
    """Evenly among the examples, and evenly among the distinct values, which reaches the rare large ones."""
    shares = np.linspace(0, 1, THRESHOLDS // 2, endpoint=False)
    found = {value for each in (column, np.unique(column)) for value in np.quantile(each, shares, method="lower")}
    return sorted({int(each) if each == int(each) else round(float(each), 3) for each in found})


def _candidates() -> list[Plan]:
    inputs = [{}, {"input": 1}, {"input_in_fours": 1}, *({"aligned_input": each} for each in (0.25, 1, 2, 3, 4))]
    outputs = [{}, {"output": 1}, *({"aligned_output": each} for each in (1, 2, 3, 4))]
    sums = [{"weight": each} for each in (0, 1, 2, 4, 8, 16, 32, 64, 128)]
    sums += [{"weight": weight, "tiles": tiles} for weight, tiles in product((0, 1), (2, 4, 8, 16))]
    plans = [Plan(**one, **other, **third) for one, other, third in product(inputs, outputs, sums)]
    plans += [Plan(sample_gradients=each) for each in (1, 2, 4, 8, 16, 32, 64)]
    plans += [Plan(patches=each) for each in (0.125, 0.167, 0.25, 0.5, 1)]
    # Winograd's tiles of 6×6 for 4×4, and Fourier transforms, which older cards take in float32.
    transforms = product((2.25, 3, 4, 6, 8, 12), (4, 64, 128, 256))
    return plans + [Plan(input=each, output=each, weight=weight) for each, weight in transforms]
