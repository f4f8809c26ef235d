"""The kinds of value that a field can hold: how each is read as people type it, and written so that it reads back.

pydantic validates them. It is imported with the first value, since `vramplan --help` needs none.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from calc.core.dtypes import Shape
from calc.core.errors import Error, did_you_mean
from calc.core.units import GIB, MIB, format_bytes, parse_bytes, parse_image, parse_shape, parse_version

LARGEST_EXTENT = 2**31 - 1  # CUDA kernels index an axis with 32 bits
MOST_BYTES = 2**60

Condition = Mapping[str, Collection[Any]]  # the values that other fields must have, like {"mode": ("train",)}


class ValueKind:
    metavar: ClassVar[str]  # what its flag takes

    def read(self, name: str, typed: Any) -> Any:
        """The value, or an Error whose sentence calls it `name`."""
        raise NotImplementedError

    def write(self, value: Any) -> str:
        return str(value)


class _Scalar(ValueKind):
    """`_tidied` undoes people's spellings, pydantic checks type and bounds, and `_complaint` says why not."""

    def read(self, name: str, typed: Any) -> Any:
        tidied = self._tidied(typed)
        try:
            return self._validate(tidied)
        except ValueError:  # pydantic's ValidationError is one
            raise Error(self._complaint(name, tidied)) from None

    @cached_property
    def _validate(self) -> Callable[[Any], Any]:
        from pydantic import Field, TypeAdapter

        python_type, constraints = self._schema()
        annotation: Any = Annotated[python_type, Field(**constraints)]
        return TypeAdapter(annotation).validator.validate_python

    def _tidied(self, typed: Any) -> Any:
        return typed

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        """The type, and the arguments of `pydantic.Field`."""
        raise NotImplementedError

    def _complaint(self, name: str, value: Any) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Count(_Scalar):
    least: int = 1
    most: int = LARGEST_EXTENT
    metavar = "N"

    def _tidied(self, typed: Any) -> Any:
        if isinstance(typed, str):
            whole = re.fullmatch(r"\s*[-+]?(\d{1,3}(,\d{3})+|\d{1,99}(_\d{1,9}){0,9})\s*", typed)
            return int(typed.replace(",", "")) if whole else typed
        if isinstance(typed, float):
            return int(typed) if typed.is_integer() else typed
        return typed.__index__() if hasattr(typed, "__index__") and not getattr(typed, "ndim", 0) else typed

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return int, {"ge": self.least, "le": self.most, "strict": True}  # or "2.000" would be 2

    def _complaint(self, name: str, value: Any) -> str:
        if isinstance(value, int):
            return f"{name} can't be {value:,}. Give a number from {self.least} to {self.most:,}."
        return f"{name} takes a whole number, not {value!r}."


@dataclass(frozen=True)
class Length(Count):
    """Tokens. As in vLLM's flags, `32K` is 32,768 and `32k` is 32,000."""

    def _tidied(self, typed: Any) -> Any:
        if isinstance(typed, str) and (match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?) ?([kKmM])\s*", typed)):
            return round(float(match[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]])
        return super()._tidied(typed)


@dataclass(frozen=True)
class Memory(Count):
    """Bytes, or an amount like `8GiB`."""

    most: int = MOST_BYTES
    metavar = "SIZE"

    def write(self, value: int) -> str:
        unit, size = next(each for each in (("GiB", GIB), ("MiB", MIB), ("B", 1)) if value % each[1] == 0)
        return f"{value // size}{unit}"

    def _tidied(self, typed: Any) -> Any:
        return parse_bytes(typed) if isinstance(typed, str) else super()._tidied(typed)

    def _complaint(self, name: str, value: Any) -> str:
        if not isinstance(value, int):
            return f"{name} takes an amount of memory, like 8GiB, not {value!r}."
        limit = f"up to {format_bytes(self.most)}" if value > self.most else "above 0" if self.least else "of 0 or more"
        return f"{name} can't be {format_bytes(value)}. Give an amount {limit}, like 8GiB."


class Fraction(_Scalar):
    """A float above 0 and at most 1: `0.9`, `0,9` or `90%`."""

    metavar = "FRACTION"

    def _tidied(self, typed: Any) -> Any:
        number = isinstance(typed, str) and re.fullmatch(r"\s*(\d*[.,]?\d+)\s*(%?)\s*", typed)
        return float(number[1].replace(",", ".") + "e-2" * len(number[2])) if number else typed

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return float, {"gt": 0, "le": 1}

    def _complaint(self, name: str, value: Any) -> str:
        return f"{name} takes a fraction above 0 and at most 1, like 0.9 or 90%, not {value!r}."


class Probability(Fraction):
    """From 0, and below 1."""

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return float, {"ge": 0, "lt": 1}

    def _complaint(self, name: str, value: Any) -> str:
        return f"{name} takes a probability from 0 to below 1, like 0.05, not {value!r}."


