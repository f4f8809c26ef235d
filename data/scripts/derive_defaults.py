"""Derive data/default_correction.json from data/measured/h200 and data/published, and print its errors.

    python -m data.scripts.derive_defaults [GRAPHS]

GRAPHS is a folder with the ONNX files that published/runs.csv names: torchvision's models, exported in evaluation mode
with free batch and image axes. Without it nothing is written, and only the H200's figures are printed.
"""

import argparse
import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import linear_regression, mean, median
from typing import Any, NamedTuple

import numpy as np

import calc
from calc.advice.searches.limits import fitting
from calc.advice.searches.search import Search
from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.devices import Correction
from calc.devices.catalogue import catalogue
from calc.devices.correction import scratch_scale
from calc.devices.defaults import SHIPPED, Defaults, shipped, simulation_margin
from calc.estimation import estimate_on
from data.scripts import h200

CARDS = {card.id: card for card in catalogue()}
H200 = CARDS["h200"]
COVERED = 0.98  # of the H200's jobs of each kind, by the upper end
FULL_CARD_SAFETY = 1.3  # on the worst of 28 limits: of 28 others, one would pass that every second time
MODES = ("train", "infer")


class Published(NamedTuple):
    graph: Path
    scenario: calc.Scenario
    measure: str
    bytes: int


class Outcome(NamedTuple):
    job: h200.Job
    estimate: calc.Estimate
    scratch_bytes: int

    def error(self, figure: str) -> float:
        return float(getattr(self.estimate, figure) / self.job.measured[figure] - 1)


