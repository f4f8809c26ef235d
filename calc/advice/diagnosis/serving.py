"""A server's error beside the model that was to be served: what it makes of the card, and what would start it."""

from dataclasses import replace

from calc.advice.diagnosis.failure import Diagnosis
from calc.advice.ranking import remedies
from calc.advice.searches.cards import compare_cards
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.engine.result import Verdict
from calc.estimation import estimate
from calc.network.model import Model
from calc.scenario import Scenario

_OF_A_SERVER = ("gpu", "budget", "occupied", "calibration", "precision", "quantize", "gpus")
_MOST_REMEDIES = 3


def served(diagnosis: Diagnosis, model: Model, scenario: Scenario, context: int | None) -> Diagnosis:
    """`context` is the message's. Of a scenario for another loop, only what a server can have is kept."""
    if scenario.runtime != diagnosis.program:
        kept = {name: value for name, value in scenario.settings().items() if name in _OF_A_SERVER}
        kept["precision"] = None if scenario.autocast else scenario.precision
        scenario = Scenario(loop=diagnosis.program, **kept)
    scenario = replace(scenario, context=context or scenario.context)
    if others := _held_by_others(diagnosis):
        scenario = replace(scenario, occupied=max(scenario.occupied, others))
    result = estimate(model, scenario)
    job, server = result.scenario, result.server
    served = f"To serve {job.context:,} tokens, {model.name}" if job.context else model.name
    text = f"{served} needs about {format_bytes(result.needed_bytes)} on each GPU"
    notes = [Note(f"{text}, of which {format_bytes(result.parts['weights'])} are weights.")]
    if server is None:
        notes.append(Note(compare_cards(model, job, batches=False).sentence + " Name your card for remedies."))
        return replace(diagnosis, notes=(*notes, *diagnosis.notes))
    if diagnosis.cause == "another process":
        beside = "Beside what else holds the card, it" if others else "With the card to itself, it"
        notes.append(Note(f"{beside} {'does not fit' if result.fits is False else 'fits, with a share to match'}."))
        return replace(diagnosis, notes=(*notes, *diagnosis.notes), accounted_for=False)
    if result.verdict == Verdict.FITS:
        notes.append(Note("That fits this card as set, so other settings or another process are behind the error."))
        return replace(diagnosis, notes=(*notes, *diagnosis.notes), accounted_for=False)
    helpful = [each for each in remedies(model, job).ranked if each.fits]
    if diagnosis.cause != "kv cache":  # the card itself was full, which a larger share makes worse
        helpful = [each for each in helpful if each.scenario.memory_fraction == job.memory_fraction]
    found = [f"{each.title}: {each.code}" for each in helpful[:_MOST_REMEDIES]]
    return replace(
        diagnosis, notes=(*notes, *diagnosis.notes), advice=tuple(found) or diagnosis.advice, accounted_for=True
    )


def _held_by_others(diagnosis: Diagnosis) -> int:
    figures = diagnosis.figures
    if diagnosis.cause != "another process":
        return 0
    at_start = "allocated" not in figures and "free" in figures
    return figures["capacity"] - figures["free"] if at_start else figures.get("others", 0)
