"""The reference models as the calculator sees them: ONNX graphs, read like any user's file."""

from functools import cache
from pathlib import Path

from calc.bundled import DATA
from calc.devices import Card, Correction
from calc.estimation import estimate_on
from calc.graph import Model, load
from calc.result import Estimate
from calc.scenario import Scenario
from calibrate.messages import Job
from calibrate.references import REFERENCES


def graph_path(name: str) -> Path:
    """The graphs ship without weights, so that calibrating needs no exporter."""
    return DATA / "reference" / f"{name}.onnx"


def predict(job: Job, card: Card, correction: Correction) -> Estimate:
    reference = REFERENCES[job.model]
    scenario = Scenario(
        mode=job.mode,
        batch=job.batch,
        image=reference.image,
        sequence=reference.sequence,
        precision=job.precision,
        allocator=job.allocator,
        optimizer="adamw",
        loss="cross-entropy",
        dropout=False,
        tied_embeddings=False,
    )
    return estimate_on(_model(job.model), scenario, card, correction)


@cache
def _model(name: str) -> Model:
    return load(graph_path(name))
