"""How far another release of cuDNN moves the H200's jobs, and whether the range covers that.

    python -m data.scripts.compare_cudnn

Each job is estimated as shipped, and again with the loaded cuDNN's own plans. cudnn_plans.py says how to choose one.
"""

from dataclasses import replace
from functools import cache
from statistics import mean

from calc.devices import Convolution
from calc.devices.defaults import default_correction
from calc.devices.kernels.workspace import shipped_rules
from calc.estimation import estimate_on
from data.scripts import h200
from data.scripts.cudnn_plans import RELEASE, first_workspace
from data.scripts.derive_defaults import H200, spread


@cache
def planned(call: Convolution) -> int:
    """As shipped where the engines need a device."""
    answer = None if call.depthwise or call.pointwise else first_workspace(H200.compute_capability, call)
    return shipped_rules(H200.compute_capability)(call) if answer is None else answer


if __name__ == "__main__":
    errors, covered, convolutional = [], [], {model for model, _ in h200.convolutions()}
    for job in (each for each in h200.jobs() if each.name in convolutional):
        default = default_correction(H200, "pytorch", job.scenario.mode)
        ours, theirs = (
            estimate_on(job.model, job.scenario, H200, each) for each in (default, replace(default, workspace=planned))
        )
        errors.append(ours.reserved_bytes / theirs.reserved_bytes - 1)
        covered.append(theirs.process_bytes <= ours.high_bytes)
    print(f"cuDNN {RELEASE}: reserved memory differs by {spread(errors)}; the upper end covers {mean(covered):.1%}")
