"""A template gives what running the code would, or nothing."""

from contextlib import closing
from dataclasses import dataclass
from math import isqrt, prod
from typing import NamedTuple

import pytest

from calc.symbolic import ShapeEnv, without_guards


def template_of(function, hint):
    with closing(ShapeEnv(hint)) as env:
        return env.template(function(*env.arguments))


class Pair(NamedTuple):
    name: str
    shape: tuple


@dataclass
class Holder:
    held: object

    def get(self):
        return self.held


ARITHMETIC = {
    "products": lambda n: prod((n, 3, n)) * 2,
    "rounding up": lambda n: -(-n // 8) * 8 + -n % 3,
    "reflected": lambda n: (100 - n, 100 // n, 100 % n, 2**n, 1 / n),
    "an int and an equal float": lambda n: (n * 1, n * 1.0, n / 2, n**2),
    "bits": lambda n: (n << 2, 1 << n, n >> 1, 99 >> n, n & 6, 6 & n, n | 8, 8 | n),
    "builtins": lambda n: (abs(9 - n), divmod(n, 4), sum([n, n])),
    "without guards": lambda n: without_guards(min, n, 10) + without_guards(isqrt, n),
    "containers": lambda n: {"a": [Pair("x", (n, 1)), Holder((n + 1,))], "b": None},
    "no symbol": lambda n: [1, "two"],
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_holds_at_every_size(name):
    function = ARITHMETIC[name]
    template = template_of(function, 7)
    assert repr(template.as_recorded) == repr(function(7))
    assert [repr(template.at(n)) for n in range(1, 40)] == [repr(function(n)) for n in range(1, 40)]


STEERED = {
    "a branch": (lambda n: n + 1 if n > 4 else 0, range(5, 12)),
    "a reflected comparison": (lambda n: [9 >= n], range(10)),  # noqa: SIM300
    "truth": (lambda n: n % 3 or -1, [1, 2, 4, 5, 7, 8, 10, 11]),
    "max": (lambda n: max(n, 6), range(6, 12)),
    "equal shapes": (lambda n: [(n, 2) == (3, 2)], [0, 1, 2, *range(4, 12)]),
    "a checked divisor": (lambda n: 20 // n if n else 0, range(1, 12)),
    "a loop": (lambda n: [n * each for each in range(n // 2)], [6, 7]),
    "a repeated list": (lambda n: [0] * n, [7]),
    "text": (lambda n: f"{n // 4:,} {(n // 2,)}", [6, 7]),
    "rounding": (lambda n: round(n / 3) + int(n / 4), [5, 6, 7]),
}


@pytest.mark.parametrize("name", STEERED)
def test_a_template_serves_just_the_sizes_that_take_its_path(name):
    function, served = STEERED[name]
    template = template_of(function, 7)
    assert [template.at(n) for n in range(12)] == [function(n) if n in served else None for n in range(12)]


def test_a_guard_on_a_number_specialises_and_one_on_a_comparison_does_not():
    assert template_of(lambda n: [0] * n, 7).is_specialised
    assert not template_of(lambda n: max(n, 6), 7).is_specialised


def test_a_bound_method_is_bound_to_the_new_values():
    assert template_of(lambda n: Holder(2 * n).get, 7).at(10)() == 20


def test_values_that_were_dropped_are_not_mistaken_for_new_ones_at_their_address():
    with closing(ShapeEnv(7)) as env:
        (n,) = env.arguments
        template = env.template([env.lifted([n + each]) for each in range(50)])
    assert template.at(0) == [[each] for each in range(50)]


def test_a_symbol_that_escapes_fails_rather_than_give_a_stale_number():
    hidden = template_of(lambda n: lambda: n + 1, 7).at(10)
    with pytest.raises(AttributeError):
        hidden()
