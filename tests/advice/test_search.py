"""The search alone, on made-up curves with the allocator's kind of noise."""

import random

import pytest

from calc.advice.searches.search import Search, Trial


def curve(seed, answer, power=1):
    chance = random.Random(seed)
    fixed, plateau, slack = chance.uniform(0.01, 0.7), chance.uniform(0, 0.9), chance.uniform(0.01, 0.2)

    def attempt(size):
        luck = random.Random(f"{seed} {size}").random()
        least = max(plateau, fixed + (1 - fixed) * (size / answer) ** power)
        return Trial(least * (1 + slack * (0.2 + 0.3 * luck)) <= 1, least, least * (1 + slack * (0.5 + 0.5 * luck)))

    return attempt


@pytest.mark.parametrize("answer", [1, 3, 40, 1200, 30_000])
@pytest.mark.parametrize("power", [1, 2])
def test_the_answer_fits_and_the_next_does_not_within_twenty_trials(answer, power):
    for seed in range(40):
        attempt = curve(seed, answer, power)
        search = Search(attempt, start=[1, 32, 5000][seed % 3], most=2**31 - 1, power=power)
        found = search.run()
        assert not found or attempt(found).fits
        assert not attempt(found + 1).fits
        assert len(search.trials) <= 20


@pytest.mark.parametrize("answer", [37, 350, 5400, 21_845])
def test_a_curve_that_jumps_at_the_boundary_costs_no_more(answer):
    def attempt(size):
        load = size / answer * (0.8 if size <= answer else 2.1)
        return Trial(size <= answer, load, load * 1.1)

    search = Search(attempt, start=1, most=2**31 - 1)
    assert search.run() == answer
    assert len(search.trials) <= 20


def test_a_misleading_curve_still_ends():
    search = Search(lambda size: Trial(size <= 777_777, 0.5, 0.6), start=1, most=2**31 - 1)
    assert search.run() == 777_777
    assert len(search.trials) < 100


@pytest.mark.parametrize("positions", [77, 512, 514, 4096])
def test_it_stops_where_the_model_does(positions):
    search = Search(lambda size: curve(1, 10**6)(size) if size <= positions else None, start=64, most=2**31 - 1)
    assert search.run() == positions
    assert not search.ended_by_memory


@pytest.mark.parametrize(("answer", "found"), [(20, 0), (100, 100)])
def test_it_steps_over_sizes_too_small_to_run(answer, found):
    def attempt(size):
        return Trial(size <= answer, size / answer, size / answer) if size >= 75 else None

    assert Search(attempt, start=299, most=10**6).run() == found


def test_a_good_guess_needs_two_trials():
    search = Search(lambda size: Trial(size <= 1000, size / 1000, size / 900), start=1, most=10**6, tolerance=0.02)
    assert search.run_from(995, {}) == 995
    assert len(search.trials) == 2
