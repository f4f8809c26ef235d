"""Fit llama.cpp's four speed constants to published runs, and report the errors with each card and model left out."""

import csv
import json
import tarfile
from dataclasses import asdict
from functools import cache
from statistics import median
from typing import NamedTuple

import numpy as np

import calc
from calc.core.bundled import DATA
from calc.devices import find_card
from calc.devices.kernels.rates import Peaks, published_peaks
from calc.runtimes.llamacpp.buffers import Offload
from calc.runtimes.llamacpp.speed import FITTED, Efficiencies, Work, at_peak_rates, work_of
from calc.sources.gguf.model import GgufModel


class Run(NamedTuple):
    model: str
    gpu: str
    work: Work
    peaks: Peaks
    written: float
    read: float | None


@cache
def header(model: str) -> bytes:
    with tarfile.open(DATA / "measured/h200/gguf.tar.xz") as archive:
        file = archive.extractfile(f"{model}.gguf")
        assert file
        return file.read()


def runs() -> list[Run]:
    found = []
    for row in csv.DictReader((DATA / "published/llamacpp_speed.csv").read_text(encoding="utf-8").splitlines()):
        model = calc.load(header(row["model"]))
        assert isinstance(model, GgufModel)
        work, peaks = work_of(Offload(model.structure, model.structure.layers)), published_peaks()[row["gpu"]]
        read = float(row["prompt_tokens_per_second"] or 0) or None
        found.append(Run(row["model"], row["gpu"], work, peaks, float(row["tokens_per_second"]), read))
    return found


def fit(among: list[Run]) -> Efficiencies:
    """A token's time is linear in three of them, so least squares on its relative error finds those."""
    terms = [at_peak_rates(run.work, find_card(run.gpu), run.peaks) for run in among]
    shares = np.array(terms) * np.array([[run.written] for run in among])
    reading, unpacking, starting = np.linalg.lstsq(shares, np.ones(len(among)), rcond=None)[0].tolist()
    prompt = [2 * run.work.block_weights * run.read / run.peaks.fp32 for run in among if run.read]
    return Efficiencies(*(float(f"{each:.3g}") for each in (1 / reading, unpacking, starting, median(prompt or [1]))))


def main() -> None:
    every = runs()
    FITTED.write_text(json.dumps(asdict(fit(every)), indent=2) + "\n", encoding="utf-8")
    for left_out in "gpu", "model":
        errors: dict[str, list[float]] = {"writing": [], "prompts": []}
        for run in every:
            rates = fit([each for each in every if getattr(each, left_out) != getattr(run, left_out)])
            errors["writing"].append(rates.tokens_per_second(run.work, find_card(run.gpu), run.peaks) / run.written - 1)
            if run.read and left_out == "gpu":  # one model's prompts were timed
                errors["prompts"].append(rates.prompt_tokens_per_second(run.work, run.peaks) / run.read - 1)
        for name, each in errors.items():
            if each:
                middle, tail, worst = np.percentile(np.abs(each), [50, 90, 100])
                print(f"{name}, each {left_out} left out: median {middle:.1%}, p90 {tail:.1%}, worst {worst:.1%}")


if __name__ == "__main__":
    main()
