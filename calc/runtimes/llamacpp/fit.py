"""What llama-server's --fit chooses: a shorter context, and then what to leave on the host (common/fit.cpp)."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from calc.core.units import MIB
from calc.runtimes.llamacpp.buffers import CELLS, Offload

LEFT_FREE = 1024 * MIB
SHORTEST_CONTEXT = 4096


def fitted_context(trained: int, bytes_at: Callable[[int], int], target: int) -> int:
    """It measures the longest and the shortest, and draws a line between the two."""
    if trained <= SHORTEST_CONTEXT or (most := bytes_at(trained)) <= target:
        return trained
    if (least := bytes_at(SHORTEST_CONTEXT)) >= target:
        return SHORTEST_CONTEXT
    return SHORTEST_CONTEXT + (trained - SHORTEST_CONTEXT) * (target - least) // (most - least) // CELLS * CELLS


def fitted_offload(whole: Offload, fits: Callable[[Offload], bool]) -> Offload:
    """Layers go to the card from the last, without their experts. Then experts follow from the first."""
    if fits(whole):
        return whole
    model, blocks = whole.model, len(whole.model.blocks)
    every = range(blocks if model.experts else 0)
    steps: Sequence[Offload] = [
        *(Offload(model, layers, every) for layers in range(model.layers + 1)),
        *(Offload(model, model.layers, every[first:], kept) for first in every for kept in range(3)),
    ]
    return steps[max(bisect_right(steps, False, key=lambda each: not fits(each)) - 1, 0)]
