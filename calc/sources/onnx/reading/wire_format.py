"""Parse an ONNX file without touching its weights, by leaving them out at the protobuf wire level."""

from collections.abc import Iterator, Mapping
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto

from calc.sources.onnx.limits import DEEPEST_NESTING, LARGEST_READ_TENSOR
from calc.sources.onnx.reading.validation import check_count

# An external_data key of our own: where in the parsed buffer the raw bytes of a skipped tensor start.
SKIPPED_AT = "vramplan.skipped_at"

# message: {field number in onnx.proto: the message in it}, for every path that leads to a tensor
_PATHS: Mapping[str, Mapping[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_PAYLOADS = frozenset({4, 5, 6, 7, 9, 10, 11})  # a tensor's *_data fields
_LAID_OUT_FLAT = frozenset({4, 9, 10})  # float_data, raw_data and double_data
_FIELDS_PER_NODE = 4  # in a graph: itself, its weights and the declaration of its output
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_HEADER = 20  # bytes: a tag and a length
_WINDOW = 8192


class FileBuffer:
    """Slices of an open file. Mapping it instead would make megabytes resident around each byte that is touched."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        if stop <= start:
            return b""
        self._file.seek(start)
        return self._file.read(stop - start)


Buffer = bytes | memoryview | FileBuffer


class Truncated(DecodeError):
    """A field runs past the end of the file."""


def parse_without_weights(buffer: Buffer) -> ModelProto:
    """Raises DecodeError where the bytes are not a protobuf message."""
    try:
        return ModelProto.FromString(b"".join(_stripped(buffer, 0, len(buffer), "model", 0)))
    except IndexError:
        raise Truncated from None


def _stripped(buffer: Buffer, start: int, end: int, message: str, depth: int) -> list[bytes | memoryview]:
    """The pieces of the message between `start` and `end`, less the payloads of large tensors."""
    if depth > 3 * DEEPEST_NESTING + 5:  # a graph, a node and an attribute for each level
        raise DecodeError
    paths = _PATHS[message]
    pieces: list[bytes | memoryview] = []
    kept_from = start
    for tag, field_start, content, field_end in _large_fields(buffer, start, end, depth):
        number = tag >> 3
        if number in paths:
            inner = _stripped(buffer, content, field_end, paths[number], depth + 1)
            replacement = [_encoded(tag) + _encoded(sum(map(len, inner))), *inner]
        elif message == "tensor" and number in _PAYLOADS:
            replacement = [_whereabouts(content)] if number in _LAID_OUT_FLAT else []
        elif depth == 0 and number not in ModelProto.DESCRIPTOR.fields_by_number:
            replacement = []  # some other kind of protobuf file, which may be huge
        else:
            continue
        pieces += (buffer[kept_from:field_start], *replacement)
        kept_from = field_end
    pieces.append(buffer[kept_from:end])
    return pieces


def _large_fields(buffer: Buffer, start: int, end: int, depth: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's tag, where it starts, where its content does, and where it ends."""
    fields = 0
    while start < end:
        check_count(fields // _FIELDS_PER_NODE)
        window = bytes(buffer[start : start + _WINDOW])
        offset, remaining = 0, end - start
        headers_until = min(remaining, _WINDOW - _LONGEST_HEADER)
        while offset < headers_until:
            tag, length, content = _header(window, offset)
            field_start, offset = offset, content + length
            if offset > remaining:
                raise DecodeError if depth else Truncated
            if length > LARGEST_READ_TENSOR:
                yield tag, start + field_start, start + content, start + offset
            fields += 1
        start += offset


def _header(window: bytes, position: int) -> tuple[int, int, int]:
    """A field's tag, the length of its content, and where that starts."""
    tag, low = window[position], window[position + 1]
    if tag & 0x87 == _DELIMITED and tag >> 3:  # nearly every field: a tag of one byte, and a length of one or two
        if low < 0x80:
            return tag, low, position + 2
        if (high := window[position + 2]) < 0x80:
            return tag, low & 0x7F | high << 7, position + 3
    tag, position = _varint(window, position)
    wire_type = tag & 7
    if tag >> 3:
        if wire_type == _DELIMITED:
            return tag, *_varint(window, position)
        if wire_type == _VARINT:
            return tag, 0, _varint(window, position)[1]
        if wire_type in _FIXED_WIDTHS:
            return tag, _FIXED_WIDTHS[wire_type], position
    raise DecodeError


def _whereabouts(offset: int) -> bytes:
    return TensorProto(external_data=[StringStringEntryProto(key=SKIPPED_AT, value=str(offset))]).SerializeToString()


def _varint(buffer: bytes, position: int) -> tuple[int, int]:
    value = buffer[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        position += 1
        byte = buffer[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
    raise DecodeError


def _encoded(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    groups.append(value)
    return bytes(groups)
