"""A GGUF's metadata and tensor table (ggml's docs/gguf.md). No weight is read, and of the tokenizer nothing is kept."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from struct import Struct
from typing import Any, NamedTuple

from calc.core.dtypes import Shape
from calc.core.errors import Error
from calc.core.units import MIB

MAGIC = b"GGUF"
LARGEST_HEADER = 64 * MIB  # the largest vocabularies take a quarter of it
MOST_TENSORS, MOST_KEYS, MOST_STRINGS = 1 << 16, 1 << 12, 1 << 22
MOST_BLOCKS = 1024  # so no longer array can hold a value for each
MOST_ELEMENTS = 1 << 40  # in one tensor

_FIRST_READ, _LARGEST_READ, _LONGEST_NAME = MIB // 4, 4 * MIB, 1024
_STRING, _ARRAY = 8, 9
_SCALARS = {number: Struct(f"<{code}") for number, code in enumerate("BbHhIif?  Qqd") if code != " "}
_U32, _U64 = _SCALARS[4], _SCALARS[10]
_IN_A_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.+)", re.ASCII)

Read = Callable[[int, int], bytes]  # from an offset, so many bytes; fewer where the file ends


class GgmlType(NamedTuple):
    number: int
    block_elements: int
    block_bytes: int

    def bytes_for(self, elements: int) -> int:
        return elements * self.block_bytes // self.block_elements


@cache
def ggml_types() -> Mapping[str, GgmlType]:
    """By name, such as Q4_K."""
    from gguf.constants import GGML_QUANT_SIZES

    return {kind.name: GgmlType(kind.value, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}


class Tensor(NamedTuple):
    name: str
    shape: Shape  # the length of a row first
    type: str
    bytes: int
    block: int | None
    role: str  # its name within its block, without `.weight`

    @classmethod
    def of(cls, name: str, shape: Shape, type: str) -> "Tensor":
        block, role = (int(match[1]), match[2]) if (match := _IN_A_BLOCK.fullmatch(name)) else (None, name)
        return cls(name, shape, type, ggml_types()[type].bytes_for(prod(shape)), block, role.removesuffix(".weight"))

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def routed(self) -> bool:
        """Whether it is the experts' of which each token takes a few."""
        return "_exps" in self.role


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]  # a long text or array is None
    tensors: tuple[Tensor, ...]


def read_header(read: Read, subject: str) -> Header:
    """Raises `calc.Error` for anything but a whole header within the limits above."""
    cursor = _Cursor(read, subject)
    if cursor.take(4) != MAGIC:
        raise Error(f"{subject} is not a GGUF file. Download it again from the link to the raw file.")
    if (version := cursor.number(_U32)) not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise Error(f"{subject} is a GGUF {kind}. Give a little-endian file of version 2 or 3.")
    tensors, keys = cursor.count(_U64, MOST_TENSORS, "tensors"), cursor.count(_U64, MOST_KEYS, "keys")
    metadata = {cursor.name(): cursor.value(cursor.number(_U32)) for _ in range(keys)}
    types = {each.number: name for name, each in ggml_types().items()}
    return Header(metadata, tuple(_tensor(cursor, types) for _ in range(tensors)))


def damaged(subject: str, fault: str) -> Error:
    return Error(f"{subject} is damaged: {fault}. Download or convert it again.")


def _tensor(cursor: "_Cursor", types: Mapping[int, str]) -> Tensor:
    name = cursor.name()
    shape = tuple(cursor.number(_U64) for _ in range(cursor.count(_U32, 4, "axes in a tensor"))) or (1,)
    number, _offset = cursor.number(_U32), cursor.number(_U64)
    if number not in types:
        cause = f"{cursor.subject} has a tensor of type {number}, which the gguf package does not know"
        raise Error(f"{cause}. Upgrade that package, or give a file that was made for llama.cpp itself.")
    if not 0 < prod(shape) <= MOST_ELEMENTS or shape[0] % ggml_types()[types[number]].block_elements:
        raise damaged(cursor.subject, f"the tensor {name!r:.80} can't have the shape {shape}")
    return Tensor.of(name, shape, types[number])


class _Cursor:
    """It reads on as far as it must, since nothing says how long a header is."""

    def __init__(self, read: Read, subject: str) -> None:
        self._read, self.subject = read, subject
        self._data, self._at, self._strings = bytearray(), 0, 0

    def take(self, size: int) -> bytearray:
        self._skip(size)
        return self._data[self._at - size : self._at]

    def number(self, kind: Struct) -> Any:
        return kind.unpack(self.take(kind.size))[0]

    def count(self, kind: Struct, most: int, what: str) -> int:
        if (count := int(self.number(kind))) > most:
            raise damaged(self.subject, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def name(self) -> str:
        return self.take(self.count(_U64, _LONGEST_NAME, "bytes for a name")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            text = self.take(self.number(_U64))
            return text.decode(errors="replace") if len(text) <= _LONGEST_NAME else None
        if kind != _ARRAY:
            return self.number(self._scalar(kind))
        kind, length = self.number(_U32), self.number(_U64)
        if kind == _STRING:
            self._skip_strings(length)
        elif length <= MOST_BLOCKS:
            scalar = self._scalar(kind)
            return tuple(each for (each,) in scalar.iter_unpack(self.take(length * scalar.size)))
        else:
            self._skip(length * self._scalar(kind).size)
        return None

    def _scalar(self, kind: int) -> Struct:
        if kind not in _SCALARS:
            raise damaged(self.subject, f"a value is of type {kind}, which can't stand there")
        return _SCALARS[kind]

    def _skip_strings(self, count: int) -> None:
        """A tokenizer has up to a million, so this loop calls as little as it can."""
        self._strings += count
        if self._strings > MOST_STRINGS:
            raise damaged(self.subject, f"it claims more than {MOST_STRINGS:,} strings")
        data, at, length_at = self._data, self._at, _U64.unpack_from
        for _ in range(count):
            if at + 8 > len(data):
                self._reach(at + 8)
            at += 8 + length_at(data, at)[0]
        self._skip(at - self._at)

    def _skip(self, size: int) -> None:
        self._at += size
        self._reach(self._at)

    def _reach(self, end: int) -> None:
        if end > LARGEST_HEADER:
            raise damaged(self.subject, f"its header would be longer than the limit of {LARGEST_HEADER // MIB} MiB")
        while (have := len(self._data)) < end:
            if not (more := self._read(have, min(max(3 * have, _FIRST_READ), _LARGEST_READ))):
                remedy = f"Download it again, or if you cut it, keep its first {LARGEST_HEADER // MIB} MiB."
                raise Error(f"{self.subject} is cut short: it ends within its header. {remedy}")
            self._data += more
