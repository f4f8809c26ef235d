"""The models equal the real allocators, byte for byte, on seeded random requests."""

import random
from bisect import bisect_right
from itertools import product

import pytest

from calc.allocators.replay import ALLOCATORS
from calc.core.units import GIB, KIB, MIB
from calc.traces.events import Moment, Part, Phase
from tests import drycuda
from tests.allocators import real
from tests.traces import Buffer, Event, replay

pytestmark = pytest.mark.frameworks

BOUNDARIES = (512, MIB, 2 * MIB, 10 * MIB, 19 * MIB, 20 * MIB, 128 * MIB)


def random_requests(seed, streams, largest, count=400):
    """Sizes repeat and sit on the rules' boundaries, so that ties and edge cases are common."""
    chance = random.Random(seed)
    sizes = [int(largest ** chance.uniform(0.3, 1)) for _ in range(20)]
    sizes += [chance.randint(200 * KIB, largest) for _ in range(10)]
    sizes += [boundary + chance.choice((-512, 0, 0, 1)) or 1 for boundary in BOUNDARIES]
    requests, live = [], []
    for name in range(count):
        if chance.random() < len(live) / (len(live) + 35):
            requests.append((live.pop(chance.randrange(len(live))), None, 0, False))
        else:
            requests.append((name, chance.choice(sizes), chance.randrange(streams), chance.random() < 0.9))
            live.append(name)
    return requests


def events_of(requests):
    buffers = {name: Buffer(size, Part.ACTIVATIONS, *rest) for name, size, *rest in requests if size}
    return [Event(buffers[name], size is not None, Moment(1, Phase.FORWARD)) for name, size, *_ in requests]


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
