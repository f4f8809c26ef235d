"""A capture as an .onnx file: a graph of one node, with the recording as JSON in the file's metadata."""

from functools import cache
from itertools import chain
from typing import Any

from onnx import ModelProto, TensorProto, helper

from calc.core.errors import Error
from calc.sources.capture.recording import FULL, HALF, ForwardPass, Recording

VERSION = 1
_DOMAIN, _CONTENT, _VERSION = "vramplan", "vramplan.capture", "vramplan.capture.version"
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
    helper.set_model_props(proto, {_VERSION: str(VERSION), _CONTENT: _adapter().dump_json(recording).decode()})
    return proto.SerializeToString()


def from_onnx(proto: ModelProto, subject: str) -> Recording | None:
    """None for a file that is not a capture."""
    metadata = {each.key: each.value for each in proto.metadata_props}
    if _VERSION not in metadata:
        return None
    if metadata[_VERSION] != str(VERSION):
        raise Error(f"{subject} was captured by a later vramplan. Upgrade vramplan, or capture the module again.")
    try:
        recording: Recording = _adapter().validate_json(metadata.get(_CONTENT, ""))
    except ValueError:
        pass
    else:
        if _is_whole(recording):
            return recording
    raise Error(f"{subject} is a damaged capture. Capture the module again.")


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
        and all(extent > 0 for extent in recording.example.values())
        and all(_refers_back(each, recording) for each in recording.programs)
    )


def _refers_back(program: ForwardPass, recording: Recording) -> bool:
    """Whether every extent and tensor is defined before it is read."""
    extents, tensors = {*recording.example}, {"", *recording.weights, *(each.name for each in program.inputs)}
    for name, formula in program.formulas.items():
        if formula.divisor < 1 or not extents >= {each for each in chain(*formula.terms) if isinstance(each, str)}:
            return False
        extents.add(name)
    for step in program.steps:
        if not step.outputs or not tensors.issuperset(step.inputs):
            return False
        tensors.update(each.name for each in step.outputs)
    results = [*chain(program.inputs, *(step.outputs for step in program.steps))]
    return (
        tensors.issuperset(program.answers + program.held + tuple(chain(*program.samples)))
        and ("batch" in recording.example or not program.samples)
        and all(axis in recording.example and step > 0 for axis, step in program.free.items())
        and all(axis in program.free and 0 <= a < b <= len(program.steps) for axis, a, b in program.repetitions)
        and all(0 <= (each.dropped_after or 0) < len(program.steps) for each in results)
        and all(extent in extents for each in results for extent in each.shape if isinstance(extent, str))
    )
