"""Optimizer state, which appears at the first step, and the step's temporaries (torch/optim, foreach on CUDA)."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from calc.dtypes import FLOAT32, UINT8
from calc.simulate.pytorch.runtime import Runtime
from calc.simulate.pytorch.tensor import Tensor, reduce
from calc.traces.events import Part

# bitsandbytes/optim/optimizer.py
_LEAST_QUANTISED, _ELEMENTS_PER_SCALE = 4096, 256


Parameters = Callable[[], Iterable[Tensor]]


class Recipe(NamedTuple):
    state: Callable[[Tensor], list[Tensor]]  # for one parameter
    temporaries: Callable[[Parameters], list[Tensor]]  # those alive as a step ends
    state_copies: int  # the state's size, roughly, in copies of the parameters


def _copies(count: int) -> Callable[[Tensor], list[Tensor]]:
    return lambda parameter: [parameter.like() for _ in range(count)]


def _foreach(count: int) -> Callable[[Parameters], list[Tensor]]:
    return lambda parameters: [parameter.like() for _ in range(count) for parameter in parameters()]


def _adafactor_loop(parameters: Parameters) -> list[Tensor]:
    """One parameter's update is still named while the next one's norms are taken and its update is made."""
    update: list[Tensor] = []
    for parameter in parameters():
        if parameter.rank > 1:
            reduce(parameter, [parameter.rank - 2], parameter.shape[-1:])
        update = [parameter.like()]
    return update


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


RECIPES = {
    "sgd": Recipe(_copies(0), _foreach(0), 0),
    "sgd-momentum": Recipe(_copies(1), _foreach(0), 1),
    "adam": Recipe(_copies(2), _foreach(1), 2),
    "adamw": Recipe(_copies(2), _foreach(1), 2),
    "adamw-fused": Recipe(_fused_moments, _foreach(0), 2),
    "rmsprop": Recipe(_copies(1), _foreach(1), 1),
    "adagrad": Recipe(_copies(1), _foreach(2), 1),
    "adam-8bit": Recipe(_quantised_moments, _foreach(0), 1),
    "adafactor": Recipe(_factored_variance, _adafactor_loop, 0),
}


class Optimizer:
    def __init__(self, name: str, runtime: Runtime, parameters: Parameters) -> None:
        self._recipe, self._runtime, self._parameters = RECIPES[name], runtime, parameters
        self._state: list[list[Tensor]] | None = None
        if name == "adagrad":  # it alone makes its state when it is built
            self._create_state()
        if name == "adam-8bit":
            runtime.note("8-bit Adam's state is laid out as in bitsandbytes. No measurement backs this.")

    def step(self) -> None:
        self._create_state()
        self._runtime.part = Part.TEMPORARIES
        self._recipe.temporaries(self._parameters)

    def _create_state(self) -> None:
        if self._state is None:
            self._runtime.part = Part.OPTIMIZER
            self._state = [self._recipe.state(parameter) for parameter in self._parameters()]
