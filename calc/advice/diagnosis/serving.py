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
    result = estimate(model, replace(scenario, context=context or scenario.context))
    job, server = result.scenario, result.server
    text = f"To serve {job.context:,} tokens, {model.name} needs about {format_bytes(result.needed_bytes)} on each GPU"
    notes = [Note(f"{text}, of which {format_bytes(result.parts['weights'])} are weights.")]
    if server is None:
        notes.append(Note(compare_cards(model, job, batches=False).sentence + " Name your card for remedies."))
        return replace(diagnosis, notes=(*notes, *diagnosis.notes))
    if result.verdict == Verdict.FITS:
        notes.append(Note("That fits this card as set, so other settings or another process are behind the error."))
        return replace(diagnosis, notes=(*notes, *diagnosis.notes), accounted_for=False)
    found = [f"{each.title}: {each.code}" for each in remedies(model, job).ranked if each.fits][:_MOST_REMEDIES]
    return replace(
        diagnosis, notes=(*notes, *diagnosis.notes), advice=tuple(found) or diagnosis.advice, accounted_for=True
    )
