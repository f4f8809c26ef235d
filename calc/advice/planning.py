"""Everything that the planner has to say about one job."""

from dataclasses import dataclass

from calc.advice.estimator import Beside, Progress, estimate_beside, no_progress, with_progress
from calc.advice.ranking import Remedies, remedies
from calc.advice.searches.cards import CardComparison, compare_cards, smallest_cards
from calc.advice.searches.limits import Limit, limit
from calc.advice.searches.sizes import adjustable_sizes
from calc.core.gc_pause import gc_paused
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.scenario import Scenario

_FEW_REMEDIES = 5
_STEPS = 300  # of progress: a hundred each for the limits, the remedies and the cards


@dataclass(frozen=True)
class Plan:
    estimate: Estimate
    limits: tuple[Limit, ...]  # none without a card or a budget
    remedies: Remedies
    cards: CardComparison


@gc_paused()
def plan(
    model: Model,
    scenario: Scenario,
    beside: Beside = (),
    progress: Progress = no_progress,
    batches: bool = False,
    brief: bool = False,
) -> Plan:
    """The estimate, the limit of each size, the remedies, and the job on other cards.

    `batches` adds the largest batch on every card, which takes longer than all the rest. A `brief` plan has only
    the best few remedies, and tries the cards only until one fits.
    """

    def third(which: int) -> Progress:
        return lambda done, total: progress((which * total + done) * _STEPS // (3 * total or 1), _STEPS)

    result = estimate_beside(model, scenario, beside)
    settings = adjustable_sizes(model, scenario) if result.capacity_bytes is not None else ()
    limits = tuple(limit(model, scenario, setting, beside) for setting in with_progress(settings, third(0)))
    return Plan(
        result,
        limits,
        remedies(model, scenario, beside, third(1), _FEW_REMEDIES if brief else None),
        smallest_cards(model, scenario, beside) if brief else compare_cards(model, scenario, beside, batches, third(2)),
    )
