"""The reference models as the calculator sees them: ONNX graphs, read like any user's file."""

from functools import cache
from pathlib import Path

from calc.bundled import DATA
from calc.devices import Card, Correction
from calc.estimation import estimate_on
from calc.graph import load
from calc.network.model import Model
from calc.result import Estimate
from calc.scenario import Scenario
from calibrate.messages import Workload
from calibrate.references import REFERENCES


def graph_path(name: str) -> Path:
    """The graphs ship without weights, so that calibrating needs no exporter."""
    return DATA / "reference" / f"{name}.onnx"


def predict(workload: Workload, card: Card, correction: Correction) -> Estimate:
    reference = REFERENCES[workload.model]
    scenario = Scenario(
        mode=workload.mode,
        batch=workload.batch,
        image=reference.image,
        sequence=reference.sequence,
        precision=workload.precision,
        allocator=workload.allocator,
        optimizer="adamw",
        loss="cross-entropy",
        dropout=False,
        tied_embeddings=False,
    )
    return estimate_on(_model(workload.model), scenario, card, correction)


@cache
def _model(name: str) -> Model:
    return load(graph_path(name))
