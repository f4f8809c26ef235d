"""cuDNN's workspace for any convolution, without cuDNN. data/scripts/derive_workspaces.py derives the rules.

Tensor cores want channels last, in multiples of 16 bytes. So most engines copy some of the call's tensors into their
workspace, and some also split a long sum into partial results. A `Plan` says how many of each such thing an engine
holds. Which engine cuDNN picks is up to its heuristics, and a decision tree for each architecture imitates those.

For example, 3×3 on 64×64×56×56 in float16 takes the plan `input=1, weight=1, output=1`, which is 51.5 MB, and the
same call on channels-last tensors takes the empty plan.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from operator import mul
from typing import Any, NamedTuple, TypeAlias

from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.devices.kernels.convolution import Convolution
from calc.devices.kernels.shapes import padding

RULES = DATA / "workspaces"
ARCHITECTURES = ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0))  # compute capabilities with rules

# A plan's number, or [trait, threshold, the tree up to that threshold, the tree above it].
Tree: TypeAlias = int | list[Any]


class Plan(NamedTuple):
    """What a workspace holds: how many of each, or from `Plan.units` the bytes of one."""

    input: float = 0
    input_in_fours: float = 0  # with its channels padded to a multiple of 4
    aligned_input: float = 0  # or to one of 16 bytes
    weight: float = 0  # aligned too
    output: float = 0
    aligned_output: float = 0
    sample_gradients: float = 0  # the weight's gradient in float32, for each sample
    patches: float = 0  # the input unfolded, as by im2col
    tiles: float = 0  # MiB of partial sums, whose size follows the card more than the call

    @classmethod
    def units(cls, call: Convolution) -> "Plan":
        x, weight, y = call.tensor_bytes
        inputs, outputs = _packed_channels(call)
        vector = max(16 // call.element_bytes, 1)
        padded_inputs = padding(inputs, vector)
        return cls(
            x,
            x * padding(inputs, 4),
            x * padded_inputs,
            weight * padded_inputs,
            y,
            y * padding(outputs, vector),
            4 * prod(call.weight) * call.input[0],
            x * prod(call.weight[2:]) / prod(call.strides),
            MIB,
        )


def traits(call: Convolution) -> dict[str, float]:
    """What a tree may ask about. Channels are those of one group."""
    inputs, outputs = max(call.weight[1], 1), call.weight[0] // call.groups
    batch, area, pixels = call.input[0], prod(call.weight[2:]), prod(call.output[2:])
    packed_inputs, packed_outputs = _packed_channels(call)
    return {
        "forward": call.direction == "forward",
        "input_gradient": call.direction == "input-gradient",
        "weight_gradient": call.direction == "weight-gradient",
        "element_bytes": call.element_bytes,
        "bfloat16": call.bfloat16,
        "channels_last": call.channels_last,
        "dimensions": len(call.input) - 2,
        "depthwise": call.depthwise,
        "groups": call.groups,
        "inputs": inputs,
        "outputs": outputs,
        "channel_pairs": inputs * outputs,
        "widening": outputs / inputs,
        "batch": batch,
        "kernel_area": area,
        "kernel_width": call.weight[-1],
        "stride": prod(call.strides),
        "reach": area * prod(call.strides),
        "dilation": prod(call.dilations),
        "input_pixels": prod(call.input[2:]),
        "output_pixels": pixels,
        "input_elements": prod(call.input),
        "weight_elements": prod(call.weight),
        "output_elements": prod(call.output),
        # As a matrix product: its rows, the length of its sums, and its work.
        "rows": batch * pixels,
        "depth": inputs * area,
        "rows_per_depth": batch * pixels / (inputs * area),
        "products": prod(call.output) * inputs * area,
        "input_alignment": gcd(packed_inputs, 64),
        "output_alignment": gcd(packed_outputs, 64),
        "alignment": gcd(packed_inputs, packed_outputs, 64),
        "pixel_alignment": gcd(pixels, 16),
        "width_alignment": gcd(call.input[-1], 16),
    }


@dataclass(frozen=True, eq=False)
class WorkspaceRules:
    """Call it with a convolution for the bytes of its workspace."""

    cudnn: str  # the release that they imitate
    plans: Sequence[Sequence[float]]  # each in the order of `Plan`'s fields
    tree: Tree

    def __call__(self, call: Convolution) -> int:
        known, node = traits(call), self.tree
        while not isinstance(node, int):
            trait, threshold, up_to, above = node
            node = up_to if known[trait] <= threshold else above
        return round(sum(map(mul, self.plans[node], Plan.units(call))))


def nearest_architecture(capability: tuple[int, int]) -> tuple[int, int]:
    """The latest one with rules that is no newer, or else the oldest."""
    return max((each for each in ARCHITECTURES if each <= capability), default=ARCHITECTURES[0])


def rules_file(architecture: tuple[int, int]) -> str:
    return "sm_{}{}.json".format(*architecture)


@cache
def shipped_rules(capability: tuple[int, int]) -> WorkspaceRules:
    return WorkspaceRules(**json.loads((RULES / rules_file(nearest_architecture(capability))).read_bytes()))


def _packed_channels(call: Convolution) -> tuple[int, int]:
    """The input and output channels that a kernel reads as one run: a group's, or in a depthwise one all."""
    return (call.input[1], call.output[1]) if call.depthwise else (call.weight[1], call.weight[0] // call.groups)
