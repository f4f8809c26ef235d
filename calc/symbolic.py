"""Run code once on symbolic sizes, and have its result at other sizes without running it, as torch.compile does.

Arithmetic on a `Symbol` is recorded. Whatever steers the code, such as a comparison or a loop's length, is recorded as
a guard. Where every guard holds the code would take the same path, so the recorded arithmetic gives its exact result.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import MethodType, NoneType
from typing import Any, Generic, NamedTuple, TypeVar, cast

Result = TypeVar("Result")
Operation = Callable[..., Any]


class _Step(NamedTuple):
    slot: int  # where its result goes
    operation: Operation
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the slots
    guards: bool  # its result has to be what it was


@dataclass(frozen=True, eq=False)
class Template(Generic[Result]):
    _hints: list[Any]  # each slot's value in the recorded run: the arguments first, and the result last
    _steps: Sequence[_Step]

    def at(self, *arguments: object) -> Result | None:
        """None where a guard fails."""
        hints = self._hints
        values = [*arguments, *hints[len(arguments) :]]
        for slot, operation, operands, guards in self._steps:
            values[slot] = operation(*operands(values))
            if guards and values[slot] != hints[slot]:
                return None
        return cast(Result, values[-1])

    @property
    def as_recorded(self) -> Result:
        return cast(Result, self._hints[-1])

    @property
    def is_specialised(self) -> bool:
        """Whether it guards on some very number, and so serves few other sizes."""
        return any(step.guards and not isinstance(self._hints[step.slot], bool) for step in self._steps)


class ShapeEnv:
    """Records one run. Every symbol is worked out from the `arguments`."""

    def __init__(self, *hints: object) -> None:
        self.arguments = [Symbol(self, slot, hint) for slot, hint in enumerate(hints)]
        self.known: dict[object, Symbol] = {}  # layers repeat, so most arithmetic has been seen before
        self._hints: list[Any] = [*hints]
        self._steps: list[_Step] = []
        self._lifted: dict[int, tuple[object, Any]] = {}  # by identity, so it keeps each value alive too

    def apply(self, operation: Operation, *operands: object, guards: bool = False) -> "Symbol":
        hints = self._hints
        slots = [each.slot if type(each) is Symbol else slot for slot, each in enumerate(operands, len(hints))]
        hints += operands  # a slot for each constant. A symbol's goes unused
        pick = operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(slots[0], slots[0] + 1))
        hints.append(operation(*pick(hints)))
        self._steps.append(_Step(len(hints) - 1, operation, pick, guards))
        return Symbol(self, len(hints) - 1, hints[-1])

    def lifted(self, value: object) -> Any:
        """One symbol for a value that has symbols somewhere inside it. Any other value is returned as it is."""
        if id(value) not in self._lifted:
            build, parts = _taken_apart(value)
            parts = [each if isinstance(each, _ATOMS) else self.lifted(each) for each in parts]
            self.lift_as(value, self.apply(build, *parts) if Symbol in map(type, parts) else value)
        return self._lifted[id(value)][1]

    def lift_as(self, value: object, lifted: object) -> None:
        """Spares looking inside the value."""
        self._lifted[id(value)] = value, lifted

    def template(self, result: Result) -> Template[Result]:
        self.apply(_itself, self.lifted(result))
        return Template(self._hints, self._steps)

    def close(self) -> None:
        """Its symbols may stay in some cache. They then hold nothing else alive, and fail if they are used."""
        vars(self).clear()


def _binary(operation: Operation, *, guards: bool) -> Operation:
    def method(symbol: "Symbol", other: object) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        env, key = symbol.env, (operation, symbol, other, type(other))
        if (result := env.known.get(key)) is None:
            result = env.known[key] = env.apply(operation, symbol, other, guards=guards)
        return result.hint if guards else result

    return method


def _arithmetic(operation: Operation) -> tuple[Operation, Operation]:
    """A method and its reflection."""
    return _binary(operation, guards=False), _binary(lambda a, b: operation(b, a), guards=False)


def _specialising(operation: Operation) -> Operation:
    """It returns a plain value, at the price of a guard that this stays the same."""
    return lambda symbol, *more: symbol.env.apply(operation, symbol, *more, guards=True).hint


class Symbol:
    """A value that depends on the sizes. It hashes by identity, so it may key a cache but not be counted in a set."""

    __slots__ = ("env", "hint", "slot")

    def __init__(self, env: ShapeEnv, slot: int, hint: Any) -> None:
        self.env, self.slot, self.hint = env, slot, hint

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __eq__, __ne__ = _binary(operator.eq, guards=True), _binary(operator.ne, guards=True)
    __lt__, __le__ = _binary(operator.lt, guards=True), _binary(operator.le, guards=True)
    __gt__, __ge__ = _binary(operator.gt, guards=True), _binary(operator.ge, guards=True)
    __index__, __int__, __float__ = _specialising(operator.index), _specialising(int), _specialising(float)
    __round__, __format__, __repr__ = _specialising(round), _specialising(format), _specialising(repr)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self.env.apply(abs, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self != 0)


_NUMBERS = (int, float, Symbol)
_ATOMS = (*_NUMBERS, str, NoneType)


def without_guards(operation: Callable[..., Result], *numbers: object) -> Result:
    """Called directly on a symbol, `min` would guard on which is less, and `isqrt` on the very number."""
    for each in numbers:
        if isinstance(each, Symbol):
            return cast(Result, each.env.apply(operation, *numbers))
    return operation(*numbers)


def _taken_apart(value: Any) -> tuple[Operation, Sequence[Any]]:
    """How to build such a value, and from what."""
    kind = type(value)
    if kind in (tuple, list):
        return partial(_collected, kind), value
    if kind is dict:
        return partial(_keyed, [*value]), [*value.values()]
    if kind is MethodType:
        return MethodType, (value.__func__, value.__self__)
    if is_dataclass(kind):
        return kind, [getattr(value, each.name) for each in fields(kind)]
    return kind, value if isinstance(value, tuple) else ()


def _collected(kind: Operation, *items: object) -> Any:
    return kind(items)


def _keyed(keys: Sequence[Hashable], *values: object) -> dict[Hashable, object]:
    return dict(zip(keys, values, strict=True))


def _itself(value: Result) -> Result:
    return value
