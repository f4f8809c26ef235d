"""Run the module once under observation."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from calc.core.dtypes import Shape
from calc.core.errors import Error
from calc.sources.capture.observing.examples import Examples, Sizes
from calc.sources.capture.observing.interception import intercepted
from calc.sources.capture.observing.observer import Observer, Shared
from calc.sources.capture.observing.state import State
from calc.sources.capture.observing.tape import ObservedCall, Tape, Value
from calc.sources.capture.observing.tensors import CARD, dtype_of, leaves, resized, stand_in
from calc.sources.capture.observing.values import LARGEST_COMPUTED, Answers, NeedsValues
from calc.sources.capture.recording import AUTOCAST, FULL, HALF


@dataclass
class Pass:
    sizes: Sizes
    inputs: list[Value]
    calls: list[ObservedCall]
    answers: list[Value]
    held: list[Value]
    own_loss: bool
    depends_on_types: bool
    guesses: list[str]


class Failed(Exception):
    def __init__(self, where: str, cause: BaseException) -> None:
        self.where, self.needs_values = where, isinstance(cause, NeedsValues)
        if self.needs_values:
            reason = "it reads values, and the meta device has none. Give real inputs, or a module with real weights"
        else:
            first_line = str(cause).strip().partition("\n")[0].rstrip(".")
            reason = first_line if isinstance(cause, Error) else f"{type(cause).__name__}: {first_line}"
        super().__init__(f"in {where}: {reason}")


class Settings(NamedTuple):
    mode: str
    precision: str
    answers: Answers
    is_example: bool = False
    computes_all: bool = False


class Runner:
    def __init__(self, module: nn.Module, examples: Examples) -> None:
        self._module, self.examples, self.state = module, examples, State(module)
        self.frozen = {name for name, each in self.state.weights.items() if not each.requires_grad}
        self._paths = {id(each): name for name, each in module.named_modules()}
        self._shared = Shared((torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()))
        elements: Counter[torch.dtype] = Counter()
        for each in self.state.weights.values():
            elements[each.dtype] += each.numel() * (each.is_floating_point() and each.dtype.itemsize > 1)
        self.float_type = next((dtype for dtype, count in elements.most_common(1) if count), torch.float32)
        self.as_stored = HALF if self.float_type.itemsize == 2 else FULL

    def run(self, settings: Settings, sizes: Sizes, *, differentiates: bool = False) -> Pass:
        """Raises Failed."""
        half = self.float_type if self.as_stored == HALF else torch.bfloat16
        cast = half if settings.precision == HALF else torch.float32
        cast = self.float_type if settings.precision == self.as_stored else cast
        tape, inputs = Tape(Runner.run.__code__), []
        observer = Observer(tape, self._shared, settings.answers, half if settings.precision == AUTOCAST else None)
        observer.is_example, observer.computes_all = settings.is_example, settings.computes_all
        observer.differentiates = differentiates

        def elements(tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor | None:
            if tensor.is_meta or (not settings.computes_all and torch.Size(shape).numel() > LARGEST_COMPUTED):
                return None
            return resized(tensor.detach().cpu(), shape).to(dtype, copy=not tensor.requires_grad)

        def weight(name: str, tensor: Tensor) -> Tensor:
            copy = stand_in(tensor, cast if tensor.dtype == self.float_type else None)
            is_parameter = isinstance(tensor, nn.Parameter)
            copy = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
            value = Value(name, tuple(copy.shape), dtype_of(copy.dtype), tensor.requires_grad, stored=True)
            known = settings.computes_all or not is_parameter
            tape.track(copy, value).real = elements(tensor, value.shape, copy.dtype) if known else None
            return copy

        def given(name: str, tensor: Tensor, shape: Shape) -> Tensor:
            copy = torch.empty(shape, dtype=cast if tensor.dtype == self.float_type else tensor.dtype, device=CARD)
            inputs.append(Value(name, shape, dtype_of(copy.dtype)))
            tape.track(copy, inputs[-1]).real = elements(tensor.detach(), shape, copy.dtype)
            return copy

        with self.state.lent(weight), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            arguments, keywords = self.examples.at(sizes, given)
            try:
                self._module.train(settings.mode == "train")
                self._note_frozen(tape, settings.mode)
                with intercepted(observer, self._paths):
                    output = self._module(*arguments, **keywords)
            except (Exception, NeedsValues) as error:
                raise Failed(tape.where, error) from error
            answers, own_loss = _answers(output, tape)
            made = {value for call in tape.calls for value in call.outputs}
            held = [each.value for each in tape.variables.values() if each.value in made and each.value not in answers]
            tape.variables.clear()
        return Pass(sizes, inputs, tape.calls, answers, held, own_loss, observer.depends_on_types, [*observer.guesses])

    def _note_frozen(self, tape: Tape, mode: str) -> None:
        """Some modules freeze their first stages in `train`."""
        for variable in tape.variables.values():
            if (
                variable.value.requires_grad
                and (tensor := variable.reference()) is not None
                and not tensor.requires_grad
            ):
                variable.value.requires_grad = False
                self.frozen.update([variable.value.name] if mode == "train" else [])


def _answers(output: Any, tape: Tape) -> tuple[list[Value], bool]:
    """What a loss is computed from, and whether that is the loss already."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [each for _, each in leaves(output if named is None else named) if id(each) in tape.variables]
    values = list(dict.fromkeys(tape.read(each) for each in tensors))
    scalars = [each for each in values if each.requires_grad and each.shape in ((), (1,))]
    return scalars or values, bool(scalars or (values and named is not None))
