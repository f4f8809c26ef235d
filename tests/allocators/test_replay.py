import gc

import pytest

from calc import Scenario
from calc.allocators import tensorflow
from calc.allocators.allocator import Allocator
from calc.allocators.pool import Block
from calc.allocators.pytorch import CachingAllocator
from calc.allocators.replay import ALLOCATORS, Replays
from calc.core.gc_pause import gc_paused
from calc.core.units import GIB, MIB
from calc.devices import Convolution
from calc.devices.hardware import Hardware
from calc.graph import example
from calc.scenario import CHOICES
from calc.traces.events import Moment, Part, Phase
from tests.allocators.seeded import events_of, random_requests
from tests.traces import Buffer, Event, recorded, replay, trace_of

NOW = Moment(1, Phase.FORWARD)


def buffers(*mib, **settings):
    return [Buffer(size * MIB, Part.ACTIVATIONS, **settings) for size in mib]


def take(*these):
    return [Event(buffer, True, NOW) for buffer in these]


def drop(*these):
    return [Event(buffer, False, NOW) for buffer in these]


def reserved_mib(events, allocator, capacity=None):
    return [size // MIB for size in replay(events, allocator, capacity).reserved]


def test_every_choice_has_an_allocator():
    assert set(ALLOCATORS) == {*CHOICES["allocator"], "host"}


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_buffer_may_come_again_once_it_is_freed(allocator):
    step = take(*(both := buffers(3, 40))) + drop(*both)
    found = replay(step * 3, allocator)
    assert found.allocated[4:8] == found.allocated[8:]
    assert found.allocated[-1] == 0


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_the_lists_end_before_what_does_not_fit(allocator):
    found = replay(take(*buffers(30, 100, 1)), allocator, 100 * MIB)
    assert (found.fits, len(found.allocated), len(found.reserved)) == (False, 1, 1)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_workspace_that_does_not_fit_is_skipped(allocator):
    workspace = buffers(100, optional=True)
    found = replay(take(*buffers(32), *workspace) + drop(*workspace), allocator, 100 * MIB)
    assert (found.fits, found.allocated) == (True, [32 * MIB] * 3)


@pytest.mark.parametrize("allocator", ["pytorch", "pytorch-expandable"])
def test_the_smaller_plan_is_kept_for_that_shape_once_there_is_room_again(allocator):
    call = Convolution("forward", (1, 8, 8, 8), (8, 8, 3, 3), (1, 8, 8, 8), 1, (1, 1), (1, 1), 4)
    calls = call, call, call._replace(direction="input-gradient")
    first, again, other = (Buffer(0, Part.TEMPORARIES, optional=True, workspace=each) for each in calls)
    tensor = buffers(60)
    events = take(*tensor, first) + drop(first, *tensor) + take(again) + drop(again) + take(other)
    found = Replays(recorded(events).requests(lambda _: 60 * MIB), allocator).under(100 * MIB)
    assert [size // MIB for size in found.allocated] == [60, 60, 60, 0, 0, 0, 60]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_sizes_far_beyond_any_card(allocator):
    assert replay(take(*buffers(2**80, 2**80)), allocator).allocated[-1] == 2**101


@pytest.mark.parametrize("allocator", ALLOCATORS)
@pytest.mark.parametrize("capacity", [None, 100 * MIB])
def test_a_replay_leaves_no_block_to_the_garbage_collector(allocator, capacity):
    """A plan replays hundreds of times with the collector paused."""

    def blocks():
        return sum(type(each) is Block for each in gc.get_objects())

    freed = buffers(1, 3, 60)
    with gc_paused():
        before = blocks()
        replay(take(*freed, *buffers(1, 3, stream=1)) + drop(*freed) + take(*buffers(70, 70)), allocator, capacity)
        assert blocks() == before


@pytest.mark.parametrize("allocator", ["pytorch", "pytorch-expandable"])
@pytest.mark.parametrize("capacity", [None, 150 * MIB, 400 * MIB])
def test_the_written_out_loop_equals_the_plain_one(allocator, capacity, monkeypatch):
    def replayed():
        histories = (replay(events_of(random_requests(seed, 2, 90 * MIB)), allocator, capacity) for seed in range(10))
        return [(each.fits, each.allocated, each.reserved) for each in histories]

    written_out = replayed()
    monkeypatch.setattr(CachingAllocator, "run", Allocator.run)
    monkeypatch.setattr(CachingAllocator, "give_up", Allocator.give_up)
    assert written_out == replayed()


def test_the_host_only_sums():
    odd = Buffer(1001, Part.WEIGHTS)
    found = replay(take(odd, Buffer(7, Part.WEIGHTS)) + drop(odd), "host")
    assert found.allocated == found.reserved == [1001, 1008, 7]


def test_only_onnxruntime_stops_doubling_at_a_gibibyte():
    events = take(*buffers(1024, 1024, 1024))
    assert reserved_mib(events, "onnxruntime") == [1024, 2048, 3072]
    assert reserved_mib(events, "tensorflow") == [1024, 2048, 4096]


def test_tensorflow_releases_free_regions_before_it_fails_and_onnxruntime_does_not():
    first = buffers(60)
    events = take(*first) + drop(*first) + take(*buffers(90))
    assert reserved_mib(events, "tensorflow", 100 * MIB) == [64, 64, 100]
    assert not replay(events, "onnxruntime", 100 * MIB).fits


@pytest.mark.parametrize(
    ("free", "major", "left_mib"), [(GIB, 8, 225), (8 * GIB, 5, 500), (8 * GIB, 7, 1050), (8 * GIB, 12, 1800)]
)
def test_what_tensorflow_takes_by_default(free, major, left_mib):
    assert tensorflow.memory_limit(free, major) == free - left_mib * MIB


def test_tensorflow_is_marked_as_a_guess_and_its_default_explained():
    approximate, default = tensorflow.notes(14 * GIB)
    assert approximate.guess
    assert "14" in default.text


def test_a_replay_is_shared_only_by_capacities_that_would_give_the_same():
    requests = (
        trace_of(example("resnet18"), Scenario(mode="train", batch=8), Hardware()).devices[0].requests(lambda _: MIB)
    )
    shared = Replays(requests, "pytorch")
    histories = {capacity: shared.under(capacity) for capacity in range(250 * MIB, 520 * MIB, 3 * MIB)}
    for capacity, history in histories.items():
        alone = Replays(requests, "pytorch").under(capacity)
        assert (history.fits, history.levels, history.allocated) == (alone.fits, alone.levels, alone.allocated)
    assert {history.fits for history in histories.values()} == {False, True}
    assert len(set(histories.values())) < len(histories) / 2
