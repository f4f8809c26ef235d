"""The models equal the real allocators, byte for byte, on seeded random requests."""

from bisect import bisect_right
from itertools import product

import pytest

from calc.allocators.replay import ALLOCATORS
from calc.core.units import GIB, MIB
from tests import drycuda
from tests.allocators import real
from tests.allocators.seeded import events_of, random_requests
from tests.traces import replay

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(("allocator", "expandable"), [("pytorch", False), ("pytorch-expandable", True)])
def test_pytorch(allocator, expandable):
    settings = product((1, 3), (None, 700 * MIB, 401 * MIB), range(6))
    cases = [(random_requests(seed, streams, 90 * MIB), most) for seed, (streams, most, _) in enumerate(settings)]
    measured = drycuda.call(real.pytorch, cases, env={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"})
    replays = [replay(events_of(requests), allocator, capacity) for requests, capacity in cases]
    for found, figures in zip(replays, measured, strict=True):
        assert list(zip(found.allocated, found.reserved, strict=True)) == figures
    assert {found.fits for found in replays} == {True, False}
    assert any(found.fits and found.reserved != sorted(found.reserved) for found in replays), "nothing was released"


@pytest.mark.parametrize(
    ("allocator", "strategy"), [("onnxruntime", "kNextPowerOfTwo"), ("onnxruntime-exact", "kSameAsRequested")]
)
def test_onnxruntime(allocator, strategy):
    settings = product(((30 * MIB, None), (600 * MIB, None), (3 * GIB, None), (100 * MIB, 900 * MIB)), range(4))
    cases = [(random_requests(seed, 1, largest), most) for seed, ((largest, most), _) in enumerate(settings)]
    measured = drycuda.call(real.onnxruntime, strategy, cases)
    for (requests, capacity), (reserved, addresses) in zip(cases, measured, strict=True):
        events = events_of(requests)
        assert replay(events, allocator, capacity).reserved == reserved
        arena, live, placed, regions = ALLOCATORS[allocator](capacity), {}, [], []
        for buffer, allocates, _ in events[: len(reserved)]:
            before = arena.reserved
            if allocates and (block := arena.allocate(buffer.size, 0)):
                live[buffer] = block
                placed.append(block.start)
                if arena.reserved > before:
                    regions.append(block.start)
            elif buffer in live:
                arena.free(live.pop(buffer))
        real_regions = [addresses[placed.index(region)] for region in regions]
        assert within(placed, regions) == within(addresses, real_regions)


def within(addresses, regions):
    """Each address as its region's number and its offset there."""
    return [(number := bisect_right(regions, address) - 1, address - regions[number]) for address in addresses]
