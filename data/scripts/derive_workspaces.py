"""Derive data/workspaces/ from the H200's convolutions and from cuDNN's answers for each architecture.

    python -m data.scripts.derive_workspaces [sm_90.json ...]

See cudnn_plans.py for choosing cuDNN's release. Asked without a device, cuDNN lacks some engines for depthwise and
pointwise convolutions, most of which need no workspace. Where the H200 took one of those, every card is taken to.
"""

import json
import lzma
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache
from math import prod

import numpy as np

from calc.devices import Convolution
from calc.devices.kernels.workspace import ARCHITECTURES, RULES, WorkspaceRules, rules_file
from calc.devices.profiles.profile import parse_profiles
from data.scripts import h200
from data.scripts.cudnn_plans import RELEASE, first_workspace
from data.scripts.plan_tree import Example, Learner

HOPPER = (9, 0)
VARIANTS, LEAF_COST = 30_000, 3.0
HOPPER_VARIANTS, HOPPER_LEAF_COST = 100_000, 1.5  # only here can measurements show that a finer tree pays
ANSWER_WEIGHT = 0.4  # of an answer without a device, beside a measurement
SAME = 0.03  # of the call's tensors: workspaces this close are one engine's
MOST_ELEMENTS = 2**31  # PyTorch splits a larger batch


@cache
def measured() -> list[Example]:
    """Each weighs by its share of its job's largest convolution, since the large ones set the peak."""
    sizes, shares, models = {}, defaultdict[Convolution, float](float), defaultdict[Convolution, set[str]](set)
    for model, calls in h200.convolutions():
        largest = max(sum(call.tensor_bytes) for call in calls)
        for call, sizes[call] in calls.items():
            shares[call] = max(shares[call], sum(call.tensor_bytes) / largest)
            models[call].add(model)
    found = [Example(call, size, shares[call] ** 0.6, frozenset(models[call])) for call, size in sizes.items()]
    probes = parse_profiles(h200.released_profiles())[0].convolutions
    return found + [Example(call, size, 0.3, frozenset({"probes"})) for each in probes for call, size in each.calls()]


@cache
def needs_device(example: Example) -> bool:
    """Whether the card took an engine that cuDNN doesn't offer without one."""
    call = example.call
    if not (call.depthwise or call.pointwise):
        return False
    answer = first_workspace(HOPPER, call)
    return answer is None or abs(answer - example.workspace_bytes) > SAME * sum(call.tensor_bytes)


def examples(architecture: tuple[int, int]) -> Iterator[Example]:
    """The measurements that hold for it, and cuDNN's answers for the measured layers at other sizes."""
    on_hopper, chance = architecture == HOPPER, random.Random(0)
    yield from (each for each in measured() if on_hopper or needs_device(each))
    weights = [each.weight for each in measured()]
    weight = ANSWER_WEIGHT * sum(weights) / len(weights)
    for source in chance.choices(measured(), weights, k=HOPPER_VARIANTS if on_hopper else VARIANTS):
        call = resized(source.call, chance)
        if not (call.depthwise or call.pointwise):
            call = retyped(widened(call, chance), chance)
        if architecture < (8, 0):
            call = call._replace(bfloat16=False)
        if max(prod(call.input), prod(call.output)) >= MOST_ELEMENTS:
            continue
        if not needs_device(source):
            size = first_workspace(architecture, call)
        else:  # only "none" carries over to another size
            size = 0 if source.workspace_bytes < SAME * sum(source.call.tensor_bytes) else None
        if size is not None:
            yield Example(call, size, weight, source.models)


def resized(call: Convolution, chance: random.Random) -> Convolution:
    """At another batch, and often another image size, with the same padding."""
    batch, zoom = round(2 ** chance.uniform(0, 9.5)), chance.choice([1, 1, 2 ** chance.uniform(-1, 1.3)])
    outputs = [max(1, round(each * zoom)) for each in call.output[2:]]
    sides = zip(call.input[2:], call.output[2:], outputs, call.strides, strict=True)
    inputs = [max(1, side + (new - old) * stride) for side, old, new, stride in sides]
    return call._replace(input=(batch, call.input[1], *inputs), output=(batch, call.output[1], *outputs))


def widened(call: Convolution, chance: random.Random) -> Convolution:
    """Often with other channels. An image keeps its own."""
    factor, groups = chance.choice([1] * 5 + [0.5, 0.75, 1.5, 2]), call.groups
    inputs = round(call.weight[1] * chance.choice([factor, factor, 1])) if call.weight[1] > 4 else call.weight[1]
    outputs = groups * max(1, round(call.weight[0] // groups * factor))
    return call._replace(
        input=(call.input[0], groups * inputs, *call.input[2:]),
        weight=(outputs, inputs, *call.weight[2:]),
        output=(call.output[0], outputs, *call.output[2:]),
    )


def retyped(call: Convolution, chance: random.Random) -> Convolution:
    element_bytes, bfloat16 = chance.choice([(4, False), (4, False), (2, False), (2, True)])
    last = len(call.input) > 3 and chance.random() < 0.25
    return call._replace(element_bytes=element_bytes, bfloat16=bfloat16, channels_last=last)


def derive(architecture: tuple[int, int]) -> None:
    known = list(examples(architecture))
    learner, leaf_cost = Learner(known), HOPPER_LEAF_COST if architecture == HOPPER else LEAF_COST

    def rules(used: Sequence[bool]) -> dict[str, object]:
        return asdict(WorkspaceRules(RELEASE, *learner.learn(np.flatnonzero(used), leaf_cost)))

    text = json.dumps(rules([True] * len(known)), separators=(",", ":"))
    (RULES / rules_file(architecture)).write_text(text + "\n", encoding="utf-8")
    print(f"{rules_file(architecture)}: {len(known):,} examples, {len(text):,} bytes")
    if architecture == HOPPER:  # a layer stays in where a model of another fold has it too
        folds = [{h200.fold_of(model) for model in each.models} for each in known]
        left_out = [rules([each != {fold} for each in folds]) for fold in range(h200.FOLDS)]
        h200.LEFT_OUT_RULES.write_bytes(lzma.compress(json.dumps(left_out).encode()))


if __name__ == "__main__":
    for each in ARCHITECTURES:
        if rules_file(each) in sys.argv[1:] or not sys.argv[1:]:
            derive(each)
