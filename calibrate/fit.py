"""From measured runs to a correction, judged on each model while that model is left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import copysign
from statistics import median

from calc.devices import Card, Correction
from calc.devices.correction import Margin
from calc.devices.defaults import default_correction, shipped, simulation_margin
from calc.devices.lookup import as_listed
from calc.devices.profiles.records import JudgedRun, Run, StoredMargin, Terms
from calibrate.graphs import predict
from calibrate.messages import Workload

FEWEST_MODELS = 4  # in each mode: one is left out, and a median needs three
_LEAST_APART = 0.2  # in simulated bytes: between closer runs, the slope is mostly the noise of resident memory


@dataclass(frozen=True)
class Observation:
    run: Run
    simulated_bytes: int  # what the factor applies to: the reserved peak, or on the host the allocated one
    before_bytes: int
    scratch_margin_bytes: int = 0  # what every range on a GPU allows for another engine of cuDNN's


@dataclass(frozen=True)
class Line:
    """process = context + factor * simulated"""

    context_bytes: int
    factor: float

    def at(self, point: Observation) -> int:
        return self.context_bytes + round(self.factor * point.simulated_bytes)


def fit(
    runs: Sequence[Run], card: Card, allocator: str, workspaces: Correction
) -> tuple[dict[str, Terms], list[JudgedRun]]:
    """`workspaces` has nothing but the fitted workspaces. They come from the probes, so no model has shaped them."""
    modes, judged = {}, []
    for mode in dict.fromkeys(run.mode for run in runs):
        points = [_point(run, card, allocator, workspaces) for run in runs if run.mode == mode]
        least_margin = max(simulation_margin(allocator), shipped().margin_of_reserved[mode])
        modes[mode], after = fit_points(points, least_margin)
        judged += [
            JudgedRun(**point.run.model_dump(), before_bytes=point.before_bytes, after_bytes=predicted)
            for point, predicted in zip(points, after, strict=True)
        ]
    return modes, judged


def fit_points(points: Sequence[Observation], least_margin: float) -> tuple[Terms, list[int]]:
    """The terms, and for each point the prediction of a fit without its model. The worst misses set the range."""
    lines = [_line([other for other in points if other.run.model != point.run.model]) for point in points]
    whole, predicted = _line(points), [line.at(point) for line, point in zip(lines, points, strict=True)]
    context_misses, factor_misses = [], []
    for line, point in zip(lines, points, strict=True):
        context = _context(point.run)
        context_misses.append(0 if context is None else context - line.context_bytes)
        miss = point.run.process_bytes - line.at(point) - context_misses[-1]
        factor_misses.append(copysign(max(abs(miss) - point.scratch_margin_bytes, 0), miss) / point.simulated_bytes)

    def margin(sign: int) -> StoredMargin:
        if _context(points[0].run) is None:
            # On the host a miss can't be laid on the base or on the tensors, so both widen by the worst share.
            misses = (point.run.process_bytes / each - 1 for point, each in zip(points, predicted, strict=True))
            share = max(least_margin, *(sign * miss for miss in misses))
            context, of_reserved = round(share * whole.context_bytes), share * whole.factor
        else:
            context = max(0, *(sign * miss for miss in context_misses))
            of_reserved = max(least_margin, *(sign * miss for miss in factor_misses))
        return StoredMargin(context_bytes=context, of_reserved=round(of_reserved, 4))

    terms = Terms(context_bytes=whole.context_bytes, factor=whole.factor, below=margin(-1), above=margin(+1))
    return terms, predicted


def _point(run: Run, card: Card, allocator: str, workspaces: Correction) -> Observation:
    workload = Workload(run.model, run.mode, run.precision, run.batch, allocator)
    default = default_correction(as_listed(card), allocator, run.mode)
    before = predict(workload, card, replace(default, capacity_bytes=None, torch_version=workspaces.torch_version))
    bare = predict(workload, card, replace(workspaces, below=Margin(of_scratch=default.below.of_scratch)))
    return Observation(run, bare.process_bytes, before.process_bytes, bare.process_bytes - bare.low_bytes)


def _context(run: Run) -> int | None:
    return None if run.reserved_bytes is None else run.process_bytes - run.reserved_bytes


def _line(points: Sequence[Observation]) -> Line:
    """Medians throughout, so that one disturbed run or one odd model moves nothing."""
    contexts = [context for point in points if (context := _context(point.run)) is not None]
    if contexts:
        factor = median(
            point.run.reserved_bytes / point.simulated_bytes for point in points if point.run.reserved_bytes
        )
        return Line(round(median(contexts)), round(factor, 4))
    # The Theil-Sen slope. Each tensor is resident once at least, so less than 1 would be noise.
    slopes = [
        (one.run.process_bytes - other.run.process_bytes) / (one.simulated_bytes - other.simulated_bytes)
        for one, other in combinations(points, 2)
        if abs(one.simulated_bytes / other.simulated_bytes - 1) > _LEAST_APART
    ]
    factor = round(max(1.0, median(slopes or [1.0])), 4)
    base = median(point.run.process_bytes - factor * point.simulated_bytes for point in points)
    return Line(max(0, round(base)), factor)
