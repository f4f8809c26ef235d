"""Derive data/default_correction.json from the figures in data/published/, and print its error.

GRAPHS is a folder with the ONNX files that runs.csv names. Each is torchvision's model of that name, exported in
evaluation mode with free batch and image axes; the weights are not needed.
"""

import argparse
import csv
import json
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import linear_regression, mean, median

import numpy

from calc.core.bundled import DATA
from calc.core.units import MIB
from calc.devices import Correction
from calc.devices.catalogue import catalogue
from calc.devices.defaults import SHIPPED, Defaults
from calc.estimation import estimate_on
from calc.graph import load
from calc.scenario import Scenario

MULTIPLES = [eighths / 8 for eighths in range(25)]
NEIGHBOURHOOD = 0.25  # fragmentation makes the error jump between close multiples, so each is judged with those nearby
FEW_WORKSPACES = 0.05  # likely scratch below this share of the reserved bytes
CARDS = {card.id: card for card in catalogue()}


@dataclass(frozen=True)
class Published:
    graph: Path
    scenario: Scenario
    measure: str
    bytes: int

    @property
    def model(self):
        return re.split(r"_\d+px|\.", self.graph.name)[0]


@dataclass(frozen=True)
class Outcome:
    run: Published
    predicted: int
    reserved: int
    scratch: int

    @property
    def error(self):
        return self.predicted / self.run.bytes - 1


def table(name):
    with (DATA / "published" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def published_runs(graphs):
    settings = ("batch", "image", "gpu", "mode", "precision", "optimizer")
    return [
        Published(
            graphs / row["graph"],
            Scenario(**{key: row[key] for key in settings}),
            row["measure"],
            int(row["mib"]) * MIB,
        )
        for row in table("runs.csv")
    ]


@cache
def context_terms():
    """The upper end of each report, since training loads the most kernels and too little gives a wrong "fits"."""
    reports = table("contexts.csv")
    points = [(mean(threads(card) for card in row["cards"].split()), int(row["most_mib"])) for row in reports]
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


def threads(card):
    return CARDS[card].multiprocessors * CARDS[card].threads_per_multiprocessor


def with_multiple(multiple):
    return Defaults(**context_terms(), workspace_multiple=multiple, margin_of_reserved=0, margin_of_scratch=0)


def correction(defaults, run):
    return defaults.correction(CARDS[run.scenario.gpu], "pytorch", run.scenario.mode)


model_at = cache(load)


@cache
def outcome(run, multiple):
    known, scratch = correction(with_multiple(multiple), run), [0]

    def workspace(call):
        scratch.append(call.likely_scratch_bytes)
        return known.workspace(call)

    plain = Correction("", known.capacity_bytes, known.context_bytes, workspace=workspace)
    estimate = estimate_on(model_at(run.graph), run.scenario, CARDS[run.scenario.gpu], plain)
    return Outcome(run, getattr(estimate, run.measure), estimate.reserved_bytes, max(scratch))


def fit(runs, multiples):
    def error_near(multiple):
        nearby = [each for each in multiples if abs(each - multiple) <= NEIGHBOURHOOD]
        return mean(abs(outcome(run, each).error) for run in runs for each in nearby)

    defaults = with_multiple(min(multiples, key=error_near))
    outcomes = [outcome(run, defaults.workspace_multiple) for run in runs]
    # Runs with few workspaces show what fragmentation and the unknown training script do, either way.
    few = [each for each in outcomes if each.scratch < FEW_WORKSPACES * each.reserved]
    defaults = replace(defaults, margin_of_reserved=round(numpy.quantile([abs(each.error) for each in few], 0.9), 3))
    # Workspaces have to explain whatever that leaves uncovered, and may always be as large again.
    uncovered = [(each.run.bytes - high(defaults, each)) / each.scratch for each in outcomes if each not in few]
    return replace(defaults, margin_of_scratch=round(max(defaults.workspace_multiple, *uncovered), 2))


def high(defaults, each):
    return each.predicted + correction(defaults, each.run).above.bytes_for(each.reserved, each.scratch)


def each_model_left_out(runs, multiples):
    fits = {model: fit([run for run in runs if run.model != model], multiples) for model in {run.model for run in runs}}
    return [(fits[run.model], outcome(run, fits[run.model].workspace_multiple)) for run in runs]


def report(title, judged):
    """Returns the mean error."""
    errors = sorted(abs(each.error) for _, each in judged)
    bounds = [(high(defaults, each), each) for defaults, each in judged if each.run.measure == "process_bytes"]
    print(
        f"{title}: mean {mean(errors):.1%}, median {median(errors):.1%}, "
        f"90th percentile {errors[len(errors) * 9 // 10]:.1%}, lowest {min(each.error for _, each in judged):+.1%}; "
        f"the upper bound covers {sum(each.run.bytes <= bound for bound, each in bounds)} of {len(bounds)}, "
        f"{median(bound / each.predicted - 1 for bound, each in bounds):.0%} above the estimate"
    )
    return mean(errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, metavar="GRAPHS")
    runs = published_runs(parser.parse_args().graphs)
    without = report("No workspace", each_model_left_out(runs, [0]))
    helps = report("A workspace, each model left out", each_model_left_out(runs, MULTIPLES)) < without
    final = fit(runs, MULTIPLES if helps else [0])
    report(
        "As shipped, on the runs that it was fitted to",
        [(final, outcome(run, final.workspace_multiple)) for run in runs],
    )
    SHIPPED.write_text(json.dumps(asdict(final), indent=2) + "\n", encoding="utf-8")
