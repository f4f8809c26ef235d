"""The reference models as the calculator sees them: ONNX graphs, read like any user's file."""

from functools import cache
from math import prod
from pathlib import Path

import onnx

from calc.core.bundled import DATA
from calc.devices import Card, Correction
from calc.engine.result import Estimate
from calc.estimation import estimate_on
from calc.graph import load
from calc.network.model import Model
from calc.scenario import Scenario
from calibrate.messages import Workload
from calibrate.references import JOBS


def graph_path(name: str) -> Path:
    """The graphs ship without weights, so that calibrating needs no exporter."""
    return DATA / "reference" / f"{name}.onnx"


def with_zero_weights(name: str) -> bytes:
    """A file that a runtime can load."""
    model = onnx.load(graph_path(name), load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.ClearField("external_data")
            tensor.raw_data = bytes(prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    content: bytes = model.SerializeToString()
    return content


def predict(workload: Workload, card: Card, correction: Correction) -> Estimate:
    reference = JOBS[workload.model]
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
