"""Dry-run a command: once, or at a few batches to find the largest that fits."""

from collections.abc import Sequence
from dataclasses import replace
from math import floor
from typing import NamedTuple

from calc.advice.estimator import Progress, capacity_of, no_progress
from calc.advice.searches.limits import MARGIN, Limit, limit
from calc.core.errors import Error
from calc.devices import HOST, find_card
from calc.engine.result import Estimate
from calc.estimation import estimate
from calc.scenario import Scenario
from calc.sources.recordings.dry_run import dry_run, program_of
from calc.sources.recordings.model import RecordedModel
from calc.sources.recordings.recording import VERSION, Recording, Run

_FIRST_BATCHES = (2, 4)  # a batch of one often takes another path, or fails in BatchNorm
_MOST_RUNS = 6
_USUAL_CARD = "a100-80gb"  # that a script sees where none is named
_CLOSE = 0.03


class DryRun(NamedTuple):
    model: RecordedModel  # at the largest batch, where that was searched
    limit: Limit | None


def run_script(command: Sequence[str], scenario: Scenario, progress: Progress = no_progress) -> DryRun:
    """Run a command without a GPU, and record what it would ask of the scenario's card.

        found = advice.run_script(["python", "train.py", "--batch", "{batch}"], calc.Scenario(gpu="t4"))
        found.limit.largest, calc.estimate(found.model, calc.Scenario(gpu="l4")).verdict

    It runs the user's code, and is no sandbox. With `{batch}` in the command, it searches that.
    """
    if scenario.gpu == HOST:
        raise Error("A dry run follows what a script puts on a GPU. Name a card, like t4.")
    card, program = find_card(scenario.gpu or _USUAL_CARD, scenario.calibration), program_of(command or [""])
    runs: list[Run] = []

    def recorded(batch: int | None) -> RecordedModel:
        runs.append(dry_run(command, card, batch))
        progress(len(runs), len(runs) + 1 + (len(runs) < len(_FIRST_BATCHES)))
        return RecordedModel(program, Recording(VERSION, program, card.id, tuple(runs)))

    if not any("{batch}" in word for word in command):
        return DryRun(recorded(None), None)
    if not (scenario.gpu or scenario.budget):
        raise Error("There is no card to fill with {batch}. Give --gpu, like t4, or --budget, like 8GiB.")
    model = [recorded(batch) for batch in _FIRST_BATCHES][-1]
    while True:
        results = {run.batch or 0: estimate(model, replace(scenario, batch=run.batch)) for run in runs}
        found = _next_limit(model, scenario, results)
        fitting = max((batch for batch, result in results.items() if result.fits), default=0)
        wanted = found.largest if isinstance(found.largest, int) else 1
        if wanted in results or fitting <= wanted <= fitting * (1 + _CLOSE) or len(runs) == _MOST_RUNS:
            break
        model = recorded(wanted)
    runs.sort(key=lambda run: run.batch == (fitting or min(results)))  # the last is the one that a recording opens at
    recommended = min(found.recommended, fitting) if isinstance(found.recommended, int) and fitting else None
    model = RecordedModel(program, replace(model.recording, runs=tuple(runs)))
    return DryRun(model, replace(found, largest=fitting or None, recommended=recommended))


def _next_limit(model: RecordedModel, scenario: Scenario, results: dict[int, Estimate]) -> Limit:
    small, large = min(results), max(results)
    if model.run_at(small).storages == model.run_at(large).storages:
        raise Error(
            f"{model.name} takes the same memory at batch {small} and {large}. Put {{batch}} where it sets that."
        )
    failing = min((batch for batch, result in results.items() if not result.fits), default=None)
    if model.growing and (failing is None or model.run_at(failing) in model.growing):
        return limit(model, scenario, "batch")
    # Its calls differ with the batch, so only the peaks can be carried over: along the line through the two nearest.
    capacity = capacity_of(results[large])
    near = sorted(results, key=lambda batch: abs(results[batch].process_bytes - capacity))[:2]
    slope = (results[near[0]].allocated_bytes - results[near[1]].allocated_bytes) / (near[0] - near[1])
    slope = max(slope * results[near[0]].reserved_bytes / results[near[0]].allocated_bytes, 1)

    def reaching(size: int, of: int) -> int:
        return floor(near[0] + (size - of) / slope)

    nearest = results[near[0]]
    fitting = max((batch for batch, result in results.items() if result.fits), default=0)
    largest = max(min(reaching(capacity, nearest.process_bytes), (failing or 2**31) - 1), fitting)
    roomy = min(reaching(capacity, nearest.high_bytes), reaching(int((1 - MARGIN) * capacity), nearest.process_bytes))
    return Limit("batch", largest or None, min(roomy, largest) if roomy > 0 else None, "memory")
