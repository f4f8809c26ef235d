"""Try each change on a job, and rank those that help."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import product
from math import inf
from operator import or_
from typing import NamedTuple, TypeVar

from calc.advice.estimator import Beside, Estimator, Progress, estimate_beside, no_progress, with_sizes
from calc.core.errors import Error
from calc.core.text import in_a_row
from calc.core.units import format_amount, format_bytes
from calc.engine.evaluation import Probe
from calc.engine.result import Estimate, Verdict
from calc.network.model import Model
from calc.runtimes.change import Change, Harm, Settings, Snippet, combined_code, filled
from calc.runtimes.registry import runtime_for
from calc.scenario import Scenario

_WORTH_SAYING = 0.02  # of the process: a smaller saving is listed only if it changes the verdict
_SAME_TIME = 0.04  # of the time: the estimates can't tell smaller differences apart
_VERDICTS = (*Verdict, None)  # the best first

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Remedy:
    title: str
    cost: str
    code: str
    scenario: Scenario  # with the change made
    saved_bytes: int
    process_bytes: int
    verdict: Verdict | None
    fits: bool | None
    step_seconds: float | None = None
    slowdown: float | None = None  # the time for each sample, as a multiple of what it was


@dataclass(frozen=True)
class Remedies:
    ranked: tuple[Remedy, ...]  # those that fit, then the tight, mildest and fastest first; then the others, by saving
    sentence: str
    code: str = ""  # of the job as it stands, where its whole program is known
    hints: tuple[str, ...] = ()  # changes that can't be simulated


class _Step(NamedTuple):
    change: Change
    settings: Settings  # the option that is taken
    place: int  # among the changes, mildest first


def _trouble(result: Estimate) -> tuple[int, bool]:
    """The less the better. A server may start, though it runs too few requests."""
    return _VERDICTS.index(result.verdict), bool(result.server and not result.server.starts)


def _is_as_good(result: Estimate, other: Estimate) -> bool:
    return result.needed_bytes <= (1 + _WORTH_SAYING) * other.needed_bytes and (result.fits or not other.fits)


def remedies(
    model: Model, scenario: Scenario, beside: Beside = (), progress: Progress = no_progress, most: int | None = None
) -> Remedies:
    """Every saving is the difference between two estimates. For a job that fits, each change's gentlest form.

    With `most`, only so many of the best are ranked, and a change that could not be among them is not tried.
    """
    now = with_sizes(model, estimate_beside(model, scenario, beside))
    runtime = runtime_for(model, scenario)
    changes = [each for each in runtime.changes(model, now) if each.options]
    steps = [_Step(change, change.options[0], place) for place, change in enumerate(changes)]
    found: list[list[_Step]] = []
    trials = _Trials(model, scenario, beside, now, lambda: progress(min(len(found), len(steps)), len(steps) + 1))

    def at_best(step: _Step) -> tuple[float, ...]:
        return trials.rank_as([step], Verdict.FITS, slowdown=0)

    for step in sorted(steps, key=at_best):
        if most is None or sum(trials.helps(each) and trials.rank(each) < at_best(step) for each in found) < most:
            found.append(trials.gentlest([step], step) if trials.short else [step])
    combined, least = trials.combination_either_way(steps) if trials.short else ([], None)
    found += [combined, *trials.variants(combined, steps)] if len(combined) > 1 else []
    if model.from_config and any(step.change.harm == Harm.HARDWARE for step in combined):  # most have one card
        alone, _ = trials.combination_either_way([step for step in steps if step.change.harm != Harm.HARDWARE])
        found += [alone] if len(alone) > 1 else []

    ranked = tuple(map(trials.remedy, sorted(filter(trials.helps, found), key=trials.rank)[:most]))
    progress(len(steps) + 1, len(steps) + 1)
    hints = tuple(runtime.hints(model, now))
    return Remedies(ranked, _sentence(now, ranked, least, bool(hints)), trials.program(), hints)


class _Trials:
    def __init__(self, model: Model, scenario: Scenario, beside: Beside, now: Estimate, tick: Callable[[], None]):
        """`tick` is called before each simulation, so that a caller can give up between any two."""
        self._model, self._now, self._asked = model, now, model.with_adapter(scenario)
        self.short = now.verdict in (Verdict.TIGHT, Verdict.DOES_NOT_FIT)

        estimator = Estimator(model, beside)

        def outcome_of(changed: Scenario) -> Estimate:
            tick()
            return estimator.for_verdict(changed)

        def least_of(changed: Scenario) -> Probe:
            tick()
            return estimator.probe(changed)._replace(fits=bool)  # without its replays

        self._outcome_of, self._least_of = cache(outcome_of), cache(least_of)

    def outcome(self, steps: Sequence[_Step]) -> Estimate | None:
        return self._ask(self._outcome_of, steps)

    def _ask(self, question: Callable[[Scenario], Answer], steps: Sequence[_Step]) -> Answer | None:
        """None where the model doesn't allow the changes, or they don't go together."""
        try:
            return question(self._changed(steps))
        except Error:
            return None

    def _changed(self, steps: Sequence[_Step]) -> Scenario:
        return Scenario(**reduce(or_, (step.settings for step in steps), self._asked.settings()))

    def may_fit(self, steps: Sequence[_Step], verdict: Verdict | None = Verdict.TIGHT) -> bool:
        least = self._ask(self._least_of, steps)
        return least is not None and least.may_reach(verdict)

    def reaches(self, steps: Sequence[_Step], verdict: Verdict | None) -> bool:
        outcome = self.outcome(steps) if self.may_fit(steps, verdict) else None
        return outcome is not None and _VERDICTS.index(outcome.verdict) <= _VERDICTS.index(verdict)

    def helps(self, steps: Sequence[_Step]) -> bool:
        least, now = self._ask(self._least_of, steps), self._now
        enough = (1 - _WORTH_SAYING) * now.needed_bytes
        if least is None or (least.least_bytes > enough and not now.server and (least.overflows or not self.short)):
            return False  # its tensors alone settle it, which takes no replay
        outcome = self.outcome(steps)
        if outcome is None or (outcome.needed_bytes > now.needed_bytes and not now.server):  # a refusal may be lifted
            return False
        if _trouble(outcome) != _trouble(now):
            return _trouble(outcome) < _trouble(now)  # perhaps by narrowing the range
        return outcome.needed_bytes <= enough

    def rank(self, steps: Sequence[_Step]) -> tuple[float, ...]:
        """The less the better."""
        outcome = self.outcome(steps)
        assert outcome
        if outcome.fits is False:
            return 1, outcome.needed_bytes
        return self.rank_as(steps, outcome.verdict, self.slowdown(steps))

    def rank_as(self, steps: Sequence[_Step], verdict: Verdict | None, slowdown: float | None) -> tuple[float, ...]:
        """Of changes that fit."""
        harshest = max(steps, key=lambda step: step.place)
        harm = harshest.change.harm
        # Changes to the results or to the job are not equally mild: int4 may be faster than int8, but loses more.
        speed = round(slowdown / _SAME_TIME) if slowdown is not None and harm in (Harm.SPEED, Harm.HARDWARE) else inf
        more_cards = self._model.from_config and any(step.change.harm == Harm.HARDWARE for step in steps)
        costly = sum(1 if step.change.harm else -1 for step in steps)
        return 0, verdict == Verdict.TIGHT, more_cards, harm, speed, harshest.place, costly

    def gentlest(self, steps: list[_Step], step: _Step) -> list[_Step]:
        """With `step` taken no further than it must be to get the verdict that its furthest form gets."""

        def taking(settings: Settings) -> list[_Step]:
            return [each._replace(settings=settings) if each is step else each for each in steps]

        options = [*map(taking, step.change.options)]
        first = options[0]
        for each in options[:2]:  # one of these is usually enough
            if self.reaches(each, Verdict.FITS):
                return each
        while options and self._ask(self._least_of, options[-1]) is None:
            options.pop()
        if not options or not self.may_fit(options[-1]):
            return first
        options = options[bisect_left(options, True, hi=len(options) - 1, key=self.may_fit) :]
        if self.reaches(options[0], Verdict.FITS):
            return options[0]
        furthest = self.outcome(options[-1])
        if furthest is None or not furthest.fits:
            return first
        enough = bisect_left(options, True, hi=len(options) - 1, key=lambda each: self.reaches(each, furthest.verdict))
        return options[enough]

    def combination(self, steps: Sequence[_Step]) -> tuple[list[_Step], Estimate | None]:
        """Add changes, mildest first, until the job fits. Then drop or soften each that it can do without.

        Where it never fits there are no steps, and the outcome is the least that it can be brought to.
        """
        chosen: list[_Step] = []
        best, least = None, self._least_of(self._asked)
        for step in steps:
            if best and best.verdict == Verdict.FITS:
                break
            are_of_no_use = not (best and best.fits) and all(each.change.harm for each in chosen)
            if are_of_no_use and self.reaches(alone := self.gentlest([step], step), Verdict.FITS):
                return alone, self.outcome(alone)  # the others would only be dropped again
            furthest = step._replace(settings=step.change.options[-1])
            more = [*(each for each in chosen if each.settings.keys().isdisjoint(furthest.settings)), furthest]
            probed = self._ask(self._least_of, more)
            # One that saves nothing yet is kept, for it may once the peak has moved.
            if probed and probed.least_bytes <= (1 + _WORTH_SAYING) * least.least_bytes:
                outcome = None if probed.overflows else self.outcome(more)
                if not best or (outcome and _is_as_good(outcome, best)):
                    chosen, best, least = more, outcome, probed
        if best is None or not best.fits:
            return [], self.outcome(chosen)
        return self._softened(chosen, best.verdict), best

    def _softened(self, chosen: list[_Step], verdict: Verdict | None) -> list[_Step]:
        for step in chosen[::-1]:
            fewer = [each for each in chosen if each is not step]
            is_free = step.change.harm == Harm.NONE and self.helps([step])  # it lets the others be gentler
            if fewer and not is_free and self.reaches(fewer, verdict):
                chosen = fewer
        for step in chosen[::-1]:
            chosen = self.gentlest(chosen, step)
        return chosen

    def variants(self, chosen: list[_Step], steps: Sequence[_Step]) -> Iterator[list[_Step]]:
        """With a rival in place of one of its changes, as 4-bit weights for fp8, where that still needs the others."""
        for old, rival in product(chosen, steps):
            if rival.change is not old.change and rival.settings.keys() == old.settings.keys():
                variant = [rival if each is old else each for each in chosen]
                if self.reaches(variant, Verdict.FITS) and len(variant := self._softened(variant, Verdict.FITS)) > 1:
                    yield variant

    def combination_either_way(self, steps: Sequence[_Step]) -> tuple[list[_Step], Estimate | None]:
        """Until one fits with room, a change that can overshoot is left out, and then taken the other way."""
        chosen, least = self.combination(steps)
        two_way = next((step for step in steps if step.change.fallback), None)
        if two_way is None or (chosen and self.reaches(chosen, Verdict.FITS)):
            return chosen, least
        others = [step for step in steps if step is not two_way]
        back = two_way._replace(change=replace(two_way.change, options=two_way.change.fallback))
        found = [each for each in (chosen, self.combination(others)[0], self.combination([back, *others])[0]) if each]
        return min(found, key=lambda each: not self.reaches(each, Verdict.FITS), default=[]), least

    def slowdown(self, steps: Sequence[_Step]) -> float | None:
        outcome, before = self.outcome(steps), self._now.timing
        if not (before and outcome and (after := outcome.timing) and all(step.change.timed for step in steps)):
            return None
        return after.seconds / (after.samples or 1) / (before.seconds / (before.samples or 1))

    def program(self) -> str:
        return combined_code(self._statements(self._asked), self._asked)

    def _statements(self, job: Scenario) -> Iterable[Snippet]:
        return runtime_for(self._model, job).statements(self._model, job)

    def _rewritten(self, job: Scenario) -> list[Snippet]:
        """A change can reach statements beside its own: fp16 is both how a model loads and how it trains."""
        before = {each.written_for(self._asked) for each in self._statements(self._asked)}
        return [each for each in self._statements(job) if each.written_for(job) not in before]

    def remedy(self, steps: Sequence[_Step]) -> Remedy:
        outcome = self.outcome(steps)
        assert outcome
        job = self._changed(steps)
        titles = [filled(step.change.title, job) for step in steps]
        titles[1:] = [title[0].lower() + title[1:] for title in titles[1:]]
        costs = [filled(step.change.cost, job) for step in steps if step.change.cost]
        slowdown = self.slowdown(steps)
        guessed = any(note.guess for timing in (self._now.timing, outcome.timing) if timing for note in timing.notes)
        in_time = [f"{_in_time(slowdown)}{' (a guess)' * guessed}."] if slowdown else []
        return Remedy(
            title=in_a_row(titles),
            cost=" ".join([*in_time, *(costs or ["The results stay the same."])]),
            code=combined_code([*(step.change.code for step in steps), *self._rewritten(job)], job),
            scenario=job,
            saved_bytes=self._now.needed_bytes - outcome.needed_bytes,
            process_bytes=outcome.needed_bytes,
            verdict=outcome.verdict,
            fits=outcome.fits,
            step_seconds=outcome.timing.seconds if slowdown and outcome.timing else None,
            slowdown=slowdown,
        )


def _in_time(slowdown: float) -> str:
    if abs(slowdown - 1) < _SAME_TIME / 2:
        return "It takes about as long"
    if slowdown > 2:
        return f"A sample takes about {format_amount(slowdown)} times as long"
    return f"A sample takes about {abs(slowdown - 1):.0%} {'more' if slowdown > 1 else 'less'} time"


def _sentence(now: Estimate, ranked: Sequence[Remedy], least: Estimate | None, has_hints: bool) -> str:
    best = ranked[0] if ranked else None
    if now.fits is False and not (best and best.fits):
        needed = min((least or now).needed_bytes, now.needed_bytes, *(each.process_bytes for each in ranked))
        if now.server and needed <= (now.capacity_bytes or 0):  # its own margin or a format is in the way
            return "Nothing here makes it fit. It takes another card."
        size = format_bytes(needed)
        if has_hints:
            return f"Nothing that can be simulated makes it fit: it still needs {size}. Change the program."
        return f"Nothing here makes it fit: with every change at once it still needs {size}. It takes a larger card."
    if best is None:
        return "No change saves enough to be worth making."
    change = best.title[0].lower() + best.title[1:]
    if now.fits is False:
        return f"The mildest way to make it fit{', though tightly' * (best.verdict == Verdict.TIGHT)}: {change}."
    if now.verdict == Verdict.TIGHT and best.verdict == Verdict.FITS:
        return f"The mildest way to leave enough room: {change}."
    return "These changes would leave more room." if now.fits else "These changes save memory."
