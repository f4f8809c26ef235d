"""From measured workspaces to one rule for each kind of convolution."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import numpy
from numpy.typing import NDArray

from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.workspace import ConvolutionClass, Rule, terms

_CLOSE_ENOUGH = 0.002  # of the workspaces' size
_WORTH_A_TERM = 0.5  # one more term has to halve the error, since a kind has only a few measurements

Vector = NDArray[numpy.float64]


def fit_rules(measured: Iterable[tuple[Convolution, int]]) -> tuple[Rule, ...]:
    by_kind = defaultdict(list)
    for call, size in measured:
        by_kind[ConvolutionClass.of(call)].append((*terms(call), size))
    tables = {kind: numpy.array(rows, numpy.float64) for kind, rows in by_kind.items()}
    return tuple(Rule(kind, *_multiples(table[:, :-1], table[:, -1])) for kind, table in tables.items())


def _multiples(tensors: Vector, workspaces: Vector) -> list[float]:
    """Least squares in bytes, so that large workspaces count most, with no negative term and as few as will do."""
    scale = float(numpy.linalg.norm(workspaces))
    best, best_error = numpy.zeros(tensors.shape[1]), numpy.inf
    for count in range(1, max(2, min(len(workspaces), tensors.shape[1]))):
        fits = [
            _least_squares(tensors, workspaces, list(used)) for used in combinations(range(tensors.shape[1]), count)
        ]
        # Of equally good fits the first wins, and its term, the largest tensor, errs on the safe side.
        multiples, error = min(fits, key=lambda fit: round(fit[1] / (scale or 1), 9))
        if error < _WORTH_A_TERM * best_error:
            best, best_error = multiples, error
        if best_error <= _CLOSE_ENOUGH * scale:
            break
    return [round(float(multiple), 4) for multiple in best]


def _least_squares(tensors: Vector, workspaces: Vector, used: list[int]) -> tuple[Vector, float]:
    multiples = numpy.zeros(tensors.shape[1])
    multiples[used] = numpy.linalg.lstsq(tensors[:, used], workspaces)[0].clip(min=0)
    return multiples, float(numpy.linalg.norm(tensors @ multiples - workspaces))
