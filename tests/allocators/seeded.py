"""Seeded random requests."""

import random

from calc.core.units import KIB, MIB
from calc.traces.events import Moment, Part, Phase
from tests.traces import Buffer, Event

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
