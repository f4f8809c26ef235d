"""The convolutions and recurrent layers whose workspaces are measured one by one."""

from itertools import product
from math import prod
from typing import NamedTuple

from calc.core.units import MIB
from calc.devices.profiles.records import MeasuredConvolution
from calibrate.messages import Probe, RecurrentProbe

Kernel = tuple[int, int, int]  # size, stride, dilation
Stage = tuple[int, int]  # channels and side, as networks trade one for the other


class Group(NamedTuple):
    """Each of its kernels is probed at each of its stages."""

    grouping: str
    kernels: tuple[Kernel, ...]
    stages: tuple[Stage, ...]
    quick_stages: tuple[Stage, ...]
    dimensions: int = 2
    channels_last: bool = False
    transposed: bool = False


_PLANES = ((16, 224), (64, 112), (256, 28), (1024, 14)), ((64, 112), (512, 14))
_IMAGE = ((3, 224),), ((3, 224),)
_SIGNALS = ((64, 8192), (512, 1024)), ((256, 2048),)
_VOLUMES = ((32, 64), (256, 12)), ((64, 32),)
_GROUPS = (
    Group("dense", ((1, 1, 1), (1, 2, 1), (2, 2, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (7, 1, 1)), *_PLANES),
    Group("grouped", ((1, 1, 1), (3, 1, 1), (3, 2, 1)), *_PLANES),
    Group("depthwise", ((3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1)), *_PLANES),
    Group("stem", ((3, 1, 1), (3, 2, 1), (4, 4, 1), (7, 2, 1), (11, 4, 1), (16, 16, 1)), *_IMAGE),
    Group("dense", ((2, 2, 1), (4, 2, 1)), *_PLANES, transposed=True),
    Group("dense", ((1, 1, 1), (3, 1, 1), (3, 2, 1)), *_PLANES, channels_last=True),
    Group("grouped", ((3, 1, 1),), *_PLANES, channels_last=True),
    Group("depthwise", ((3, 1, 1), (7, 1, 1)), *_PLANES, channels_last=True),
    Group("stem", ((7, 2, 1),), *_IMAGE, channels_last=True),
    Group("dense", ((1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 3), (7, 1, 1)), *_SIGNALS, dimensions=1),
    Group("dense", ((16, 8, 1),), *_SIGNALS, dimensions=1, transposed=True),
    Group("dense", ((1, 1, 1), (3, 1, 1), (3, 2, 1)), *_VOLUMES, dimensions=3),
    Group("stem", ((3, 1, 1),), ((1, 96),), ((1, 96),), dimensions=3),
    Group("dense", ((2, 2, 1),), *_VOLUMES, dimensions=3, transposed=True),
    Group("dense", ((1, 1, 1), (3, 1, 1)), *_VOLUMES, dimensions=3, channels_last=True),
)
_RECURRENT_SIZES = ((256, 512), (512, 256), (128, 1024))  # steps and hidden units
_ELEMENT_BYTES = (4, 2)
_CHANNELS_PER_GROUP = 8
_PROBES_PER_CHILD = 100
_LARGEST_TENSOR_BYTES = 256 * MIB
_MOST_MULTIPLICATIONS = 10**11  # some hundredths of a second


def probe_batches(free_bytes: int, quick: bool) -> list[list[Probe]]:
    """One list for each child."""
    probes = [
        probe
        for group, element_bytes in product(_GROUPS, _ELEMENT_BYTES)
        for stage, kernel in product(group.quick_stages if quick else group.stages, group.kernels)
        for probe in _family(group, stage, kernel, element_bytes, _tensor_bytes(free_bytes))
    ]
    return [probes[start : start + _PROBES_PER_CHILD] for start in range(0, len(probes), _PROBES_PER_CHILD)]


def recurrent_batches(free_bytes: int, quick: bool) -> list[list[RecurrentProbe]]:
    """One list for each child. The outputs are large, so that what grows with them outweighs what doesn't."""
    values = _tensor_bytes(free_bytes) // 16
    return [
        [
            RecurrentProbe(cell, steps, max(1, values // (steps * hidden)), hidden, hidden, element_bytes)
            for (steps, hidden), element_bytes in product(_RECURRENT_SIZES[: 1 if quick else None], _ELEMENT_BYTES)
        ]
        for cell in ("LSTM", "GRU")
    ]


def measured(probe: Probe, workspace_bytes: dict[str, int]) -> MeasuredConvolution:
    return MeasuredConvolution.model_validate(
        dict(zip(("input", "weight", "output"), probe.shapes, strict=True))
        | {
            "groups": probe.groups,
            "strides": (probe.stride,) * probe.dimensions,
            "dilations": (probe.dilation,) * probe.dimensions,
            "element_bytes": probe.element_bytes,
            "channels_last": probe.channels_last,
            "workspace_bytes": workspace_bytes,
        }
    )


def _tensor_bytes(free_bytes: int) -> int:
    return min(_LARGEST_TENSOR_BYTES, free_bytes // 32)  # leaves room for a workspace many times that


def _family(group: Group, stage: Stage, kernel: Kernel, element_bytes: int, tensor_bytes: int) -> list[Probe]:
    """Probes of one kind that differ enough to tell the input's, the weight's and the output's shares apart."""
    channels, side = stage
    groups = {"grouped": channels // _CHANNELS_PER_GROUP, "depthwise": channels}.get(group.grouping, 1)
    widths = {
        "stem": (16, 32, 64 * kernel[1]),
        "depthwise": (channels,),
    }.get(group.grouping, (channels // 2, channels, channels * (4 if kernel[0] == 1 else 2)))
    form = group.dimensions, group.channels_last, group.transposed
    family = []
    for outputs in widths:
        one = Probe(1, channels, outputs, side, *kernel, groups, element_bytes, *form)
        while one.side > 8 and max(map(prod, one.shapes[::2])) * element_bytes > tensor_bytes:
            one = one._replace(side=one.side // 2)
        image, weight, output = map(prod, one.shapes)
        by_memory = tensor_bytes // (max(image, output) * element_bytes)
        by_time = _MOST_MULTIPLICATIONS // (output * weight // outputs)
        if weight * element_bytes <= tensor_bytes:
            family.append(one._replace(batch=max(1, min(by_memory, by_time, 256))))
    small = [probe._replace(batch=max(1, probe.batch // 8)) for probe in family[len(family) // 2 :][:1]]
    least_side = 4 * kernel[1] if group.transposed else max(7, kernel[0])  # the stride has to divide a transposed one's
    tiny = [probe._replace(batch=1, side=least_side) for probe in small]  # where the weight is the largest
    return list(dict.fromkeys(family + small + tiny))
