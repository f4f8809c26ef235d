"""Capture workloads with their own losses, and score the estimates against their measurements on the test double.

    python -m tests.tools.score_captured_workloads TRUTH FOLDER [NAME...]

TRUTH holds workloads.py, which lists what it needs, and workloads.csv. Each workload is captured at the size of its
first job and a batch of 3, which no job has. Captures are kept in the folder.
"""

import argparse
import csv
import sys
import warnings
from collections import defaultdict
from importlib import import_module
from itertools import cycle
from pathlib import Path

import torch

import calc
from tests.tools.sweep import scenario_of, summary

BATCH = 3


class Step(torch.nn.Module):
    """What the measured loop calls. It holds the second result of `loss` until backward ends."""

    def __init__(self, task, mode):
        super().__init__()
        self.task, self.mode = task, mode

    def forward(self, **inputs):
        if self.training != (self.mode == "train"):
            raise NotImplementedError("each mode has its own capture, as a task folds its norms for inference")
        if self.training:
            return dict(zip(("loss", "held"), self.task.loss(*inputs.values()), strict=True))
        return self.task(*inputs.values())


def give_boxes_an_area(model, arguments):
    """The measured ones are all zeros, which only passes torchvision's check where no kernel runs."""
    for target in arguments[1]:
        target["boxes"][:, 2:] = 100


def captured(workloads, name, mode, path):
    if not path.exists():
        torch.manual_seed(0)
        workload = workloads.WORKLOADS[name]
        task, shapes = workload.build(), {key: (BATCH, *shape[1:]) for key, shape in workload.sizes[0].items()}
        if mode == "infer":
            task.deploy(exporting=False)
        elif isinstance(task, workloads.Detector):
            task.model.register_forward_pre_hook(give_boxes_an_area)
        inputs = dict(zip(shapes, workloads.make_inputs(shapes, torch.float32, "cpu"), strict=True))
        with warnings.catch_warnings(action="ignore"):
            calc.capture(Step(task, mode).train(mode == "train"), **inputs).save(path)
    return calc.load(path)


def errors(workloads, name, rows, folder):
    usual, other = workloads.WORKLOADS[name].sizes
    for row, shapes in zip(rows, cycle([usual, usual, other])):
        job = {key: row[key] for key in ("mode", "precision", "optimizer") if row[key]} | {"shapes": shapes}
        model = captured(workloads, name, row["mode"], folder / f"{name}.{row['mode']}.onnx")
        yield row["mode"], calc.estimate(model, scenario_of(job)).allocated_bytes / int(row["allocated_bytes"]) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("truth", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(options.truth))
    workloads, by_mode = import_module("workloads"), defaultdict(list)
    table = list(csv.DictReader((options.truth / "workloads.csv").read_text().splitlines()))
    for name in options.names or workloads.WORKLOADS:
        rows = [row for row in table if Path(row["graph"]).stem == name]
        found = list(errors(workloads, name, rows, options.folder))
        print(f"{name:16}", *(f"{mode} {error:+6.2%}" for mode, error in found), flush=True)
        for mode, error in found:
            by_mode[mode].append(error)
    for mode, found in by_mode.items():
        print(f"{mode}: {summary(found)}, worst {max(found, key=abs):+.1%}")


if __name__ == "__main__":
    main()
