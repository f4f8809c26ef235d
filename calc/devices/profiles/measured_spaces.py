"""A profile's probes correct the shipped workspaces, but only for the kinds of call that they show to be wrong."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property
from itertools import combinations
from math import prod
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calc.core.units import MIB
from calc.devices.hardware import Hardware
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.recurrence import Recurrence
from calc.devices.profiles.records import MeasuredConvolution, MeasuredRecurrence

Vector = NDArray[np.float64]
Probes = Sequence[tuple[Convolution, int]]
Rule = Callable[[Convolution], int]
Class = tuple[Hashable, ...]

_LEAST_BYTES = 4 * MIB  # of a probe's tensors. Below, the workspace is mostly a fixed part, which scales to nothing
_FEWEST_PROBES = 4
_BROADEST = 2  # of a class's traits must match
_RIGHT = 0.02  # a mean error, as a share of the calls' tensors, that needs no correction
_EXACT = 0.001
_CLEARLY_BETTER = 0.25  # of the shipped rules' error. Those follow many more calls than a class has probes
_WORTH_A_TERM = 0.5  # one more term has to halve the error


class _Fit(NamedTuple):
    rule: Rule
    is_exact: bool


class MeasuredWorkspaces:
    """Call it with a convolution for its workspace. A class is fitted on first use, since a job has only a few."""

    def __init__(self, probes: Sequence[MeasuredConvolution], shipped: Rule) -> None:
        self._probes, self._shipped = probes, shipped
        self._rule_of, self._fit_of, self._shipped_for_probe = cache(self._rule), cache(self._fit), cache(shipped)

    def __call__(self, call: Convolution) -> int:
        return self._rule_of(_class_of(call))(call)

    def _rule(self, kind: Class) -> Rule:
        """From the widest class whose probes all follow one law, or else from the narrowest with enough probes."""
        classes = (kind[:length] for length in range(_BROADEST, len(kind) + 1))
        fit = None
        for each in classes:
            if len(self._classes.get(each, ())) >= _FEWEST_PROBES and (fit := self._fit_of(each)) and fit.is_exact:
                break
        return fit.rule if fit else self._shipped

    @cached_property
    def _classes(self) -> dict[Class, Probes]:
        """The probes of each class, and of each wider one that leaves its last traits open."""
        classes = defaultdict(list)
        for call, size in (each for probe in self._probes for each in probe.calls()):
            if sum(call.tensor_bytes) >= _LEAST_BYTES:
                kind = _class_of(call)
                for length in range(_BROADEST, len(kind) + 1):
                    classes[kind[:length]].append((call, size))
        return {**classes}

    def _fit(self, kind: Class) -> _Fit | None:
        """None where the shipped rules are as good."""
        calls, sizes = zip(*self._classes[kind], strict=True)
        tensors = np.array([sum(call.tensor_bytes) for call in calls], float)
        shares = np.array(sizes) / tensors
        error = float(np.mean(abs(np.array([*map(self._shipped_for_probe, calls)]) / tensors - shares)))
        if error <= _RIGHT:
            return None
        multiples, fitted_error = _multiples(np.array([*map(_terms, calls)]) / tensors[:, None], shares)
        if fitted_error > _CLEARLY_BETTER * error:
            return None
        most = float(shares.max())  # so no call gets more, for its size, than a probe took

        def rule(call: Convolution) -> int:
            return round(min(float(multiples @ np.array(_terms(call), float)), most * sum(call.tensor_bytes)))

        return _Fit(rule, fitted_error < _EXACT)


class MeasuredRecurrences:
    """The formulas, each scaled by the median of measured over predicted among the probes of its kind."""

    def __init__(self, probes: Iterable[MeasuredRecurrence], hardware: Hardware) -> None:
        ratios = defaultdict(list)
        for call, size in (each for probe in probes for each in probe.calls()):
            ratios[call.space, call.cell, call.element_bytes].append(size / call.bytes_on(hardware))
        self._hardware, self._ratios = hardware, {kind: median(each) for kind, each in ratios.items()}

    def __call__(self, call: Recurrence) -> int:
        ratio = self._ratios.get((call.space, call.cell, call.element_bytes), 1)
        return round(call.bytes_on(self._hardware) * (ratio if abs(ratio - 1) > _RIGHT else 1))


def _class_of(call: Convolution) -> Class:
    """What decides cuDNN's engine, the strongest first."""
    grouping = "depthwise" if call.depthwise else "grouped" if call.groups > 1 else "dense"
    area, few_inputs = prod(call.weight[2:]), call.weight[1] <= 4
    kernel = area == 1, few_inputs, len(call.input), prod(call.strides) > 1, area, prod(call.dilations) > 1
    return call.direction, grouping, call.channels_last, call.element_bytes, *kernel


def _terms(call: Convolution) -> tuple[int, ...]:
    """Engines copy or transform the call's tensors, so a workspace is a sum of multiples of these bytes."""
    sizes = call.tensor_bytes
    return max(sizes), *sizes


def _multiples(terms: Vector, shares: Vector) -> tuple[Vector, float]:
    """Least squares with no negative term, as few as will do, and two probes to spare. Also its mean error."""
    best, best_error = np.zeros(terms.shape[1]), np.inf
    for count in range(1, min(len(shares) - 1, terms.shape[1])):
        fits = [_least_squares(terms, shares, [*used]) for used in combinations(range(terms.shape[1]), count)]
        # Of equally good fits the first wins, and its term, the largest tensor, errs on the safe side.
        multiples, error = min(fits, key=lambda fit: round(fit[1], 6))
        if error < _WORTH_A_TERM * best_error - 1e-6:
            best, best_error = multiples, error
    return best, best_error


def _least_squares(terms: Vector, shares: Vector, used: list[int]) -> tuple[Vector, float]:
    multiples = np.zeros(terms.shape[1])
    multiples[used] = np.linalg.lstsq(terms[:, used], shares, rcond=None)[0].clip(min=0)
    return multiples, float(np.mean(abs(terms @ multiples - shares)))
