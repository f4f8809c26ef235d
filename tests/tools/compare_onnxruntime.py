"""Score the simulation of ONNX Runtime against the real one on the test double.

    python -m tests.tools.compare_onnxruntime MODEL.onnx... [--batch 1 16] [--sequence 256] [--image 320x320]

Sizes apply where a model leaves them free. Absent weights are zeros. With --kernels it lists both first runs.
"""

import argparse
from pathlib import Path
from statistics import median

import calc
from calc.core.units import MIB
from calc.runtimes.registry import at_sizes
from tests.onnxruntime_sim.compare import measured, simulated
from tests.onnxruntime_sim.real import STRATEGIES


def cases_for(path, options):
    model = calc.load(path)
    graph = at_sizes(model, calc.Scenario())
    free = [not isinstance(axis, int) or axis < 0 for axis in graph.declared(graph.inputs[0]).axes or ()]
    sizes = {
        name: getattr(options, name) for name in ("image", "sequence") if getattr(graph.sizes, name) and any(free[1:])
    }
    for allocator in STRATEGIES:
        for batch in options.batch if graph.sizes.batch and any(free[:1]) else [None]:
            yield path, calc.Scenario(allocator=allocator, batch=batch, **sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--sequence", type=int, default=256)
    parser.add_argument("--image", default="320x320")
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    errors = {allocator: [] for allocator in STRATEGIES}
    for path in options.models:
        try:
            cases = list(cases_for(path, options))
            truths = measured(cases)
        except calc.Error as error:
            print(f"{path.name}: refused: {error}")
            continue
        for (_, scenario), truth in zip(cases, truths, strict=True):
            label = f"{path.name} {scenario.allocator} batch={scenario.batch}"
            if isinstance(truth, str):
                print(f"{label}: does not run on the double: {truth[:200]}")
                continue
            ours = simulated(path, scenario)
            errors[scenario.allocator].append(abs(error := ours.reserved[-1] / truth.reserved[-1] - 1))
            steps = (f"{a / MIB:.1f}/{b / MIB:.1f}" for a, b in zip(ours.reserved, truth.reserved, strict=True))
            print(f"{error:+8.2%} {label}  MiB simulated/measured:", *steps, flush=True)
            for title, run in (("simulated", ours), ("measured", truth)) if options.kernels else ():
                print(title, *(" ".join(map(str, kernel)) for kernel in run.kernels), sep="\n  ")
    for allocator, found in errors.items():
        if found := sorted(found):
            tail = found[len(found) * 9 // 10]
            print(f"{allocator}: median {median(found):.2%}, p90 {tail:.2%}, worst {found[-1]:.1%}, {len(found)} cases")


if __name__ == "__main__":
    main()
