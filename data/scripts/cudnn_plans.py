"""Ask cuDNN itself, with no GPU, which workspace PyTorch's convolution would take on a given architecture.

Since 9.8 cuDNN answers for a device that is only described (its manual: "Deviceless Ahead-of-time Compilation").
PyTorch, without `cudnn.benchmark`, takes the first plan of the heuristics' list that builds and whose workspace it can
allocate (aten/src/ATen/native/cudnn/Conv_v8.cpp). A question takes about 1 ms. Needs the CUDA 13 build of torch.

For another release than torch's own, `pip install --no-deps --target DIR nvidia-cudnn-cu13==VERSION`, then set
CUDNN_ROOT to DIR/nvidia/cudnn and LD_LIBRARY_PATH to its lib.
"""

import ctypes as c
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import nvidia.cudnn

from calc.core.dtypes import Shape
from calc.devices import Convolution

INSTALLED = Path(next(iter(nvidia.cudnn.__path__)))
ROOT = Path(os.environ.get("CUDNN_ROOT", INSTALLED))
for needed in ("libcudart.so.13", "libnvrtc.so.13", "libcublasLt.so.13"):
    c.CDLL(str(INSTALLED.parent / "cu13/lib" / needed), c.RTLD_GLOBAL)
LIB = c.CDLL(str(ROOT / "lib/libcudnn.so.9"), c.RTLD_GLOBAL)
RELEASE = "{}.{}".format(*divmod(LIB.cudnnGetVersion() // 100, 100))
HEADER = (ROOT / "include/cudnn_graph.h").read_text()
ENUM = {name: int(value) for name, value in re.findall(r"^\s*CUDNN_(\w+)\s*=\s*(\d+)", HEADER, re.M)}
REF = "BACKEND_DESCRIPTOR"
C_TYPES = {"INT64": c.c_int64, "FLOAT": c.c_float, REF: c.c_void_p, "CHAR": c.c_char}
OPERATIONS = {
    "forward": ("FORWARD", "FORWARD", ("X", "W", "Y")),
    "input-gradient": ("BACKWARD_DATA", "BWD_DATA", ("DX", "W", "DY")),
    "weight-gradient": ("BACKWARD_FILTER", "BWD_FILTER", ("X", "DW", "DY")),
}


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that a block can opt in to
    blocks: int  # on a multiprocessor
    threads: int
    l2_mib: int


CHIPS = {
    (7, 5): Chip(40, 65536, 16, 1024, 4),  # T4
    (8, 0): Chip(108, 166912, 32, 2048, 40),  # A100
    (8, 6): Chip(68, 101376, 16, 1536, 4),  # RTX 3080
    (8, 9): Chip(76, 101376, 24, 1536, 48),  # RTX 4080
    (9, 0): Chip(132, 232448, 32, 2048, 50),  # H100 and H200
    (10, 0): Chip(148, 232448, 32, 2048, 126),  # B200
    (12, 0): Chip(84, 101376, 24, 1536, 64),  # RTX 5080
}


class Refused(Exception):
    """cuDNN's status, for a descriptor that it will not finalize."""


def first_workspace(architecture: tuple[int, int], call: Convolution) -> int | None:
    """None where cuDNN has no plan."""
    with suppress(Refused):
        return next(workspaces(architecture, call), None)
    return None


def workspaces(architecture: tuple[int, int], call: Convolution) -> Iterator[int]:
    """The bytes of each plan, in the order that PyTorch tries them."""
    card = (REF, _device(architecture))
    with ExitStack() as held:
        graph = (REF, _graph(held, call))
        for mode in ("INSTANT", "FALLBACK"):
            heuristic = ("HEUR_MODE", ENUM[f"HEUR_MODE_{mode}"])
            asked = _make(held, "ENGINEHEUR", OPERATION_GRAPH=graph, MODE=heuristic, DEVICEPROP=card)
            configs = _read(asked, "ENGINEHEUR_RESULTS", REF, [_new(held, "ENGINECFG") for _ in range(64)])
            for config in map(c.c_void_p, configs):
                engine = c.c_void_p(_read(config, "ENGINECFG_ENGINE", REF, [_new(held, "ENGINE")])[0])
                notes = _read(engine, "ENGINE_NUMERICAL_NOTE", "NUMERICAL_NOTE", [0] * 16)
                if ENUM["NUMERICAL_NOTE_DOWN_CONVERT_INPUTS"] in notes:
                    continue
                with suppress(Refused):
                    plan = _make(held, "EXECUTION_PLAN", ENGINE_CONFIG=(REF, config), DEVICEPROP=card)
                    yield _read(plan, "EXECUTION_PLAN_WORKSPACE_SIZE", "INT64", [0])[0]


def _graph(held: ExitStack, call: Convolution) -> c.c_void_p:
    shapes, strides, dilations = [call.input, call.weight, call.output], call.strides, call.dilations
    if len(strides) == 1:  # PyTorch runs it as a 2-D convolution of height 1
        shapes, strides, dilations = [(*each[:2], 1, each[2]) for each in shapes], (1, *strides), (1, *dilations)
    spans = zip(*(shape[2:] for shape in shapes), strides, dilations, strict=True)
    padding = [max(0, (y - 1) * stride + dilation * (size - 1) + 2 - x) // 2 for x, size, y, stride, dilation in spans]
    geometry = {"PRE_PADDINGS": padding, "POST_PADDINGS": padding, "FILTER_STRIDES": strides, "DILATIONS": dilations}
    convolution = _make(
        held,
        "CONVOLUTION",
        COMP_TYPE=("DATA_TYPE", ENUM["DATA_FLOAT"]),
        CONV_MODE=("CONVOLUTION_MODE", 1),
        SPATIAL_DIMS=("INT64", len(strides)),
        **{name: ("INT64", value) for name, value in geometry.items()},
    )
    kind, prefix, names = OPERATIONS[call.direction]
    tensors = ((REF, _tensor(held, uid, shape, call)) for uid, shape in enumerate(shapes))
    operation = _make(
        held,
        f"OPERATION_CONVOLUTION_{kind}",
        f"OPERATION_CONVOLUTION_{prefix}",
        CONV_DESC=(REF, convolution),
        ALPHA=("FLOAT", 1.0),
        BETA=("FLOAT", 0.0),
        **dict(zip(names, tensors, strict=True)),
    )
    return _make(held, "OPERATIONGRAPH", OPS=(REF, operation))


def _tensor(held: ExitStack, uid: int, shape: Shape, call: Convolution) -> c.c_void_p:
    strides, step = [0] * len(shape), 1
    for axis in reversed([0, *range(2, len(shape)), 1] if call.channels_last else range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    dtype = "FLOAT" if call.element_bytes == 4 else "BFLOAT16" if call.bfloat16 else "HALF"
    layout = {"DIMENSIONS": ("INT64", shape), "STRIDES": ("INT64", strides), "BYTE_ALIGNMENT": ("INT64", 32)}
    return _make(held, "TENSOR", UNIQUE_ID=("INT64", uid), DATA_TYPE=("DATA_TYPE", ENUM[f"DATA_{dtype}"]), **layout)


@cache
def _device(architecture: tuple[int, int]) -> c.c_void_p:
    chip, (major, minor) = CHIPS[architecture], architecture
    properties = {
        "deviceVer": 100 * major + 10 * minor, "multiProcessorCount": chip.multiprocessors, "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": chip.shared_bytes,
        "oversizedSharedMemoryPerBlock": 0, "reservedSharedMemoryPerBlock": 1024 * (major >= 8),
        "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": chip.blocks, "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": chip.threads, "l2CacheSize": chip.l2_mib << 20, "totalGlobalMem": 24 << 30,
        "smClockRateKHz": 1700000, "memClockRateKHz": 2000000, "supportCoopLaunch": 1,
        "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535],
        "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0, "driverVer": 13000, "deviceName": "described",
    }  # fmt: skip
    return _make(ExitStack(), "DEVICEPROP", JSON_REPRESENTATION=("CHAR", json.dumps(properties).encode() + b"\0"))


def _new(held: ExitStack, kind: str) -> c.c_void_p:
    made = c.c_void_p()
    LIB.cudnnBackendCreateDescriptor(ENUM[f"BACKEND_{kind}_DESCRIPTOR"], c.byref(made))
    held.callback(LIB.cudnnBackendDestroyDescriptor, made)
    return made


def _make(held: ExitStack, kind: str, prefix: str = "", **attributes: tuple[str, object]) -> c.c_void_p:
    made = _new(held, kind)
    for name, (type_, value) in attributes.items():
        values = list(value) if isinstance(value, list | tuple | bytes) else [value]
        array = (C_TYPES.get(type_, c.c_int) * len(values))(*values)
        attribute = ENUM[f"ATTR_{prefix or kind}_{name}"]
        LIB.cudnnBackendSetAttribute(made, attribute, ENUM[f"TYPE_{type_}"], c.c_int64(len(values)), array)
    if status := LIB.cudnnBackendFinalize(made):
        raise Refused(kind, status)
    return made


def _read(source: c.c_void_p, name: str, type_: str, into: Sequence[object]) -> list[Any]:
    count, array = c.c_int64(), (C_TYPES.get(type_, c.c_int) * len(into))(*into)
    codes = ENUM[f"ATTR_{name}"], ENUM[f"TYPE_{type_}"]
    LIB.cudnnBackendGetAttribute(source, *codes, c.c_int64(len(into)), c.byref(count), array)
    return array[: count.value]
