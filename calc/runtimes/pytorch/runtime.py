"""Eager PyTorch, under a loop written by hand or one of transformers'."""

from collections.abc import Iterable

from calc.core.errors import Error
from calc.core.notes import Note
from calc.devices import Card
from calc.devices.hardware import Hardware
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.network.shapes import Shapes
from calc.runtimes.change import Change, Settings, Snippet
from calc.runtimes.interface import Framework, Job
from calc.runtimes.onnxruntime.tracing import only_runs_here
from calc.runtimes.pytorch import language_model, remedies, switches
from calc.runtimes.pytorch.tracing import trace
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel
from calc.traces.trace import Trace


class PyTorch(Framework):
    title = "PyTorch"

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        if scenario.generate:
            model.require_config("generate")
        if scenario.loop == "sft":
            model.require_config("SFTTrainer")
        if scenario.task and not model.has_heads:
            raise Error(f"task chooses a head for a transformers config, and {model.name} is a graph. Leave it out.")
        return model.shapes(scenario)

    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        optimizer = scenario.optimizer_used if scenario.training else None
        return {"allocator": scenario.allocator or "pytorch", "optimizer": optimizer}

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        """A language model's cache starts empty, unless it is given a context."""
        empty = model.from_config and not scenario.context
        return ("batch", "sequence") if empty else super().sizes(model, scenario)

    def activity(self, scenario: Scenario) -> str:
        return super().activity(scenario) + {"trainer": " with Trainer", "sft": " with SFTTrainer"}.get(
            str(scenario.loop), ""
        )

    def refusal(self, scenario: Scenario, card: Card) -> str | None:
        return switches.refusal(scenario, card)

    def simulate(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool) -> Trace:
        return trace(model.network(scenario, worst_case), scenario, hardware)

    def notes(self, job: Job) -> Iterable[Note]:
        if only_runs_here(job.shapes):
            text = "Only ONNX Runtime can run this graph. These figures put its operators through PyTorch's allocator."
            advice = " Quantised weights don't train: for training, export the model before it is optimised."
            yield Note(text + advice * job.scenario.training, guess=True, setting="allocator")
        yield from switches.notes_on_switches(job.scenario)

    def changes(self, model: Model, now: Estimate) -> Iterable[Change]:
        return remedies.changes(now, model)

    def statements(self, model: Model, scenario: Scenario) -> Iterable[Snippet]:
        if not isinstance(model, LanguageModel):
            return ()
        return (*language_model.statements(model, scenario), *switches.statements(scenario))
