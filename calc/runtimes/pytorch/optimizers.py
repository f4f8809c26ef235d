"""Optimizer state, which appears at the first step, and the step's temporaries (torch/optim, foreach on CUDA)."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from calc.core.dtypes import FLOAT32
from calc.devices.kernels.work import ELEMENTWISE, FOREACH, Work
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.tensor import Tensor, reduce
from calc.traces.events import Part

# bitsandbytes/optim/optimizer.py
_LEAST_QUANTISED, _ELEMENTS_PER_SCALE = 4096, 256


Parameters = Callable[[], Iterable[Tensor]]


class Recipe(NamedTuple):
    state: Callable[[Tensor], Sequence[int]]  # the bytes of each of one parameter's tensors
    step: Callable[[Process, Parameters], None]  # takes its temporaries, and gives them back
    state_copies: int  # the state's size, roughly, in copies of the parameters
    passes: float  # how many times its kernels read or write a parameter's bytes
    work: Work = FOREACH


def _copies(count: int) -> Callable[[Tensor], Sequence[int]]:
    return lambda parameter: (parameter.bytes,) * count


def _foreach(count: int) -> Callable[[Process, Parameters], None]:
    """The step works on lists, so each temporary is there for all the parameters at once."""

    def step(process: Process, parameters: Parameters) -> None:
        held = [
            (process.allocate(each.bytes, Part.TEMPORARIES, each.storage.gpu), each)
            for _ in range(count)
            for each in parameters()
        ]
        for number, each in reversed(held):
            process.free(number, each.storage.gpu)

    return step


def _adafactor_loop(process: Process, parameters: Parameters) -> None:
    """One parameter's update is still named while the next one's norms are taken and its update is made."""
    process.part = Part.TEMPORARIES
    for parameter in parameters():
        if parameter.rank > 1:
            reduce(parameter, [parameter.rank - 2], parameter.shape[-1:])
        _update = parameter.result_like()


def _fused_moments(parameter: Tensor) -> Sequence[int]:
    return 4, parameter.bytes, parameter.bytes  # the step count is on the card too


def _float_moments(parameter: Tensor) -> Sequence[int]:
    return (FLOAT32.bytes_for(parameter.elements),) * 2


def _quantised_moments(parameter: Tensor) -> Sequence[int]:
    elements = parameter.elements
    if elements < _LEAST_QUANTISED:
        return _float_moments(parameter)
    scales = FLOAT32.bytes_for(-(-elements // _ELEMENTS_PER_SCALE))
    return elements, elements, scales, scales


def _factored_variance(parameter: Tensor) -> Sequence[int]:
    return (
        [parameter.bytes // max(extent, 1) for extent in parameter.shape[:-3:-1]]
        if parameter.rank > 1
        else [parameter.bytes]
    )


RECIPES = {
    "sgd": Recipe(_copies(0), _foreach(0), 0, 3),
    "sgd-momentum": Recipe(_copies(1), _foreach(0), 1, 8),
    "adam": Recipe(_copies(2), _foreach(1), 2, 18),
    "adamw": Recipe(_copies(2), _foreach(1), 2, 20),
    "adamw-fused": Recipe(_fused_moments, _foreach(0), 2, 7),
    "rmsprop": Recipe(_copies(1), _foreach(1), 1, 13),
    "adagrad": Recipe(_copies(1), _foreach(2), 1, 13),
    "adam-8bit": Recipe(_quantised_moments, _foreach(0), 1, 4, ELEMENTWISE),
    "adafactor": Recipe(_factored_variance, _adafactor_loop, 0, 12, ELEMENTWISE),
}


class Optimizer:
    def __init__(
        self, name: str, process: Process, parameters: Parameters, in_32_bits: Collection[Tensor] = ()
    ) -> None:
        """`in_32_bits` are the parameters whose state an 8-bit optimizer is told not to quantise."""
        self._recipe, self._runtime, self._parameters = RECIPES[name], process, parameters
        self._in_32_bits = in_32_bits if name == "adam-8bit" else ()
        self._has_state = False
        if name == "adagrad":  # it alone makes its state when it is built
            self._create_state()

    def step(self) -> None:
        if not self._has_state:
            self._create_state()
        self._recipe.step(self._runtime, self._parameters)
        for parameter in self._parameters():
            self._runtime.launch(self._recipe.work, 0, self._recipe.passes * parameter.storage.size)

    def _create_state(self) -> None:
        self._has_state = True
        for parameter in self._parameters():
            for size in (_float_moments if parameter in self._in_32_bits else self._recipe.state)(parameter):
                self._runtime.allocate(size, Part.OPTIMIZER, parameter.storage.gpu)
