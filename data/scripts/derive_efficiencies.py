"""Fit data/efficiencies.json to step times, and print the errors with each card and each model left out.

    python -m data.scripts.derive_efficiencies FOLDER [--rows] [--write]

The runs are the H200's in data/measured/h200, and published ones: FOLDER holds their speed.csv, with the graphs/ and
the configs/ of the language models.
"""

import csv
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import calc
from calc.devices import Card
from calc.devices.kernels.rates import FITTED, Efficiencies, published_peaks
from calc.engine.timing import elapsed, kernel_seconds
from calc.network.model import Model
from calc.traces.kernels import Columns
from data.scripts import h200

Numbers = NDArray[np.float64]

# Where the fit starts, and what holds a constant that the runs say little about. The card's are single operators'.
PRIOR = {
    "memory": 0.88,
    "product": 0.73,
    "fp32_product": 0.78,
    "convolution": 0.75,
    "flash_attention": 0.8,
    "efficient_attention": 0.4,
    "fp32_attention": 0.85,
    "picojoules": 1.5,
    "fp32_picojoules": 7.0,
    "process_exponent": 1.9,
    "launch_seconds": 12e-6,
    "least_seconds": 2e-6,
    "step_seconds": 4e-6,
    "recording": 1.4,
    "backward": 1.0,
    "streams/fused": 0.75,
    "streams/foreach": 0.8,
    "per_clock/strided": 2.8,
    "per_clock/relayout": 2.6,
    "per_clock/reduction": 5.0,
    "per_clock/row norm": 6.0,
    "per_clock/channel norm": 2.0,
    "per_clock/pooling": 0.27,
    "per_clock/interpolation": 3.3,
    "per_clock/scatter": 0.6,
    "per_clock/unaligned product": 920.0,
    "per_clock/older convolution": 1200.0,
    "per_clock/direct convolution": 280.0,
    "per_clock/depthwise": 12.5,
    "per_clock/cudnn depthwise": 60.0,
    "calls/product": 2.0,
    "calls/convolution": 3.0,
    "calls/attention": 5.0,
    "calls/norm": 2.5,
    "calls/foreach": 2.0,
    "calls/time step": 0.8,
}
SHARES = np.array([name in ("memory", "product", "fp32_product", "convolution") or "streams" in name for name in PRIOR])
PRIOR_WEIGHT = 0.5  # in runs
MOST_OF_A_PEAK = 0.92  # which the H200's largest copies and sums come close to
OUTLIER = 0.05  # a log error beyond this counts by its size, not by its square
BUSY_CARD, BUSY_HOST, PUBLISHED = "H200, busy card", "H200, busy host", "published"
_LAUNCHING = 0.8  # of a step. Beyond it, the time is mostly the host's


class Run(NamedTuple):
    model: str
    source: str
    card: Card
    kernels: Columns
    seconds: float
    label: str

    @property
    def table(self) -> str:
        return self.source if self.source in (BUSY_CARD, BUSY_HOST) else PUBLISHED


