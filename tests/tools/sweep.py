"""Export further architectures, measure them on the test double, and score the estimates. Needs the `sweep` extra.

    python -m tests.tools.sweep FOLDER [NAME...] [--stack-traces]

Graphs and measurements are kept in the folder, so that a second run only scores. The first takes over an hour.
"""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path

from transformers.integrations import sdpa_attention

import calc
from tests import drycuda
from tests.pytorch_sim.export import export, without_stack_traces, without_weights
from tests.pytorch_sim.real import in_fresh_process
from tests.tools.zoo import FURTHER, ZOO, blocks_of

VISIBLE = {"t4": "0", "a100-80gb": "1,2"}
OPTIONS = ("accumulate", "allocator", "strategy", "checkpointing")


def jobs(architecture):
    if architecture.kind == "image":
        usual = {"batch": 32, "image": architecture.size}
        other = {"batch": 7, "image": (540, 960) if architecture.resizable else architecture.size}
    else:
        usual, other = {"batch": 8, "sequence": 512}, {"batch": 24, "sequence": 100}
    for size in (usual, other):
        yield size
        yield size | {"precision": "fp16"}
        yield size | {"mode": "train", "optimizer": "sgd-momentum"}
        yield size | {"mode": "train", "precision": "amp-bf16"}
    yield usual | {"precision": "amp-fp16"}
    train = usual | {"mode": "train"}
    yield train | {"batch": 2, "optimizer": "adam"}
    yield train | {"optimizer": "adamw-fused", "precision": "bf16"}
    yield train | {"optimizer": "adam", "precision": "amp-fp16", "gpu": "t4"}
    yield train | {"optimizer": "sgd", "accumulate": 4}
    yield train | {"allocator": "pytorch-expandable"}
    yield train | {"strategy": "ddp", "gpus": 4}
    yield train | {"strategy": "data-parallel", "gpus": 2}
    if architecture.kind != "image":
        yield train | {"batch": 48, "sequence": 128}
        yield train | {"checkpointing": "blocks"}
        yield train | {"strategy": "fsdp", "gpus": 4}


def scenario_of(job):
    return calc.Scenario(**{"gpu": "a100-80gb", "calibration": "none"} | job)


def measure(name, model, job):
    os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE[scenario_of(job).gpu]
    return ZOO[name].measure(scenario_of(job), model)


def measure_all(name):
    model, rows = ZOO[name].build(), []
    for job in jobs(ZOO[name]):
        if not blocks_of(model) and (job.get("checkpointing") or job.get("strategy") == "fsdp"):
            continue
        try:
            if peaks := in_fresh_process(measure, name, model, job):
                rows.append({"job": job, "allocated": peaks.allocated_bytes, "reserved": peaks.reserved_bytes})
        except (RuntimeError, ValueError) as error:
            print(f"{name} can't run {job}: {error}")
    return rows


def export_all(name, folder):
    """With each exporter and free axes, and with the older one at batch 1 and baked-in sizes."""
    sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: False  # the older exporter can't write that: repeat the heads
    architecture, model = ZOO[name], ZOO[name].build()
    sizes = {1: "sequence"} if architecture.kind != "image" else {2: "height", 3: "width"}
    oldest = 13 if architecture.kind == "image" and architecture.resizable else 14  # 14 has fused attention
    free = {0: "batch"} | (sizes if architecture.resizable else {})
    for flavour, arguments in {
        "dynamo": ("dynamo", free),
        "script": ("script", free),
        "fixed": ("script", {}, oldest),
    }.items():
        if arguments[0] not in architecture.exporters:
            continue
        try:
            content = export(model, architecture.examples(batch=1 if flavour == "fixed" else 2), *arguments)
        except RuntimeError as error:
            print(f"{name} can't be exported as {flavour}: {str(error)[:100]}")
        else:
            (folder / f"{name}.{flavour}.onnx").write_bytes(without_weights(content))


def errors(name, folder, stack_traces):
    """(measure, relative error) for each graph and job. Only a file with baked-in sizes may refuse another size."""
    measurements = folder / f"{name}.json"
    if not measurements.exists():
        export_all(name, folder)
        measurements.write_text(json.dumps(drycuda.call(measure_all, name, cards=["t4", "a100", "a100"])))
    for path in sorted(folder.glob(f"{name}.*.onnx")):
        model = calc.load(path if stack_traces else without_stack_traces(path.read_bytes()))
        for row in json.loads(measurements.read_text()):
            scenario = scenario_of(row["job"])
            try:
                estimate = calc.estimate(model, scenario)
            except calc.Error:
                if ".fixed." in path.name and (scenario.image or (scenario.sequence,)) != ZOO[name].size:
                    continue
                raise
            suite = "options" if row["job"].keys() & OPTIONS else scenario.mode
            for figure in ("allocated", "reserved"):
                yield f"{suite} {figure}", getattr(estimate, f"{figure}_bytes") / row[figure] - 1


def summary(found):
    found = sorted(map(abs, found))
    return f"median {found[len(found) // 2]:.2%}, p90 {found[len(found) * 9 // 10]:.1%}, {len(found)} cases"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--stack-traces", action="store_true", help="keep those that the dynamo exporter writes")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    by_measure = defaultdict(list)
    for name in options.names or FURTHER:
        found = list(errors(name, options.folder, options.stack_traces))
        for label, error in found:
            by_measure[label].append(error)
        worst = max((each for each in found if "allocated" in each[0]), key=lambda each: abs(each[1]))
        print(f"{name:16} worst {worst[1]:+6.1%} ({worst[0]})", flush=True)
    for label, found in sorted(by_measure.items()):
        print(f"{label}: {summary(found)}")


if __name__ == "__main__":
    main()
