"""A capture as an .onnx file: a graph of one node, with the recording as JSON in the file's metadata."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from itertools import chain
from math import prod
from typing import Any

from onnx import ModelProto, TensorProto, helper

from calc.core.dtypes import DType
from calc.core.errors import Error
from calc.core.gc_pause import gc_paused
from calc.sources.capture.migration import from_version_1
from calc.sources.capture.recording import FULL, HALF, KINDS, ForwardPass, Recording, evaluated

VERSION = 2
_DOMAIN, _CONTENT = "vramplan", "vramplan.capture"
_VERSION, _CHECKSUM = f"{_CONTENT}.version", f"{_CONTENT}.sha256"
_HIGHEST_RANK, _MOST_ELEMENTS = 64, 2**63 - 1  # PyTorch's own limits
_ONNX_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}  # the others have the same name


def to_onnx(recording: Recording) -> bytes:
    program = recording.programs[0]
    results = {each.name: each for each in chain(program.inputs, *(step.outputs for step in program.steps))}
    inputs, outputs = (
        [helper.make_tensor_value_info(each.name, _onnx_type(each.dtype.name), each.shape) for each in group]
        for group in (program.inputs, [results[name] for name in program.answers if name in results])
    )
    node = helper.make_node("Module", [each.name for each in inputs], [each.name for each in outputs], domain=_DOMAIN)
    graph = helper.make_graph([node], "capture", inputs, outputs)
    proto = helper.make_model(graph, producer_name=_DOMAIN, opset_imports=[helper.make_opsetid(_DOMAIN, VERSION)])
    content = json.dumps(_named(recording), separators=(",", ":"))
    helper.set_model_props(proto, {_VERSION: str(VERSION), _CHECKSUM: _checksum(content), _CONTENT: content})
    return proto.SerializeToString()


def from_onnx(proto: ModelProto, subject: str) -> Recording | None:
    """None for a file that is not a capture."""
    metadata = {each.key: each.value for each in proto.metadata_props}
    if _VERSION not in metadata:
        return None
    version, content = metadata[_VERSION], metadata.get(_CONTENT, "")
    if version not in ("1", str(VERSION)):
        raise Error(f"{subject} was captured by a later vramplan. Upgrade vramplan, or capture the module again.")
    if version == "1" or metadata.get(_CHECKSUM) == _checksum(str(content)):  # protobuf gives bad UTF-8 as bytes
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError), gc_paused():
            if version == "1":
                recording: Recording = _adapter().validate_python(from_version_1(json.loads(content)))
            else:
                recording = _adapter().validate_json(content)
            if _is_whole(recording):
                return recording
    raise Error(f"{subject} is a damaged capture. Capture the module again.")


def _checksum(content: str) -> str:
    return sha256(content.encode()).hexdigest()


def _named(value: Any) -> Any:
    """As JSON holds it: a type by its name, and a record by its fields, less those at their defaults."""
    if isinstance(value, DType):
        return value.name
    if hasattr(value, "_fields"):
        fields, defaults = value._asdict().items(), value._field_defaults.items()
        value = {name: each for name, each in fields if (name, each) not in defaults}
    elif isinstance(value, Recording | ForwardPass):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: _named(each) for name, each in value.items()}
    return [*map(_named, value)] if isinstance(value, tuple) else value


@cache
def _adapter() -> Any:
    from pydantic import TypeAdapter  # slow to import, and most files are not captures

    return TypeAdapter(Recording)


def _onnx_type(name: str) -> int:
    return int(getattr(TensorProto, _ONNX_TYPES.get(name, name.upper()), TensorProto.UNDEFINED))


def _is_whole(recording: Recording) -> bool:
    own = FULL if recording.float_type.bits > 16 else HALF
    variants = recording.variants.values()
    return (
        bool(variants)
        and all(own in each and {*each.values()} <= {*range(len(recording.programs))} for each in variants)
        and all(0 < extent <= _MOST_ELEMENTS for extent in recording.example.values())
        and all(_is_possible(each.shape) for each in recording.weights.values())
        and all(_is_sound(each, recording) for each in recording.programs)
    )


def _is_possible(shape: tuple[int, ...]) -> bool:
    return len(shape) <= _HIGHEST_RANK and min(shape, default=0) >= 0 and prod(filter(None, shape)) <= _MOST_ELEMENTS


def _is_sound(program: ForwardPass, recording: Recording) -> bool:
    """Whether every extent and tensor is defined before it is read, and is of a possible size at the example's."""
    extents, tensors = {**recording.example}, {"", *recording.weights, *(each.name for each in program.inputs)}
    for name, formula in program.formulas.items():
        if formula.divisor < 1 or not all(_is_possible((*map(abs, evaluated(it, extents)),)) for it in formula.terms):
            return False
        extents[name] = abs(formula.value(extents))  # a guessed one may be negative here
    for step in program.steps:
        if step.kind not in KINDS or not step.outputs or not tensors.issuperset(step.inputs):
            return False
        tensors.update(each.name for each in step.outputs)
    results = [*chain(program.inputs, *(step.outputs for step in program.steps))]
    return (
        tensors.issuperset(program.answers + program.held + tuple(chain(*program.samples)))
        and ("batch" in recording.example or not program.samples)
        and all(axis in recording.example and step > 0 for axis, step in program.free.items())
        and all(axis in program.free and 0 <= a < b <= len(program.steps) for axis, a, b in program.repetitions)
        and all(0 <= (each.dropped_after or 0) < len(program.steps) for each in results)
        and all(_is_possible(evaluated(shape, extents)) for shape in {each.shape for each in results})
    )
