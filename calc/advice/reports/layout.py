"""Each result as a row of blocks, which the terminal and the report then only have to draw.

Every text in a block is plain text: it may hold names from the user's file.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from calc.advice.diagnosis.extrapolation import Extrapolation
from calc.advice.diagnosis.failure import FIGURE_NAMES, Diagnosis
from calc.advice.fits import HOW_IT_IS_RUN, Fits, Way
from calc.advice.planning import Plan
from calc.advice.ranking import Remedies, Remedy
from calc.advice.reports.wording import (
    PART_NAMES,
    job_sentence,
    moment_sentence,
    part_names,
    peak_sentence,
    time_sentence,
    verdict_sentence,
)
from calc.advice.searches.cards import TOLERANCE, CardComparison
from calc.advice.searches.limits import BOUNDS, MARGIN, Limit
from calc.advice.searches.sizes import format_size
from calc.advice.searches.sweeps import Sweep
from calc.core.notes import Note
from calc.core.units import format_amount, format_bytes, format_flops, format_seconds, format_shape
from calc.devices import HOST, Card
from calc.engine.result import Estimate, Verdict
from calc.tables import Row, Table, label_of, worth_showing


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: str | None = None  # a verdict, "strong", "aside", or "sequel", which is strong and follows closely


@dataclass(frozen=True)
class Bullets:
    notes: Sequence[Note]


@dataclass(frozen=True)
class Grid:
    headers: Sequence[str]  # one that starts with ">" heads numbers, which are set to the right
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Code:
    text: str


Block: TypeAlias = Heading | Paragraph | Bullets | Grid | Code

_MOST_HOLDERS = 5
_COLUMN_NAMES = {
    "name": "Name", "module": "Module", "kind": "Kind", "shape": "Shape", "dtype": "Type", "parameters": ">Parameters",
    "bytes": ">Size", "output_bytes": ">Output", "saved_bytes": ">Kept", "live_bytes": ">Live", "tensors": ">Tensors",
    "layers": ">Layers", "operations": ">FLOPs", "seconds": ">Time",
}  # fmt: skip


def verdict(estimate: Estimate) -> Block:
    return Paragraph(verdict_sentence(estimate), estimate.verdict or "strong")


def of_verdict(names: Sequence[str], estimate: Estimate) -> Iterator[Block]:
    yield verdict(estimate)
    yield Paragraph(job_sentence(names, estimate.scenario), "aside")
    if estimate.card:
        yield Paragraph(time_sentence(estimate), "aside")


def of_estimate(estimate: Estimate) -> Iterator[Block]:
    on_host = estimate.scenario.gpu == HOST
    low, high = format_bytes(estimate.low_bytes), format_bytes(estimate.high_bytes)
    shown_by = "peak resident memory" if on_host else "as in nvidia-smi"
    figures = [
        ("Allocated", estimate.allocated_bytes, "live tensors"),
        ("Reserved", estimate.reserved_bytes, "those, and what the allocator keeps for reuse"),
        ("Process", estimate.process_bytes, shown_by + (f"; likely {low} to {high}" if low != high else "")),
    ]
    if len(estimate.gpu_bytes) > 1:
        last, gpus = len(estimate.gpu_bytes) - 1, estimate.scenario.gpus
        for gpu, size in enumerate(estimate.gpu_bytes):
            figures.append((f"GPU {gpu}" + (f" to {gpus - 1}" if gpu == last < gpus - 1 else ""), size, "its process"))
    yield Grid(("Peak", ">Memory", ""), [(name, format_bytes(size), meaning) for name, size, meaning in figures])
    names = part_names(estimate)
    total = max(1, estimate.process_bytes)
    parts = [(names[part], format_bytes(size), _share(size / total)) for part, size in estimate.parts.items() if size]
    yield Grid(("Part of the peak", ">Memory", ">Share"), parts)
    yield Paragraph(peak_sentence(estimate))
    yield Heading("How this was reached")
    yield Bullets(
        [
            Note(f"Correction: {estimate.correction}."),
            *estimate.notes,
            *(estimate.time_notes if estimate.timing else ()),
        ]
    )


def of_recording(name: str, estimate: Estimate, limit: Limit | None, remedies: Remedies) -> Iterator[Block]:
    if limit:
        yield Paragraph(limit.sentence, "strong")
    yield from of_verdict([name], estimate)
    rows = [(format_bytes(each.bytes), PART_NAMES[each.part].lower(), each.name) for each in estimate.holders]
    yield Paragraph(moment_sentence(estimate))
    yield Grid((">Holding", "as", "allocated by"), rows[:_MOST_HOLDERS])
    yield Bullets(estimate.notes)
    simulated = [f"{each.title}: it then needs {format_bytes(each.process_bytes)}." for each in remedies.ranked]
    if estimate.verdict != Verdict.FITS and (simulated or remedies.hints):
        yield Heading("What to try")
        yield Bullets([*map(Note, (*simulated, *remedies.hints))])


def of_table(title: str, table: Table, most: int | None) -> Iterator[Block]:
    shortened = most is not None and len(table.rows) > most
    yield Heading(f"{title}: the heaviest {most} of {len(table.rows):,}" if shortened else title)
    rows = table.heaviest(most).rows if most and shortened else table.rows
    columns = [name for name in worth_showing(table) if name in _COLUMN_NAMES]
    cells = [[_cell(name, row) for name in columns] for row in rows]
    yield Grid([_COLUMN_NAMES[name] for name in columns], cells)
    if not all(row.get("exact", True) for row in rows):
        yield Paragraph("~ marks a guess: the size depends on the data or on an unknown operator.", "aside")


def of_plan(plan: Plan) -> Iterator[Block]:
    yield Heading("Other cards")
    searched = any(row.largest_batch is not None for row in plan.cards.rows)
    yield from of_comparison(plan.cards) if searched else [Paragraph(plan.cards.sentence)]
    if plan.limits:
        yield Heading("Limits, one size at a time")
        yield _without_empty_columns(("Size", ">Recommended", ">Limit", ""), [*map(_limit_row, plan.limits)])
        yield Paragraph(f"Recommended sizes leave {MARGIN:.0%} free, and fit at the top of the range.", "aside")
    yield from _of_remedies(plan.remedies)
    yield Bullets([*map(Note, plan.remedies.hints)])


def of_catalogue(every_card: Iterable[Card]) -> Iterator[Block]:
    rows = [
        (
            card.id,
            card.name,
            format_bytes(card.total_bytes),
            "~" * ("usable_bytes" in card.guessed) + format_bytes(card.usable_bytes),
            "{}.{}".format(*card.compute_capability),
            str(card.calibrated or ""),
        )
        for card in every_card
    ]
    yield _without_empty_columns(("--gpu", "Card", ">Memory", ">Usable", ">Compute", "Calibrated"), rows)
    yield Paragraph("Usable memory is what the driver leaves; ~ marks a guess from similar cards.", "aside")


def of_comparison(comparison: CardComparison) -> Iterator[Block]:
    rows = [
        (
            row.card.id if row.card else "that size",
            format_bytes(row.capacity_bytes),
            "" if row.least_bytes is None else format_bytes(row.least_bytes),
            "" if row.process_bytes is None else format_bytes(row.process_bytes),
            row.verdict or row.problem or "",
            "" if row.largest_batch is None else f"{row.largest_batch:,}",
            format_seconds(row.step_seconds) if row.step_seconds else "",
            format_amount(row.tokens_per_second) if row.tokens_per_second else "",
            str(row.card.calibrated or "") if row.card else "",
        )
        for row in comparison.rows
    ]
    headers = "Card", ">Usable", ">At least", ">Needs", "Verdict", ">Largest batch", ">Step", ">Tokens/s", "Calibrated"
    yield _without_empty_columns(headers, rows)
    if any((row.largest_batch or 0) * TOLERANCE > 1 for row in comparison.rows):
        yield Paragraph(
            f"Each batch fits, and is within about {TOLERANCE:.0%} of the limit. It leaves no margin.", "aside"
        )
    yield Paragraph(comparison.sentence, "strong")


def of_fits(found: Fits) -> Iterator[Block]:
    def cells(way: Way | None) -> tuple[str, str]:
        return (way.label + " (tight)" * (way.verdict == Verdict.TIGHT), f"{way.longest:,}") if way else ("no", "")

    rows = [
        (
            row.name,
            f"{row.parameters / 1e9:.1f}B",
            *(cell for way in found.columns for cell in cells(getattr(row, way))),
        )
        for row in found.rows
    ]
    yield Grid(("Model", ">Size", *(cell for title in found.columns.values() for cell in (title, ">Tokens"))), rows)
    yield Paragraph(HOW_IT_IS_RUN, "aside")
    yield Paragraph(found.sentence, "strong")


def of_sweep(sweep: Sweep) -> Iterator[Block]:
    rows = []
    for point in sweep.points:
        if result := point.estimate:
            sizes = (result.allocated_bytes, result.reserved_bytes, result.process_bytes, result.high_bytes)
            speed = result.timing and result.timing.samples_per_second
            rows.append(
                (point.label, *map(format_bytes, sizes), result.verdict or "", format_amount(speed) if speed else "")
            )
        else:
            rows.append((point.label, "", "", "", "", "can't run", ""))
    name = sweep.setting.replace("_", " ").capitalize().replace("Gpu", "GPU")
    headers = name, ">Allocated", ">Reserved", ">Process", ">At most", "Verdict", ">Samples/s"
    yield _without_empty_columns(headers, rows)
    problems = [Note(f"{point.label}: {point.problem}") for point in sweep.points if point.problem]
    yield Bullets([*sweep.notes, *problems[:3]])


def of_diagnosis(diagnosis: Diagnosis) -> Iterator[Block]:
    yield Paragraph(diagnosis.headline, "strong")
    figures = [(FIGURE_NAMES[name], format_bytes(size)) for name, size in diagnosis.figures.items()]
    yield Grid(("From the message", ">Memory"), figures)
    yield Bullets(diagnosis.notes)
    yield Heading("What to do")
    yield Bullets([Note(text) for text in diagnosis.advice])


def of_extrapolation(extrapolation: Extrapolation) -> Iterator[Block]:
    yield Paragraph(extrapolation.sentence, "strong")
    yield Bullets(extrapolation.notes)


def _of_remedies(remedies: Remedies) -> Iterator[Block]:
    if remedies.code:
        yield Heading("The job as it stands")
        yield Code(remedies.code)
    yield Heading("Remedies")
    for place, remedy in enumerate(remedies.ranked, 1):
        yield Paragraph(f"{place}. {remedy.title}", "strong")
        yield Paragraph(remedy.cost, "aside")
        yield Code(remedy.code)
    yield remedy_grid(remedies.ranked)
    yield Paragraph(remedies.sentence, "strong")


def remedy_grid(ranked: Sequence[Remedy]) -> Grid:
    rows = [
        (str(place), each.title, *map(format_bytes, (each.saved_bytes, each.process_bytes)), each.verdict or "")
        for place, each in enumerate(ranked, 1)
    ]
    return _without_empty_columns((">", "Change", ">Saves", ">Then needs", "Verdict"), rows)


def _limit_row(limit: Limit) -> tuple[str, ...]:
    largest, recommended = (format_size(size) if size else "none" for size in (limit.largest, limit.recommended))
    return limit.title, recommended, largest, BOUNDS.get(limit.bound_by, "")


def _without_empty_columns(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Grid:
    filled = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    return Grid([headers[column] for column in filled], [[row[column] for column in filled] for row in rows])


def _share(fraction: float) -> str:
    return "<1%" if fraction < 0.005 else f"{fraction:.0%}"


def _cell(column: str, row: Row) -> str:
    value, mark = row[column], "" if row.get("exact", True) else "~"
    if column == "name":
        return label_of(row)
    if column == "shape":
        return mark + format_shape(value)
    if column in ("operations", "seconds"):
        return (format_seconds if column == "seconds" else format_flops)(value) if value else ""
    if column.endswith("bytes"):
        return (mark if column == "output_bytes" else "") + format_bytes(value)
    return f"{value:,}" if isinstance(value, int) else str(value)
