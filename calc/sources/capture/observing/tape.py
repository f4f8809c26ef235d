"""What one pass did: its calls in order, and when Python let go of each tensor."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType

import torch
from torch import Tensor

from calc.core.dtypes import DType, Shape
from calc.sources.capture.observing.operators import Translation, Window
from calc.sources.capture.observing.tensors import dtype_of
from calc.sources.capture.recording import Attribute

Place = tuple[int, int]  # a call stack's hash, and how often the pass has been there before


@dataclass(slots=True, eq=False)
class Value:
    """A tensor on the card, until an operator changes it in place."""

    name: str
    shape: Shape
    dtype: DType
    requires_grad: bool = False
    stored: bool = False
    dropped_after: int | None = None


@dataclass(slots=True, eq=False)
class Variable:
    """A tensor object that the module's code holds."""

    value: Value
    reference: "weakref.ref[Tensor]"
    base: "Variable | None" = None  # the owner of its memory, if it is a view
    real: Tensor | None = None  # its elements, where they were computed
    spoilt: bool = False  # of a base: something unknown was written to it
    written: list[Value] = field(default_factory=list)  # of a base: views that changed, and so changed its history

    @property
    def known(self) -> bool:
        return self.real is not None and not (self.base or self).spoilt


@dataclass(slots=True)
class ObservedCall:
    name: str
    kind: str
    scope: tuple[str, ...]
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Attribute]
    in_place: bool
    place: Place
    windows: tuple[Window, ...] = ()
    by_values: bool = False  # its outputs' sizes depend on values


class Tape:
    def __init__(self, outermost: CodeType) -> None:
        """Frames outside `outermost` are the same for every call."""
        self.calls: list[ObservedCall] = []
        self.variables: dict[int, Variable] = {}  # by the id of each live tensor
        self.scope: list[str] = []
        self.context: dict[str, Attribute] = {}  # attributes that every call gets for now
        self._outermost = outermost
        self._visits: Counter[int] = Counter()
        self._names: Counter[str] = Counter()

    @property
    def where(self) -> str:
        return f"layer {self.scope[-1]}" if self.scope else "its own forward"

    def place(self, operator: str) -> Place:
        """The same for the same call in a pass at another size."""
        stack: list[object] = [operator, *self.scope[-1:]]
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._outermost:
            if not frame.f_globals.get("__name__", "").startswith("calc.sources.capture.observing"):
                stack += id(frame.f_code), frame.f_lineno
            frame = frame.f_back
        site = hash(tuple(stack))
        self._visits[site] += 1
        return site, self._visits[site] - 1

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        before = self.context
        self.context = {"checkpoint": len(self.calls), **before}  # an outer one stands
        try:
            yield
        finally:
            self.context = before

    def track(self, tensor: Tensor, value: Value) -> Variable:
        """A tensor that is known already has been changed in place."""
        if variable := self.variables.get(id(tensor)):
            variable.value.dropped_after, variable.value = len(self.calls) - 1, value
            return variable
        variable = Variable(value, weakref.ref(tensor, partial(self._dropped, id(tensor))))
        self.variables[id(tensor)] = variable
        return variable

    def _dropped(self, key: int, _: object) -> None:
        if variable := self.variables.pop(key, None):
            variable.value.dropped_after = len(self.calls) - 1

    def read(self, tensor: Tensor) -> Value:
        """After a write through a view, the base's gradient also goes to what was written."""
        variable = self.variables[id(tensor)]
        while variable.written:
            call = self.add("assign", Translation("Assign", (variable.value, variable.written.pop(0))), [tensor], True)
            call.attributes.pop("no_grad", None)
            call.outputs[0].requires_grad = True
        return variable.value

    def add(self, operator: str, layer: Translation, outputs: Sequence[Tensor], in_place: bool = False) -> ObservedCall:
        """The layer's inputs are tensors, values that were read already, or Python's own."""
        kind, given, attributes, windows = layer
        read = (self.read(each) if id(each) in self.variables else each for each in given)
        inputs = [each if isinstance(each, Value) else None for each in read]
        name = f"{''.join(self.scope[-1:])}/{operator}"
        self._names[name] += 1
        name += f".{self._names[name] - 1}" * (self._names[name] > 1)
        attributes = {**self.context, **attributes, **({} if torch.is_grad_enabled() else {"no_grad": True})}
        requires_grad = (
            kind != "Detach" and "no_grad" not in attributes and any(each and each.requires_grad for each in inputs)
        )
        values = [
            Value(f"{name}:{index}" if index else name, tuple(each.shape), dtype, requires_grad and dtype.floating)
            for index, each in enumerate(outputs)
            for dtype in [dtype_of(each.dtype)]
        ]
        scope, place = tuple(self.scope), self.place(operator)
        self.calls.append(ObservedCall(name, kind, scope, inputs, values, attributes, in_place, place, windows))
        for tensor, value in zip(outputs, values, strict=True):
            self.track(tensor, value)
        return self.calls[-1]
