"""Write the reference models' ONNX graphs, without their weights, to data/reference/."""

import torch

from calibrate.graphs import graph_path
from calibrate.models import BUILDERS
from calibrate.references import JOBS
from tests.pytorch_sim.export import export, without_weights


def exported(name):
    reference = JOBS[name]
    torch.manual_seed(0)
    example = torch.zeros(reference.input_shape(1), dtype=torch.long if reference.sequence else torch.float32)
    sizes = {2: "height", 3: "width"} if reference.image else {1: "sequence"} if reference.sequence else {}
    return without_weights(export(BUILDERS[name](), (example,), free_axes={0: "batch"} | sizes))


if __name__ == "__main__":
    for name in JOBS:
        graph_path(name).write_bytes(exported(name))