def read(folder: Path) -> Iterator[Run]:
    load = cache(calc.load)
    with (folder / "speed.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            path = folder / (f"graphs/{row['graph']}" if row["graph"] else f"configs/{row['model']}.json")
            settings: dict[str, Any] = {
                key: cell for key, cell in row.items() if cell and key not in ("graph", "model")
            }
            seconds, source = float(settings.pop("step_seconds")), settings.pop("source")
            yield _run(path.name.split(".onnx")[0], source, load(path), calc.Scenario(**settings), seconds)
    for table in "jobs.csv", "llm.csv":
        for job in h200.jobs(table):
            if seconds := job.seconds.get("step_seconds", 0):
                source = BUSY_CARD if job.seconds.get("host_seconds", seconds) < _LAUNCHING * seconds else BUSY_HOST
                model = load(folder / f"configs/{job.name}.json") if table == "llm.csv" else job.model
                yield _run(job.name, source, model, job.scenario, seconds)


def _run(name: str, source: str, model: Model, scenario: calc.Scenario, seconds: float) -> Run:
    estimate = calc.estimate(model, replace(scenario, calibration="none"))
    assert estimate.card
    assert estimate._trace
    label = " ".join(map(str, scenario.settings().values()))
    return Run(name, source, estimate.card, estimate._trace.kernels[0].columns, seconds, label)


def efficiencies(logs: Numbers) -> Efficiencies:
    fields: dict[str, Any] = {"low": 1, "high": 1}
    for name, value in zip(PRIOR, np.exp(logs).tolist(), strict=True):
        table, _, key = name.rpartition("/")
        (fields.setdefault(table, {}) if table else fields)[key] = value
    return Efficiencies(**fields)


def errors(logs: Numbers, runs: Sequence[Run]) -> Numbers:
    """The logarithm of predicted over measured."""
    constants = efficiencies(logs)
    rates = {card: constants.rates(card, published_peaks()[card.id]) for card in {run.card for run in runs}}
    shares = (elapsed(run.kernels, kernel_seconds(run.kernels, rates[run.card]), rates[run.card]) for run in runs)
    return np.log([sum(each.values()) / run.seconds for each, run in zip(shares, runs, strict=True)])


def slopes_at(logs: Numbers, runs: Sequence[Run]) -> Numbers:
    now = errors(logs, runs)
    return np.stack([(errors(logs + 0.02 * axis, runs) - now) / 0.02 for axis in np.eye(len(logs))], 1)


def fit(runs: Sequence[Run], logs: Numbers, slopes: Numbers) -> Numbers:
    """Gauss-Newton on the constants' logarithms, with Huber's weights. Runs on one machine share its quirks."""
    machines = Counter((run.source, run.card) for run in runs)
    shares = np.array([machines[run.source, run.card] ** -0.25 for run in runs])
    prior, held = np.log([*PRIOR.values()]), PRIOR_WEIGHT * np.eye(len(PRIOR))
    for _ in range(4):
        now, step = errors(logs, runs), np.zeros(len(logs))
        for _ in range(8):
            weighted = slopes.T * (shares / shares.mean() * OUTLIER / np.maximum(np.abs(now - slopes @ step), OUTLIER))
            step = np.linalg.solve(weighted @ slopes + held, weighted @ now + held @ (logs - prior))
        logs = np.minimum(logs - np.clip(0.7 * step, -0.3, 0.3), np.where(SHARES, np.log(MOST_OF_A_PEAK), np.inf))
    return logs


def left_out(runs: Sequence[Run], groups: Sequence[object], logs: Numbers, slopes: Numbers) -> Numbers:
    """Each run's error under the constants that are fitted without its group."""
    found = np.zeros(len(runs))
    for group in dict.fromkeys(groups):
        out = np.array([each == group for each in groups])
        kept, tried = ([run for run, is_out in zip(runs, out, strict=True) if is_out == side] for side in (False, True))
        found[out] = errors(fit(kept, logs, slopes[~out]), tried)
    return found


def report(title: str, found: Numbers, runs: Sequence[Run]) -> None:
    for table in BUSY_CARD, BUSY_HOST, PUBLISHED:
        own = found[[run.table == table for run in runs]]
        middle, tail = np.quantile(np.abs(np.expm1(own)), [0.5, 0.9])
        print(f"{title}, {table}: {len(own)} runs, {middle:.1%} / {tail:.1%}, bias {np.expm1(np.median(own)):+.0%}")


def _rounded(value: Any) -> Any:
    return {key: _rounded(each) for key, each in value.items()} if isinstance(value, Mapping) else float(f"{value:.3g}")


def derive(runs: Sequence[Run], flags: Sequence[str]) -> None:
    logs = np.log([*PRIOR.values()])
    for _ in range(2):
        logs = fit(runs, logs, slopes := slopes_at(logs, runs))
    found = errors(logs, runs)
    for run, error in zip(runs, found, strict=True) if "--rows" in flags else ():
        print(f"{np.expm1(error):+5.0%} {run.table}: {run.model} {run.label}")
    report("Fitted to all", found, runs)
    if "--quick" not in flags:
        found = left_out(runs, [h200.fold_of(run.model) for run in runs], logs, slopes)
        report("Each model left out", found, runs)
        by_card = left_out(runs, [run.card.id for run in runs], logs, slopes)
        report("Each card left out", by_card, runs)
        found = np.where([run.table == PUBLISHED for run in runs], by_card, found)
    low, high = np.exp(-np.quantile(found, [0.95, 0.05]))  # nine in ten runs lie between
    constants = _rounded(asdict(replace(efficiencies(logs), low=low, high=high)))
    print(constants)
    if "--write" in flags:
        FITTED.write_text(json.dumps(constants, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    derive([*read(Path(sys.argv[1]))], sys.argv[2:])