def table(name: str) -> list[dict[str, str]]:
    with (DATA / "published" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def published_runs(graphs: Path) -> list[Published]:
    def scenario(row: dict[str, Any]) -> calc.Scenario:
        return calc.Scenario(**{key: row[key] for key in ("batch", "image", "gpu", "mode", "precision", "optimizer")})

    rows = table("runs.csv")
    return [Published(graphs / row["graph"], scenario(row), row["measure"], int(row["mib"]) * MIB) for row in rows]


def context_terms() -> dict[str, Any]:
    """The upper end of each report, since training loads the most kernels and too little gives a wrong "fits"."""

    def threads(card: str) -> int:
        return CARDS[card].multiprocessors * CARDS[card].threads_per_multiprocessor

    reports = table("contexts.csv")
    points = [(mean(map(threads, row["cards"].split())), int(row["most_mib"])) for row in reports]
    misses = []
    for left_out in points:
        slope, base = linear_regression(*zip(*(point for point in points if point is not left_out), strict=True))
        misses.append(abs(left_out[1] - base - slope * left_out[0]))
    slope, base = linear_regression(*zip(*points, strict=True))
    spreads = [int(row["most_mib"]) - int(row["least_mib"]) for row in reports]
    return {
        "reported_context_mib": {card: int(row["most_mib"]) for row in reports for card in row["cards"].split()},
        "reported_context_margin_mib": round(median(filter(None, spreads))),
        "context_base_mib": round(base),
        "context_bytes_per_thread": round(slope * MIB),
        "context_margin_mib": round(max(misses)),
    }


def left_out(job: h200.Job, defaults: Defaults) -> Correction:
    """With workspaces that were derived without this job's model."""
    return replace(defaults.correction(H200, "pytorch", job.scenario.mode), workspace=h200.rules_without(job.name))


def outcome(job: h200.Job, correction: Correction) -> Outcome:
    estimate = estimate_on(job.model, job.scenario, H200, correction)
    return Outcome(job, estimate, scratch_scale(estimate._trace.convolutions))


def measured_context_terms(defaults: Defaults) -> dict[str, Any]:
    """Least squares on the threads that call each library, without the one context that is far from all others."""

    def threads(job: h200.Job, library: str) -> float:
        only = replace(defaults, bare_context_mib=0, handle_mib={"cublas": 0, "cudnn": 0, library: 1})
        return outcome(job, left_out(job, only)).estimate.parts["context"] / MIB

    jobs = [job for job in h200.jobs() if "process_bytes" in job.measured]
    contexts = np.array([job.measured["process_bytes"] - job.measured["reserved_bytes"] for job in jobs]) / MIB
    terms = np.array([(1, threads(job, "cublas"), threads(job, "cudnn")) for job in jobs])
    usual = contexts < 1.25 * np.median(contexts)
    bare, cublas, cudnn = map(round, np.linalg.lstsq(terms[usual], contexts[usual], rcond=None)[0])
    return {"bare_context_mib": bare, "handle_mib": {"cublas": cublas, "cudnn": cudnn}}


def margins(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """The share of the reserved bytes that covers the jobs without convolutions, then of the scratch for the others."""
    reserved, scratch = np.array([(each.estimate.reserved_bytes, each.scratch_bytes) for each in outcomes]).T
    excess = np.array([each.job.measured["reserved_bytes"] for each in outcomes]) - reserved
    plain = scratch == 0
    of_reserved = max(simulation_margin("pytorch"), np.quantile(excess[plain] / reserved[plain], COVERED))
    of_scratch = np.quantile((excess - of_reserved * reserved)[~plain] / scratch[~plain], COVERED)
    return round(float(of_reserved), 3), round(float(of_scratch), 2)


def under_cap(job: h200.Job, correction: Correction, share: float = 1.0) -> Callable[[int], calc.Estimate]:
    """Estimates of a job of limits.csv at any batch, with that share of its cap."""
    context = estimate_on(job.model, job.scenario, H200, correction).parts["context"]
    budget = context + int(share * job.measured["cap_mib"] * MIB)
    return lambda batch: estimate_on(job.model, replace(job.scenario, batch=batch, budget=budget), H200, correction)


def first_failure(job: h200.Job) -> int:
    """The limits were found to within 1%."""
    return job.measured["largest_batch"] + max(1, job.measured["largest_batch"] // 100)


def margin_when_full(defaults: Defaults) -> float:
    """From the most that could be taken off a cap with the estimate still running a batch that really failed."""
    shares, beyond = [each / 200 for each in range(31)], (1, 1.01, 1.02, 1.03, 1.05)
    wrong = [
        share
        for job, more, share in product(h200.jobs("limits.csv"), beyond, shares)
        if under_cap(job, left_out(job, defaults), 1 - share)(round(more * first_failure(job))).fits
    ]
    return round(FULL_CARD_SAFETY * (max(wrong, default=0) + shares[1]), 3)


def spread(errors: Sequence[float]) -> str:
    ordered = sorted(map(abs, errors))
    return f"{median(ordered):.2%} / {ordered[len(ordered) * 9 // 10]:.1%} / {ordered[-1]:.0%} ({len(ordered)})"


def report_jobs(outcomes: Sequence[Outcome]) -> None:
    for figure in ("allocated_bytes", "reserved_bytes", "process_bytes"):
        print(f"  {figure}: {spread([each.error(figure) for each in outcomes if figure in each.job.measured])}")
    real = [each.job.measured["reserved_bytes"] + each.estimate.parts["context"] for each in outcomes]
    above = [each.estimate.high_bytes / size - 1 for each, size in zip(outcomes, real, strict=True)]
    print(f"  the upper end covers {mean(each >= 0 for each in above):.1%}, and is {median(above):.1%} above")


def report_limits(defaults: Defaults) -> None:
    errors, lost = [], []
    for job in h200.jobs("limits.csv"):
        at, real = under_cap(job, left_out(job, defaults)), job.measured["largest_batch"]
        largest = Search(lambda batch, at=at: fitting(at(batch)), 1, 2**20).run()
        errors.append(largest / real - 1)
        lost.append(1 - next(each for each in range(largest, 0, -1) if at(each).verdict == "fits") / real)
    print(f'  largest batch: {spread(errors)}; "fits" ends {spread(lost)} below it, and {min(lost):.0%} at least')


def published_margin(runs: Sequence[Published]) -> float:
    """Nothing is fitted to these runs, so their misses show another chip, another cuDNN and an unknown script."""
    load = cache(calc.load)
    estimates = [calc.estimate(load(run.graph), replace(run.scenario, calibration="default")) for run in runs]
    errors = [getattr(each, run.measure) / run.bytes - 1 for each, run in zip(estimates, runs, strict=True)]
    print(f"Published runs: {spread(errors)}")
    return round(float(np.quantile(np.abs(errors), 0.9)), 3)


def derived(graphs: Path) -> Defaults:
    defaults = replace(shipped(), **context_terms(), **measured_context_terms(shipped()))
    outcomes = [outcome(job, left_out(job, defaults)) for job in h200.jobs()]
    by_mode = {mode: margins([each for each in outcomes if each.job.scenario.mode == mode]) for mode in MODES}
    return replace(
        defaults,
        margin_of_reserved={mode: each[0] for mode, each in by_mode.items()},
        margin_of_scratch={mode: each[1] for mode, each in by_mode.items()},
        margin_when_full=margin_when_full(defaults),
        published_margin_of_reserved=published_margin(published_runs(graphs)),
    )


def report(defaults: Defaults) -> None:
    print("On the H200 with each model left out, as median / 90th percentile / worst (cases)")
    outcomes = [outcome(job, left_out(job, defaults)) for job in h200.jobs()]
    report_jobs(outcomes)
    report_limits(defaults)
    for mode in MODES:
        print(f"Jobs with convolutions, {mode}")
        report_jobs([each for each in outcomes if each.scratch_bytes and each.job.scenario.mode == mode])
    print("Jobs without")
    report_jobs([each for each in outcomes if not each.scratch_bytes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", type=Path, nargs="?", metavar="GRAPHS")
    if graphs := parser.parse_args().graphs:
        final = derived(graphs)
        SHIPPED.write_text(json.dumps(asdict(final), indent=2) + "\n", encoding="utf-8")
    report(final if graphs else shipped())
