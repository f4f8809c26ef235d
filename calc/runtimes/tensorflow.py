"""TensorFlow, approximately: PyTorch's tensors in TensorFlow's arena."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from calc.core.notes import Note
from calc.devices.hardware import Hardware
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Snippet
from calc.runtimes.interface import Job
from calc.runtimes.pytorch.runtime import PyTorch
from calc.scenario import Scenario
from calc.traces.trace import Trace


class TensorFlow(PyTorch):
    title = "TensorFlow"

    def simulate(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool) -> Trace:
        return replace(super().simulate(model, scenario, hardware, worst_case), timed=False)

    def notes(self, job: Job) -> Iterable[Note]:
        return ()

    def changes(self, model: Model, now: Estimate) -> Iterator[Change]:
        accumulating = "optimizer = keras.optimizers.AdamW(gradient_accumulation_steps={accumulate})"
        yield common.smaller_batch(now.scenario)
        yield common.mixed_precision(now, _keras('keras.mixed_precision.set_global_policy("mixed_{dtype}")'))
        yield common.accumulation(now, _keras(accumulating + "  # batch_size={batch}"))
        yield common.half_weights(now, _keras('keras.config.set_dtype_policy("{dtype}")'))
        yield from common.smaller_inputs(now.scenario, _keras("resize = keras.layers.Resizing({image[0]}, {image[1]})"))


def _keras(line: str) -> Snippet:
    return Snippet(f"import keras\n{line}")
