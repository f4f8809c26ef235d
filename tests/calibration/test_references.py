"""Whatever the simulator missed on a reference model would be laid on the card, so it must miss nothing."""

from itertools import product

import onnx
import pytest

from calc.devices import Correction
from calibrate.children import Children
from calibrate.graphs import graph_path, predict
from calibrate.messages import Task, Workload
from calibrate.references import JOBS, REFERENCES
from calibrate.targets import find_targets
from tests import drycuda

pytestmark = pytest.mark.frameworks


def structure(content):
    model = onnx.load_from_string(content)
    return [node.op_type for node in model.graph.node], [tuple(weight.dims) for weight in model.graph.initializer]


def measure_all():
    on_double = JOBS.keys() - {"lstm"}  # its spaces are cuDNN's, which tests/devices has from a real card
    jobs = [Workload(*each, 24, "pytorch") for each in product(on_double, ("train", "infer"), ("fp32", "amp-fp16"))]
    with Children() as children:
        card = find_targets(["cuda:0"], children)[0].device.card()
        return card, {job: children.call(Task("calibrate.frameworks.pytorch:run", (job,))) for job in jobs}


@pytest.mark.parametrize("name", JOBS)
def test_the_shipped_graph_is_that_of_the_module(name):
    from data.scripts.export_references import exported

    assert structure(graph_path(name).read_bytes()) == structure(exported(name))


def test_the_simulator_predicts_every_reference_job():
    card, measured = drycuda.call(measure_all, cards=["3060"])
    estimates = {job: predict(job, card, Correction("none")) for job in measured}
    fitted = [job for job in measured if job.model in REFERENCES]  # the check's models show their misses instead
    for figure, jobs in ("allocated_bytes", measured), ("reserved_bytes", fitted):
        assert {job: getattr(estimates[job], figure) for job in jobs} == pytest.approx(
            {job: getattr(measured[job], figure) for job in jobs}, rel=0.01
        )
