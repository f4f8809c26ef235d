"""The convolutions whose workspaces are measured one by one."""

from itertools import product
from math import prod

from calc.devices.records import MeasuredConvolution
from calc.units import MIB
from calibrate.messages import Probe

# (kernel, stride, dilation) for each way of grouping the channels
_KERNELS = {
    "dense": ((1, 1, 1), (1, 2, 1), (2, 2, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (7, 1, 1)),
    "grouped": ((1, 1, 1), (3, 1, 1), (3, 2, 1)),
    "depthwise": ((3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1)),
    "stem": ((3, 1, 1), (3, 2, 1), (4, 4, 1), (7, 2, 1), (11, 4, 1), (16, 16, 1)),
}
# (channels, side), as networks trade one for the other
_STAGES = ((16, 224), (64, 112), (256, 28), (1024, 14))
_QUICK_STAGES = ((64, 112), (512, 14))
_IMAGE = (3, 224)
_CHANNELS_PER_GROUP = 8
_LARGEST_TENSOR_BYTES = 256 * MIB
_MOST_MULTIPLICATIONS = 10**11  # some hundredths of a second


def probe_batches(free_bytes: int, quick: bool) -> list[list[Probe]]:
    """One list for each child."""
    tensor_bytes = min(_LARGEST_TENSOR_BYTES, free_bytes // 32)  # leaves room for a workspace many times that
    return [
        [
            probe
            for stage, kernel in product(
                [_IMAGE] if grouping == "stem" else _QUICK_STAGES if quick else _STAGES, kernels
            )
            for probe in _family(grouping, stage, kernel, element_bytes, tensor_bytes)
        ]
        for (grouping, kernels), element_bytes in product(_KERNELS.items(), (4, 2))
    ]


def measured(probe: Probe, workspace_bytes: dict[str, int]) -> MeasuredConvolution:
    return MeasuredConvolution.model_validate(
        dict(zip(("input", "weight", "output"), probe.shapes, strict=True))
        | {
            "groups": probe.groups,
            "strides": (probe.stride,) * 2,
            "dilations": (probe.dilation,) * 2,
            "element_bytes": probe.element_bytes,
            "workspace_bytes": workspace_bytes,
        }
    )


def _family(
    grouping: str, stage: tuple[int, int], kernel: tuple[int, int, int], element_bytes: int, tensor_bytes: int
) -> list[Probe]:
    """Probes of one kind that differ enough to tell the input's, the weight's and the output's shares apart."""
    channels, side = stage
    groups = {"grouped": channels // _CHANNELS_PER_GROUP, "depthwise": channels}.get(grouping, 1)
    widths = {
        "stem": (32, 64, 64 * kernel[1]),
        "depthwise": (channels,),
    }.get(grouping, (channels // 2, channels, channels * (4 if kernel[0] == 1 else 2)))
    family = []
    for outputs in widths:
        one = Probe(1, channels, outputs, side, *kernel, groups, element_bytes)
        image, weight, output = map(prod, one.shapes)
        by_memory = tensor_bytes // (max(image, output) * element_bytes)
        by_time = _MOST_MULTIPLICATIONS // (output * weight // outputs)
        if weight * element_bytes <= tensor_bytes:
            family.append(one._replace(batch=max(1, min(by_memory, by_time, 256))))
    small = [probe._replace(batch=max(1, probe.batch // 8)) for probe in family[len(family) // 2 :][:1]]
    tiny = [probe._replace(batch=1, side=max(7, probe.kernel)) for probe in small]  # where the weight is the largest
    return list(dict.fromkeys(family + small + tiny))
