"""The short answers. Blocks come in the order of their worth, so that a terminal can stop where it likes."""

from collections.abc import Iterator, Sequence

from calc.advice.planning import Plan
from calc.advice.ranking import Remedies
from calc.advice.reports.layout import Block, Bullets, Code, Paragraph, remedy_grid, verdict
from calc.advice.reports.wording import job_sentence, part_names, time_sentence
from calc.advice.searches.limits import Limit
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.engine.result import Estimate, Verdict

_SMALLEST_PART = 0.02  # of the process


def asks_for_a_batch(estimate: Estimate) -> bool:
    """A server is planned by its context, unless several requests were asked for."""
    return estimate.verdict is not None and (not estimate.server or (estimate.scenario.batch or 1) > 1)


def next_steps(estimate: Estimate, batch: Limit | None, remedies: Remedies | None) -> Iterator[Block]:
    """The batch to use, and the best remedy where one is needed."""
    if batch and asks_for_a_batch(estimate):
        yield Paragraph(batch.sentence, "sequel")
    if remedies and estimate.verdict != Verdict.FITS:
        yield Paragraph(remedies.sentence, "sequel")


def of_job(names: Sequence[str], estimate: Estimate) -> Iterator[Block]:
    yield Paragraph(job_sentence(names, estimate.scenario))
    titles, least = part_names(estimate), _SMALLEST_PART * estimate.process_bytes
    parts = sorted((part for part, size in estimate.parts.items() if size > least), key=estimate.parts.__getitem__)
    shares = ", ".join(f"{_in_a_sentence(titles[part])} {format_bytes(estimate.parts[part])}" for part in parts[::-1])
    low, high = format_bytes(estimate.low_bytes), format_bytes(estimate.high_bytes)
    yield Paragraph(f"At the peak{f' (likely {low} to {high})' * (low != high)}: {shares}.", "aside")
    yield from _speed(estimate)


def assumptions(estimate: Estimate) -> Iterator[Block]:
    """The guesses, and then what else a flag would overrule. One block each, so that the last can be left out."""
    notes = [note for note in estimate.notes if note.guess or note.setting]
    yield from (Bullets([note]) for note in sorted(notes, key=lambda note: not note.guess))


def of_plan(names: Sequence[str], plan: Plan) -> Iterator[Block]:
    batch = next((each for each in plan.limits if each.setting == "batch"), None)
    yield verdict(plan.estimate)
    yield from next_steps(plan.estimate, batch, plan.remedies)
    yield Paragraph(job_sentence(names, plan.estimate.scenario))
    others = [each.sentence for each in plan.limits if each is not batch and each.largest]
    yield Paragraph(" ".join([*others, plan.cards.sentence]), "aside")
    yield from _speed(plan.estimate)
    if len(names) > 1:
        yield Paragraph(f"Limits and remedies change only {names[0]}.", "aside")
    yield remedy_grid(plan.remedies.ranked)
    for best in plan.remedies.ranked[:1]:
        yield Paragraph(f"For the first: {_in_a_sentence(best.cost)}")
        yield Code(best.code)
    yield from assumptions(plan.estimate)
    yield from (Bullets([Note(hint)]) for hint in plan.remedies.hints)


def _speed(estimate: Estimate) -> Iterator[Block]:
    if estimate.timing or (estimate.server and estimate.server.tokens_per_second):
        yield Paragraph(time_sentence(estimate), "aside")


def _in_a_sentence(text: str) -> str:
    """A name such as KV cache or LoRA keeps its capitals."""
    first = text.partition(" ")[0]
    return text[0].lower() + text[1:] if first == first.capitalize() and first != "Python" else text
