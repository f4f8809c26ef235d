"""Optimizer state, which appears at the first step, and the step's temporaries (torch/optim, foreach on CUDA)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from calc.allocators.events import Part
from calc.dtypes import FLOAT32, UINT8
from calc.simulate.pytorch.tensor import Tensor

# bitsandbytes/optim/optimizer.py
_LEAST_QUANTISED, _ELEMENTS_PER_SCALE = 4096, 256


class Recipe(NamedTuple):
    state: Callable[[Tensor], list[Tensor]]  # for one parameter
    temporaries: int = 0  # copies that a step holds at once
    one_by_one: bool = False  # whether those are of one parameter at a time, or of all


def _copies(count: int) -> Callable[[Tensor], list[Tensor]]:
    return lambda parameter: [parameter.like() for _ in range(count)]


def _fused_moments(parameter: Tensor) -> list[Tensor]:
    return [parameter.new((), FLOAT32), parameter.like(), parameter.like()]  # the step count is on the card too


def _quantised_moments(parameter: Tensor) -> list[Tensor]:
    if parameter.elements < _LEAST_QUANTISED:
        return [parameter.like(FLOAT32), parameter.like(FLOAT32)]
    scales = (-(-parameter.elements // _ELEMENTS_PER_SCALE),)
    return [
        parameter.like(UINT8),
        parameter.like(UINT8),
        parameter.new(scales, FLOAT32),
        parameter.new(scales, FLOAT32),
    ]


def _factored_variance(parameter: Tensor) -> list[Tensor]:
    if parameter.rank < 2:
        return [parameter.like()]
    *others, rows, columns = parameter.shape
    return [parameter.new((*others, rows, 1)), parameter.new((*others, 1, columns))]


_RECIPES = {
    "sgd": Recipe(_copies(0)),
    "sgd-momentum": Recipe(_copies(1)),
    "adam": Recipe(_copies(2), temporaries=1),
    "adamw": Recipe(_copies(2), temporaries=1),
    "adamw-fused": Recipe(_fused_moments),
    "rmsprop": Recipe(_copies(1), temporaries=1),
    "adagrad": Recipe(_copies(1), temporaries=2),
    "adam-8bit": Recipe(_quantised_moments),
    "adafactor": Recipe(_factored_variance, temporaries=1, one_by_one=True),
}


def copies_held(name: str | None) -> int:
    """Roughly how many times over training holds a parameter: itself, its gradient and its state."""
    return 2 + {"sgd": 0, "adafactor": 0, "adam": 2, "adamw": 2, "adamw-fused": 2}.get(name or "adamw", 1)


class Optimizer:
    def __init__(self, name: str, parameters: Sequence[Tensor]) -> None:
        self._recipe, self._state = _RECIPES[name], dict[Tensor, list[Tensor]]()
        if name == "adagrad":  # it alone makes its state when it is built
            self._create_state(parameters)
        if name == "adam-8bit" and parameters:
            parameters[0].runtime.note("8-bit Adam's state is laid out as in bitsandbytes. No measurement backs this.")

    def step(self, parameters: Sequence[Tensor]) -> None:
        self._create_state(parameters)
        temporaries: list[Tensor] = []
        for group in [[each] for each in parameters] if self._recipe.one_by_one else [parameters]:
            for parameter in group[:1]:
                parameter.runtime.part = Part.TEMPORARIES
            # In a loop, the last parameter's temporary is still named while the next one's is made.
            temporaries = [parameter.like() for _ in range(self._recipe.temporaries) for parameter in group]
        del temporaries

    def _create_state(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._state:
                parameter.runtime.part = Part.OPTIMIZER
                self._state[parameter] = self._recipe.state(parameter)
