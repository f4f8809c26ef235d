"""A finished network. Its architecture holds no sizes, so one serves every batch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from calc.core.dtypes import FLOAT32, DType
from calc.network.architecture import Architecture
from calc.network.blocks import loop_bodies, marked_blocks, named_blocks, repeated_blocks
from calc.network.calls import invocations
from calc.network.draft import Draft
from calc.network.lifetimes import releases
from calc.network.repeats import RepeatedBlocks, find_repeated_blocks
from calc.network.shapes import Shapes
from calc.scenario import Scenario


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    repeated_blocks: RepeatedBlocks | None  # the same without most of its repeated blocks, where it has many
    shapes: Shapes
    at_sizes: Callable[[Scenario], Shapes]  # for a loop that changes sizes between passes
    worst_case: bool  # whether each guess is taken the way that needs more memory


def finish(draft: Draft) -> tuple[Architecture, RepeatedBlocks | None]:
    running = invocations(draft.layers)
    named = named_blocks(draft, running)
    checkpointed = draft.checkpointed()
    architecture = Architecture(
        layers=tuple(draft.layers),
        state_dict={name: draft.state_dict[name] for name in draft.stored_in_use()},
        outputs=draft.outputs,
        releases=tuple(map(tuple, releases(draft, running))),
        blocks=tuple(checkpointed or marked_blocks(draft, running) or repeated_blocks(draft, named)),
        named_blocks=tuple(named),
        loop_bodies=loop_bodies(draft),
        stand_ins=draft.stand_ins,
        float_type=_float_type(draft),
        scores=draft.scores,
        loss=draft.loss,
        notes=tuple(draft.notes),
        assumptions=tuple(draft.assumptions.readings),
        held=frozenset(name for name in draft.outputs if draft.original(name) in draft.held),
        knows_lifetimes=draft.knows_lifetimes,
        checkpoints_itself=bool(checkpointed),
        pretrained=draft.pretrained,
        prequantised=draft.prequantised,
    )
    return architecture, find_repeated_blocks(architecture, draft.shapes)


def _float_type(draft: Draft) -> DType:
    """The type of most of the floating-point weights, or else of the inputs."""
    elements: Counter[DType] = Counter()
    for each in draft.state_dict.values():
        elements[each.dtype] += prod(each.shape)
    elements.update(draft.shapes.tensors[name].dtype for name in draft.shapes.inputs)
    return next((dtype for dtype, _ in elements.most_common() if dtype.floating and dtype.bits >= 16), FLOAT32)
