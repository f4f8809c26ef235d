"""Fit data/efficiencies.json to published step times, and print the errors with each card and each model left out.

    python -m data.scripts.derive_efficiencies FOLDER [--rows] [--write]

FOLDER holds speed.csv, with the graphs/ and the configs/ that it names.
"""

import csv
import json
import sys
from collections import Counter
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import calc
from calc.devices import Card
from calc.devices.kernels.rates import FITTED, Efficiencies, fitted, published_peaks
from calc.engine.timing import elapsed, kernel_seconds
from calc.traces.kernels import Columns

# Where the fit starts, and what holds a constant that the runs say little about.
PRIOR = {
    "memory": 0.85,
    "elements_per_clock": 3.0,
    "product": 0.75,
    "convolution": 0.6,
    "depthwise": 0.15,
    "flash_attention": 0.7,
    "efficient_attention": 0.4,
    "picojoules": 1.5,
    "process_exponent": 1.5,
    "launch_seconds": 20e-6,
}
SHARES = np.array([1e-3 < value < 1 for value in PRIOR.values()])  # of a peak, so none may pass 1
PRIOR_WEIGHT = 0.3  # in runs
OUTLIER = 0.1  # a log error beyond this counts by its size, not by its square


class Run(NamedTuple):
    model: str
    source: str
    card: Card
    kernels: Columns
    seconds: float
    label: str


def read(folder):
    load = cache(calc.load)
    with (folder / "speed.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            path = folder / (f"graphs/{row['graph']}" if row["graph"] else f"configs/{row['model']}.json")
            settings = {name: value for name, value in row.items() if value and name not in ("graph", "model")}
            seconds, source = float(settings.pop("step_seconds")), settings.pop("source")
            estimate = calc.estimate(load(path), calc.Scenario(**settings, calibration="none"))
            (kernels,) = estimate._trace.kernels
            yield Run(path.stem, source, estimate.card, kernels.columns, seconds, " ".join(settings.values()))


def errors(efficiencies, runs):
    """The logarithm of predicted over measured."""
    rates = {card: efficiencies.rates(card, published_peaks()[card.id]) for card in {run.card for run in runs}}
    shares = (elapsed(run.kernels, kernel_seconds(run.kernels, rates[run.card]), rates[run.card]) for run in runs)
    return np.log([sum(each.values()) / run.seconds for each, run in zip(shares, runs, strict=True)])


def fit(runs):
    """Gauss-Newton on the constants' logarithms, with Huber's weights. Runs on one machine share its quirks."""
    machines = Counter((run.source, run.card) for run in runs)
    shares = np.array([machines[run.source, run.card] ** -0.5 for run in runs])

    def at(logs) -> Efficiencies:
        return replace(fitted(), **dict(zip(PRIOR, np.exp(logs).tolist(), strict=True)))

    prior = np.log([*PRIOR.values()])
    logs, unit = prior, np.eye(len(prior))
    for _ in range(8):
        now = errors(at(logs), runs)
        slopes = np.stack([(errors(at(logs + 0.02 * axis), runs) - now) / 0.02 for axis in unit], 1)
        weighted = slopes.T * (shares / shares.mean() * OUTLIER / np.maximum(np.abs(now), OUTLIER))
        step = np.linalg.solve(weighted @ slopes + PRIOR_WEIGHT * unit, weighted @ now + PRIOR_WEIGHT * (logs - prior))
        logs = np.minimum(logs - np.clip(0.7 * step, -0.3, 0.3), np.where(SHARES, 0, np.inf))
    return at(logs)


def left_out(runs, groups):
    found = np.zeros(len(runs))
    for group in dict.fromkeys(groups):
        out = np.array(groups) == group
        kept, tried = ([run for run, is_out in zip(runs, out, strict=True) if is_out == side] for side in (False, True))
        found[out] = errors(fit(kept), tried)
    return found


def summary(found):
    sizes = np.abs(np.expm1(found))
    middle, tail, bias = np.median(sizes), np.quantile(sizes, 0.9), np.expm1(np.median(found))
    return f"{len(sizes)} runs, median {middle:.1%}, 90th percentile {tail:.1%}, bias {bias:+.0%}"


def main(folder, *flags):
    runs = list(read(Path(folder)))
    best = fit(runs)
    found = errors(best, runs)
    for run, error in zip(runs, found, strict=True) if "--rows" in flags else ():
        print(f"{np.expm1(error):+5.0%} {run.model} {run.label}")
    print(best, f"\nFitted to all: {summary(found)}")
    unseen = []
    for title, groups in (
        {
            "card": [run.card.id for run in runs],
            "model": [run.model for run in runs],
            "source": [run.source for run in runs],
        }.items()
        if "--quick" not in flags
        else ()
    ):
        unseen.append(left_out(runs, groups))
        print(f"Each {title} left out: {summary(unseen[-1])}")
        for group in dict.fromkeys(groups):
            print(f"    {group}: {summary(unseen[-1][np.array(groups) == group])}")
    if "--write" in flags:
        low, high = np.exp(-np.quantile(np.concatenate(unseen), [0.95, 0.05]))  # nine in ten runs lie between
        rounded = {name: float(f"{value:.3g}") for name, value in asdict(replace(best, low=low, high=high)).items()}
        FITTED.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
