"""One job at several values of one setting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from calc.advice.estimator import Beside, Progress, estimate_beside, no_progress, with_progress
from calc.advice.searches.sizes import SIZE_NAMES, amount_of, format_size, grid_for, require_size
from calc.core.errors import Error, did_you_mean
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.devices import cards
from calc.engine.result import Estimate
from calc.network.grid import Grid, with_setting
from calc.network.model import Model
from calc.runtimes.registry import at_sizes
from calc.scenario import SETTINGS, Scenario
from calc.scenario.kinds import Memory
from calc.scenario.setting import unmet

MOST_POINTS = 500

_SWEEPABLE = tuple(name for name in SETTINGS if name != "shapes")
_MULTIPLES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 3 / 2, 2, 3, 4, 6, 8)  # of the samples, tokens or pixels


@dataclass(frozen=True)
class SweepPoint:
    value: Any
    label: str
    estimate: Estimate | None
    problem: str | None = None  # why there is no estimate


@dataclass(frozen=True)
class Sweep:
    setting: str
    points: tuple[SweepPoint, ...]
    notes: tuple[Note, ...]


def sweep(
    model: Model,
    scenario: Scenario,
    setting: str,
    values: Sequence[Any] | None = None,
    beside: Beside = (),
    progress: Progress = no_progress,
) -> Sweep:
    """Without `values`: every choice, or sizes around the scenario's own."""
    if setting not in _SWEEPABLE:
        raise Error(
            f"There is no setting {setting!r} to sweep.{did_you_mean(setting, _SWEEPABLE)} Name one, like batch."
        )
    if setting in SIZE_NAMES:
        require_size(model, setting)
    is_usual, values = not values, values or _usual_values(model, scenario, setting)
    if len(values) > MOST_POINTS:
        raise Error(f"A sweep takes at most {MOST_POINTS} values, not {len(values):,}. Take larger steps.")
    points = [_point(model, scenario, setting, value, beside) for value in with_progress(values, progress)]
    if not any(point.estimate for point in points):
        raise Error(points[0].problem)
    notes = [*_notes(setting, points)]
    if is_usual and setting in SIZE_NAMES and len(running := [each for each in points if each.estimate]) == 1:
        only = f"{model.name} runs at only one {setting} size, {running[0].label}"
        notes.append(Note(f"{only}: its weights or its graph are made for that one. Another takes a new export."))
    return Sweep(setting, tuple(points), tuple(notes))


def difference(first: Estimate, second: Estimate) -> dict[str, int]:
    """The second less the first, for the three figures and for each part."""
    figures = ("allocated_bytes", "reserved_bytes", "process_bytes")
    parts = {part: second.parts.get(part, 0) - first.parts.get(part, 0) for part in {**first.parts, **second.parts}}
    return {name: getattr(second, name) - getattr(first, name) for name in figures} | parts


def _usual_values(model: Model, scenario: Scenario, setting: str) -> Sequence[Any]:
    if setting == "gpu":
        return [card.id for card in cards(scenario.calibration)]
    if usual := SETTINGS[setting].usual_values:
        loop = {**vars(scenario), "loop": scenario.loop or next(iter(model.loops), None)}
        return [each for each in usual if "loop" not in unmet(SETTINGS[setting].condition_for(each), loop)]
    if setting not in SIZE_NAMES:
        raise Error(f"{setting} has no usual values. Give the ones to try.")
    grid = grid_for(model, scenario, setting)
    if grid is None:
        return [getattr(at_sizes(model, scenario).sizes, setting)]
    return _around(grid)


def _around(grid: Grid) -> list[Any]:
    """A model's default batch or context may be the least that there is, so those start from a usual one."""
    middle = max(grid.index_of(grid.base), {"batch": 8, "context": 1024}.get(grid.setting, 1))
    steps = grid.rounder(middle)
    indices = (round(steps.index_of(grid.size_at(middle)) * times ** (1 / steps.power)) for times in _MULTIPLES)
    return sorted({grid.base, *(steps.size_at(min(max(1, index), steps.top)) for index in indices)}, key=amount_of)


def _point(model: Model, scenario: Scenario, setting: str, value: Any, beside: Beside) -> SweepPoint:
    try:
        value = SETTINGS[setting].read(value)
        alone = replace(scenario, strategy=None, gpus=1)
        changed = with_setting(alone if setting == "gpus" and value == 1 else scenario, setting, value)
        value = getattr(changed, setting)
        return SweepPoint(value, _label(setting, value), estimate_beside(model, changed, beside))
    except Error as error:
        return SweepPoint(value, _label(setting, value), None, str(error))


def _label(setting: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        unset = "off" if "default" in SETTINGS[setting].choices else "default"
        return {None: unset, False: "off", True: "on"}[value]
    if isinstance(value, int) and isinstance(SETTINGS[setting].kind, Memory):
        return format_bytes(value)
    return format_size(value) if isinstance(value, int | tuple) else str(value)


def _notes(setting: str, points: Sequence[SweepPoint]) -> Iterator[Note]:
    """Why the curve is not the straight line that people expect."""
    if setting not in SIZE_NAMES:
        return
    known = sorted(((point, point.estimate) for point in points if point.estimate), key=lambda pair: pair[0].value)
    pairs = [(a.label, b.label, x, y) for (a, x), (b, y) in pairwise(known) if a.value != b.value]
    falls = [(x.needed_bytes - y.needed_bytes, smaller, larger) for smaller, larger, x, y in pairs]
    fall, smaller, larger = max(falls, default=(0, "", ""))
    if fall > 0:
        yield Note(
            f"Memory falls by {format_bytes(fall)} from {setting} {smaller} to {larger}. The allocator reuses a freed "
            "block only for a tensor that fits in it, and the larger tensors happen to leave fewer unusable gaps."
        )
    if any(y.needed_bytes == x.needed_bytes and y.allocated_bytes > x.allocated_bytes for _, _, x, y in pairs):
        yield Note(
            "Memory rises in steps: the allocator takes it from the driver in whole segments, and the total stays "
            "level until they are full."
        )
