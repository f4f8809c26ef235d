"""Capture architectures, and score the estimates against the test double. Needs the `sweep` extra.

    python -m tests.tools.sweep_capture FOLDER [NAME...] [--measured FOLDER]

Each is captured at batch 2, and scored at other batches and sizes. Captures and measurements are kept in the folder.
"""

import argparse
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

import calc
from tests import drycuda
from tests.pytorch_sim.real import in_fresh_process
from tests.tools.sweep import OPTIONS, jobs, measure, scenario_of, summary
from tests.tools.zoo import FURTHER, ZOO

SCORED = (0, 1, 2, 3, 5, 7)  # of the sweep's jobs: each mode and precision, and half of them at the second size too


def measure_all(names, folder):
    for name in names:
        model, rows = ZOO[name].build(), []
        for job in (job for index, job in enumerate(jobs(ZOO[name])) if index in SCORED):
            with suppress(RuntimeError, ValueError):  # some models refuse the second size
                if peaks := in_fresh_process(measure, name, model, job):
                    rows.append({"job": job, "allocated": peaks.allocated_bytes})
        (folder / f"{name}.json").write_text(json.dumps(rows))


def errors(name, folder, measurements):
    """(job, relative error of the allocated peak), through the saved file."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        calc.capture(ZOO[name].build(), *ZOO[name].examples()).save(path)
    model = calc.load(path)
    for row in json.loads(measurements.read_text()):
        yield row["job"], calc.estimate(model, scenario_of(row["job"])).allocated_bytes / row["allocated"] - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--measured", type=Path, help="a folder of tests.tools.sweep, whose measurements will do")
    options = parser.parse_args()
    folder, names = options.folder, options.names or FURTHER
    folder.mkdir(parents=True, exist_ok=True)
    kept = {name: (options.measured or folder) / f"{name}.json" for name in names}
    kept = {name: path if path.exists() else folder / path.name for name, path in kept.items()}
    if lacking := [name for name in names if not kept[name].exists()]:
        drycuda.call(measure_all, lacking, folder, cards=["t4", "a100", "a100"], timeout=None)
    by_suite = defaultdict(list)
    for name in names:
        found = list(errors(name, folder, kept[name]))
        for job, error in found:
            by_suite["options" if job.keys() & OPTIONS else job.get("mode", "infer")].append(error)
        job, error = max(found, key=lambda each: abs(each[1]))
        print(f"{name:16} worst {error:+6.1%} {job}", flush=True)
    for suite, found in sorted(by_suite.items()):
        print(f"{suite}: {summary(found)}, worst {max(found, key=abs):+.1%}")


if __name__ == "__main__":
    main()
