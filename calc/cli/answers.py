"""What each command does. Each returns its exit code."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from calc import advice, tables
from calc.advice.reports import brief, layout
from calc.advice.reports.layout import Block, Bullets, Paragraph
from calc.advice.reports.markdown import markdown
from calc.advice.searches.cards import by_size
from calc.cli import inputs
from calc.cli.documents import document
from calc.cli.flags import Settings
from calc.cli.terminal import draw, write, write_json
from calc.cli.waiting import progress_bar
from calc.core.errors import Error, did_you_mean
from calc.core.notes import Note
from calc.devices import cards
from calc.engine.result import Estimate, Verdict
from calc.network.model import Model
from calc.scenario import Scenario
from calc.sources.recordings.model import RecordedModel

_LINES = {"estimate": 20, "plan": 40}  # of a short answer, at 80 columns
_TABLES = {"weights": tables.weight_table, "activations": tables.activation_table}


def form(verbose: bool = False, **asked: bool) -> str:
    chosen = [name for name, given in asked.items() if given]
    if len(chosen) > 1:
        raise Error(f"--{chosen[0]} and --{chosen[1]} each take the whole output. Leave one of them out.")
    return chosen[0] if chosen else "verbose" if verbose else "text"


def estimate(
    names: Sequence[str], settings: Settings, samples: str | None, price: str | None, form: str, strict: bool
) -> int:
    request, result = _estimated(names, settings)
    check_gate(request.scenario, strict)
    fields, extra = dict[str, object](), list[Block]()
    if isinstance(request.model, RecordedModel):
        if samples is None and price is None and form != "markdown":
            return of_a_recording(request, None, form, strict, result)
        if (samples is not None or price is not None) and result.scenario.batch is None:
            raise Error("An epoch takes the batch, which this recording doesn't tell. Record it with {batch}.")
    elif samples is not None:
        data = advice.dataset_memory(request.model, request.scenario, samples)
        fields["dataset"] = document(data)
        extra = [Paragraph(data.sentence), Bullets(data.notes if form != "text" else ())]
    if samples is not None or price is not None:
        epoch = advice.epoch(result, samples, price)
        fields["epoch"] = document(epoch)
        if epoch or not result.card or form == "text":  # otherwise the verdict's lines already say why there is no time
            extra += [Paragraph(epoch.sentence if epoch else advice.time_sentence(result))]
    if form == "markdown":
        write(f"{advice.report(names, result, beside=request.beside)}\n{markdown(extra)}".rstrip().encode() + b"\n")
    elif form == "json":
        write_json(_estimate_document(result) | fields)
    else:
        opening = chain([layout.verdict(result)], _next_steps(request, result))
        if form == "verbose":
            draw(chain(opening, [*layout.of_verdict(names, result)][1:], layout.of_estimate(result), extra))
        else:
            hint = "--verbose gives the details, and 'vramplan plan' every remedy."
            if result.verdict is None:
                hint = "--gpu gives a verdict and the largest batch, and --verbose the details."
            job = brief.of_job(names, result)
            _draw_briefly(chain(opening, extra, job, brief.assumptions(result)), _LINES["estimate"], hint)
    return _exit_code(result, strict)


def check_gate(scenario: Scenario, strict: bool) -> None:
    if strict and not (scenario.gpu or scenario.budget):
        raise Error("--strict has nothing to check against. Give a card with --gpu, or a --budget.")


def _next_steps(request: inputs.Request, result: Estimate) -> Iterator[Block]:
    """A generator, so that the verdict is on the screen while these are searched for."""
    if result.verdict is None:
        return
    model, scenario, beside = request.model, request.scenario, request.beside
    with progress_bar("Searching") as progress:
        has_batch = brief.asks_for_a_batch(result) and "batch" in advice.adjustable_sizes(model, scenario)
        batch = advice.limit(model, scenario, "batch", beside) if has_batch else None
        is_short = result.verdict != Verdict.FITS
        remedies = advice.remedies(model, scenario, beside, progress, most=1) if is_short else None
    yield from brief.next_steps(result, batch, remedies)


def _draw_briefly(blocks: Iterable[Block], lines: int, hint: str) -> None:
    left_out = draw(blocks, lines - 2)
    guesses = sum(note.guess for block in left_out if isinstance(block, Bullets) for note in block.notes)
    if guesses:
        hint = f"--verbose gives the details, with {guesses} more {'guess' if guesses == 1 else 'guesses'}."
    write("\n")
    draw([Paragraph(hint, "aside")])


def of_a_recording(
    request: inputs.Request, limit: advice.Limit | None, form: str, strict: bool, result: Estimate | None = None
) -> int:
    with progress_bar("Estimating"):
        result = result or advice.estimate_beside(request.model, request.scenario, request.beside)
        remedies = advice.remedies(request.model, request.scenario, request.beside)
    found = {"holders": [each._asdict() for each in result.holders], "limit": limit, "remedies": remedies}
    _show(
        form,
        _estimate_document(result) | document(found),
        layout.of_recording(request.model.name, result, limit, remedies),
    )
    return _exit_code(result, strict)


def plan(names: Sequence[str], settings: Settings, quick: bool, form: str, strict: bool) -> int:
    with progress_bar("Planning") as progress:
        request = inputs.request_from(names, settings)
        check_gate(request.scenario, strict)
        found = advice.plan(request.model, request.scenario, request.beside, progress, not quick, form == "text")
    if form == "markdown":
        write(advice.report(names, found.estimate, found, request.beside).encode())
    elif form == "text":
        hint = "--verbose gives every remedy's code, and every card."
        _draw_briefly(brief.of_plan(names, found), _LINES["plan"], hint)
    else:
        guesses = [note for note in found.estimate.notes if note.guess]
        guesses += [Note(f"Limits and remedies change only {names[0]}.")] * (len(names) > 1)
        blocks = [*layout.of_verdict(names, found.estimate), Bullets(guesses), *layout.of_plan(found)]
        _show(form, document(found) | {"estimate": _estimate_document(found.estimate)}, blocks)
    return _exit_code(found.estimate, strict)


def layers(name: str, settings: Settings, depth: int | None, top: int | None, csv: str | None, form: str) -> int:
    if top is not None and top < 1:
        raise Error(f"--top can't be {top}. Give the number of rows to show.")
    if csv is not None and csv.lower() not in _TABLES:
        raise Error(f"There is no table {csv!r}.{did_you_mean(csv, _TABLES)} Give --csv weights or --csv activations.")
    _, result = _estimated([name], settings)
    whole = {title: build(result, depth) for title, build in _TABLES.items()}
    shown = {title: table.heaviest(top) if top else table for title, table in whole.items()}
    if csv is not None:
        write(shown[csv.lower()].to_csv().encode())
    elif form == "json":
        write_json({title: table.to_json() for title, table in shown.items()})
    else:
        blocks = [block for title, table in whole.items() for block in layout.of_table(title.capitalize(), table, top)]
        draw([*layout.of_verdict([name], result), *blocks])
    return 0


def gpus(
    names: Sequence[str], settings: Settings, allocated: str | None, reserved: str | None, fastest: bool, form: str
) -> int:
    if allocated is not None or reserved is not None:
        if names or allocated is None or reserved is None:
            raise Error("A reading takes both --allocated and --reserved, and no model.")
        _refuse_without_model(settings, but=("gpu", "budget"))
        reading = advice.carry_over(allocated, reserved, settings.get("gpu"), settings.get("budget"))
        _show(form, document(reading), [Bullets(reading.notes), *layout.of_comparison(reading)])
    elif names:
        request, asked = _estimated(names, settings)
        with progress_bar("Trying each card") as progress:
            comparison = advice.compare_cards(request.model, request.scenario, request.beside, progress=progress)
        if fastest:
            comparison = comparison.fastest_first()
        _show(form, document(comparison), [*layout.of_verdict(names, asked), *layout.of_comparison(comparison)])
    else:
        _refuse_without_model(settings)
        _show(form, {"cards": document(by_size(cards()))}, layout.of_catalogue(by_size(cards())))
    return 0


def fits(gpu: str | None, budget: str | None, occupied: str | None, form: str) -> int:
    place: Settings = {"gpu": gpu, "budget": budget, "occupied": occupied}
    with progress_bar("Trying each model") as progress:
        found = advice.fits(Scenario(**place), progress)
    _show(form, document(found), layout.of_fits(found))
    return 0


def sweep(name: str, settings: Settings, setting: str, words: Sequence[str], form: str) -> int:
    field = inputs.field_from(setting)
    request = inputs.request_from([name], settings, swept=field)
    with progress_bar("Sweeping") as progress:
        found = advice.sweep(
            request.model, request.scenario, field, inputs.values_from(field, words), progress=progress
        )
    _show(form, document(found), layout.of_sweep(found))
    return 0


def explain(file: str | None, names: Sequence[str], settings: Settings, form: str) -> int:
    request, pasted = _optional_job(names, settings), inputs.pasted_from(file)
    with progress_bar("Reading"):
        diagnosis = advice.explain(pasted, *request)
    if diagnosis.cause == "unknown":
        raise Error(f"{diagnosis.headline} {diagnosis.advice[0]}")
    _show(form, document(diagnosis), layout.of_diagnosis(diagnosis))
    return 0


def extrapolate(setting: str, size: str, typed: Sequence[str], name: str | None, settings: Settings, form: str) -> int:
    readings = [inputs.reading_from(text) for text in typed]
    request = _optional_job([] if name is None else [name], settings)
    found = advice.anchor(readings, inputs.field_from(setting), *request).at(size)
    _show(form, document(found), layout.of_extrapolation(found))
    return 0


def _estimated(names: Sequence[str], settings: Settings) -> tuple[inputs.Request, Estimate]:
    with progress_bar("Estimating"):
        request = inputs.request_from(names, settings)
        return request, advice.estimate_beside(request.model, request.scenario, request.beside)


def _optional_job(names: Sequence[str], settings: Settings) -> tuple[Model | None, Scenario | None, advice.Beside]:
    if not names:
        _refuse_without_model(settings)
        return None, None, ()
    request = inputs.request_from(names, settings)
    return request.model, request.scenario, request.beside


def _refuse_without_model(settings: Settings, but: Sequence[str] = ()) -> None:
    if unused := [name for name in settings if name not in but]:
        raise Error(f"{unused[0]} describes a model's job, and no model was given. Add one, or leave it out.")


def _estimate_document(result: Estimate) -> dict[str, object]:
    return {**result.to_json(), "sentence": advice.verdict_sentence(result)}


def _show(form: str, fields: object, blocks: Iterable[Block]) -> None:
    if form == "json":
        write_json(fields)
    else:
        draw(blocks)


def _exit_code(result: Estimate, strict: bool) -> int:
    return int(result.fits is False or (strict and result.verdict == Verdict.TIGHT))
