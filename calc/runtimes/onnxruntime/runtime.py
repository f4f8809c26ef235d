"""ONNX Runtime's CUDA provider, as a runtime."""

from collections.abc import Iterator

from calc.core.errors import Error
from calc.devices.hardware import Hardware
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.network.shapes import Shapes
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Harm, Settings, Snippet, when
from calc.runtimes.interface import Framework
from calc.runtimes.onnxruntime.tracing import only_runs_here, trace
from calc.scenario import Scenario
from calc.sources.onnx.model import OnnxModel
from calc.traces.trace import Trace

_EXACT_ARENA = Snippet(
    "from onnxruntime import InferenceSession\n"
    'options = {{"arena_extend_strategy": "kSameAsRequested"}}\n'
    'session = InferenceSession(path, providers=[("CUDAExecutionProvider", options)])'
)
_TO_FP16 = Snippet(
    "from onnxruntime.transformers.float16 import convert_float_to_float16\nmodel = convert_float_to_float16(model)"
)


class OnnxRuntime(Framework):
    title = "ONNX Runtime"

    def adopts(self, model: Model, scenario: Scenario) -> bool:
        is_open = isinstance(model, OnnxModel) and not scenario.allocator and not scenario.needs_pytorch
        return is_open and only_runs_here(model.shapes(scenario))

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        if model.from_config:
            raise Error(
                "ONNX Runtime needs an ONNX file, and this is a config. Leave allocator out, or give the export."
            )
        return model.shapes(scenario)

    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        return {"allocator": scenario.allocator or "onnxruntime", "optimizer": None}

    def simulate(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool) -> Trace:
        return trace(model, scenario)

    def changes(self, model: Model, now: Estimate) -> Iterator[Change]:
        yield Change(
            "Grow the arena by only what is asked",
            Harm.SPEED,
            "The first runs are slower, and inputs of many shapes can fragment the arena.",
            _EXACT_ARENA,
            when(now.scenario.allocator == "onnxruntime", allocator="onnxruntime-exact"),
        )
        yield common.smaller_batch(now.scenario)
        yield common.half_weights(now, _TO_FP16)
        yield from common.smaller_inputs(now.scenario)