@dataclass(frozen=True)
class Switch(_Scalar):
    """Its words are pydantic's: on, yes, true and 1, or off, no, false and 0."""

    on: str = "On"  # the labels, where unset is a third state
    off: str = "Off"
    metavar = ""

    def write(self, value: bool) -> str:
        return "on" if value else "off"

    def _tidied(self, typed: Any) -> Any:
        return typed.strip() if isinstance(typed, str) else typed

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return bool, {}

    def _complaint(self, name: str, value: Any) -> str:
        return f"{name} is a switch. Give True or False, not {value!r}."


@dataclass(frozen=True)
class Choice(_Scalar):
    """Case, spaces and punctuation don't matter: `AdamW`, `amp_bf16` and `ZeRO-1` are all understood."""

    labels: Mapping[str, str]  # by choice
    synonyms: Mapping[str, str | None] = field(default_factory=dict)  # without punctuation; None leaves it unset
    when: Mapping[str, Condition] = field(default_factory=dict)  # for the choices that are not always open
    metavar = "NAME"

    def _tidied(self, typed: Any) -> Any:
        if isinstance(typed, str) and typed in self.labels:
            return typed
        spellings = {re.sub(r"[\W_]", "", choice): choice for choice in self.labels} | dict(self.synonyms)
        return spellings.get(re.sub(r"[\W_]", "", str(typed).lower()), typed)

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return Literal[(*self.labels, None)], {}

    def _complaint(self, name: str, value: Any) -> str:
        suggestion = did_you_mean(str(value), self.labels)
        return f"There is no {name} {value!r}.{suggestion} Choose from {', '.join(self.labels)}."


@dataclass(frozen=True)
class Release(Choice):
    """`v0.19.1` is `0.19`."""

    def _tidied(self, typed: Any) -> Any:
        version = re.fullmatch(r"\s*v?(\d+\.\d+)(\.\w+)*\s*", str(typed))
        return version[1] if version else typed


class Text(_Scalar):
    """Any text, commas included. An empty one leaves the field unset."""

    metavar = "TEXT"

    def read(self, name: str, typed: Any) -> str | None:
        return super().read(name, typed) or None

    def _schema(self) -> tuple[Any, dict[str, Any]]:
        return str, {"strict": True}

    def _complaint(self, name: str, value: Any) -> str:
        return f"{name} takes a name, not {value!r}."


@dataclass(frozen=True)
class LayerName(Text):
    """A layer or a module of the model."""

    besides: Mapping[str, str] = field(default_factory=dict)  # the labels of other words that it takes
    metavar = "LAYER"


class ModuleNames(Text):
    """With commas, or in a list as PEFT takes them."""

    def _tidied(self, typed: Any) -> Any:
        listed = isinstance(typed, list | tuple) and all(isinstance(each, str) for each in typed)
        return super()._tidied(",".join(typed) if listed else typed)


class CardName(Text):
    metavar = "CARD"

    def _tidied(self, typed: Any) -> Any:
        return "cpu" if isinstance(typed, str) and typed.strip().lower() == "cpu" else typed


class TorchVersion(ValueKind):
    metavar = "X.Y"

    def read(self, name: str, typed: Any) -> str:
        if isinstance(typed, float):
            raise Error(f"As a number, {name} {typed} could be {typed} or {typed}0. Give it as text: '{typed}'.")
        if version := parse_version(str(typed)):
            return "{}.{}".format(*version)
        raise Error(f"{name} takes a release of PyTorch, like 2.13, not {typed!r}.")


class ImageSize(ValueKind):
    metavar = "[Dx]HxW"
    _side = Count()

    def read(self, name: str, typed: Any) -> Shape:
        sides = parse_image(typed) if isinstance(typed, str) else typed
        sides = sides if isinstance(sides, tuple | list) else (sides, sides)
        if len(sides) not in (2, 3):
            raise Error(f"{name} takes a height and a width, like (540, 960), after any depth, not {typed!r}.")
        return tuple(self._side.read(name, side) for side in sides)

    def write(self, value: Shape) -> str:
        return _joined(value)


class Shapes(ValueKind):
    """Shapes by tensor name."""

    metavar = "NAME=SHAPE"
    _axis = Count(least=0)

    def read(self, name: str, typed: Any) -> dict[str, Shape]:
        if not isinstance(typed, Mapping):
            raise Error(f"{name} maps tensor names to shapes, like {{'input': (1, 3, 224, 224)}}, not {typed!r}.")
        return {tensor: self._shape(tensor, shape) for tensor, shape in typed.items()}

    def write(self, value: Mapping[str, Shape]) -> str:
        return "\n".join(f"{tensor}={_joined(shape)}" for tensor, shape in value.items())

    def _shape(self, tensor: str, typed: object) -> Shape:
        extents = parse_shape(typed) if isinstance(typed, str) else typed
        if not isinstance(extents, tuple | list):
            raise Error(f"The shape of {tensor!r} must be a sequence of whole numbers, like (1, 3, 224, 224).")
        return tuple(self._axis.read(f"An axis of {tensor!r}", extent) for extent in extents)


def _joined(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents)) or "[]"
