"""Which runtime runs a job."""

from collections.abc import Mapping

from calc.core.errors import Error
from calc.network.model import Model, checked
from calc.network.shapes import Shapes, TensorInfo
from calc.runtimes.interface import Runtime
from calc.runtimes.llamacpp.runtime import LlamaCpp, Ollama
from calc.runtimes.onnxruntime.runtime import OnnxRuntime
from calc.runtimes.pytorch.runtime import PyTorch
from calc.runtimes.recorded.runtime import Recorded
from calc.runtimes.tensorflow import TensorFlow
from calc.runtimes.vllm.runtime import Vllm
from calc.scenario import Scenario

RUNTIMES: Mapping[str, Runtime] = {  # by `Scenario.runtime`
    "pytorch": PyTorch(),
    "onnxruntime": OnnxRuntime(),
    "tensorflow": TensorFlow(),
    "vllm": Vllm(),
    "llama.cpp": LlamaCpp(),
    "ollama": Ollama(),
    "recorded": Recorded(),
}


def runtime_for(model: Model, scenario: Scenario) -> Runtime:
    if not isinstance(scenario, Scenario):
        raise Error(f"Expected a calc.Scenario, not {type(scenario).__name__}. Build one: calc.Scenario(batch=8).")
    checked(model)
    return next((each for each in RUNTIMES.values() if each.adopts(model, scenario)), RUNTIMES[scenario.runtime])


def at_sizes(model: Model, scenario: Scenario) -> Shapes:
    return runtime_for(model, scenario).shapes(model, model.with_adapter(scenario))


def tensors(model: Model, scenario: Scenario | None = None) -> Mapping[str, TensorInfo]:
    """Every tensor by its name in the file, at the scenario's sizes.

        calc.tensors(model, calc.Scenario(batch=8))["logits"].shape

    Each has a `shape` and a `dtype`. Where a shape depends on the data it is a guess, and `exact` is False.
    """
    return dict(at_sizes(model, scenario or Scenario()).tensors)
