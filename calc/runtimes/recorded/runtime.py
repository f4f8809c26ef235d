"""A recording's runtime: PyTorch, with the job as it ran."""

from collections.abc import Iterator

from calc.core.errors import Error
from calc.core.notes import Note
from calc.core.units import format_bytes
from calc.devices import Card
from calc.devices.hardware import Hardware
from calc.engine.result import Estimate
from calc.network.model import Model
from calc.network.shapes import Shapes
from calc.runtimes import common_changes as common
from calc.runtimes.change import Change, Harm, Settings, Snippet
from calc.runtimes.interface import Framework, Job
from calc.runtimes.pytorch import switches
from calc.runtimes.pytorch.remedies import expandable_segments
from calc.runtimes.recorded import playback
from calc.scenario import Scenario
from calc.sources.recordings.model import RecordedModel
from calc.sources.recordings.recording import Run
from calc.sources.recordings.survey import PRODUCTS, Survey
from calc.traces.events import Phase
from calc.traces.trace import Trace

_WORTH_SAYING = 0.15  # of the live tensors


class Recorded(Framework):
    title = "PyTorch"

    def adopts(self, model: Model, scenario: Scenario) -> bool:
        return isinstance(model, RecordedModel)

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        assert isinstance(model, RecordedModel)
        recorded = _as_it_ran(model)
        for name, value in scenario.settings().items():
            if name not in model.open_settings and value != recorded.get(name):
                raise Error(f"{model.name} was recorded as it ran, so {name} can't be set. Change the program instead.")
        return model.shapes(scenario)

    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        assert isinstance(model, RecordedModel)
        own = "pytorch-expandable" if model.last.expandable_segments else "pytorch"
        return {**_as_it_ran(model), "allocator": scenario.allocator or own, "tf32": scenario.tf32 or model.last.tf32}

    def notes(self, job: Job) -> Iterator[Note]:
        return switches.notes_on_switches(job.scenario)

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        return ("batch",) if isinstance(model, RecordedModel) and model.growing else ()

    def refusal(self, scenario: Scenario, card: Card) -> str | None:
        return switches.refusal(scenario, card)

    def simulate(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool) -> Trace:
        assert isinstance(model, RecordedModel)
        run = model.run_at(scenario.batch)
        return playback.trace(run, _survey(model, run), hardware, scenario.torch_version, worst_case)

    def changes(self, model: Model, now: Estimate) -> Iterator[Change]:
        yield expandable_segments(now.scenario)
        if self.sizes(model, now.scenario):
            cost = "A smaller batch trains differently, unless the script accumulates to make up for it."
            batch = Snippet("batch_size = {batch}")
            yield Change("Run at batch {batch}", Harm.RESULTS, cost, batch, common.halvings(now.scenario, "batch"))

    def hints(self, model: Model, now: Estimate) -> Iterator[str]:
        assert isinstance(model, RecordedModel)
        run = model.run_at(now.scenario.batch)
        large = {
            part: format_bytes(size) for part, size in now.parts.items() if size > _WORTH_SAYING * now.allocated_bytes
        }
        products = [each.outputs[0] for each in run.calls if each.operator in PRODUCTS and each.outputs[0]]
        in_float32 = bool(products) and all(each.dtype == "float32" for each in products)
        if now.peak.phase == Phase.VALIDATION:
            yield "The peak is in the evaluation, so lower that batch first."
        elif "activations" in large and model.trains:
            yield f"Activations hold {large['activations']}: accumulate over smaller batches, or checkpoint each block."
        elif "activations" in large and not run.is_snapshot and _keeps_activations(run):
            yield "Nothing trains, yet gradients are on: run the model under torch.no_grad()."
        if in_float32 and "activations" in large:
            yield "Every product is in float32: torch.autocast would nearly halve the activations."
        if "optimizer" in large:
            yield f"The optimizer's state holds {large['optimizer']}: 8-bit Adam or Adafactor keeps far less."
        if now.peak.phase == Phase.OPTIMIZER:
            yield "The peak is in the optimizer's step: fused=True needs no temporaries."
        if "weights" in large and not model.trains:
            yield f"The weights hold {large['weights']}: a narrower type, or offloading a part, keeps less."


def _as_it_ran(model: RecordedModel) -> Settings:
    run, survey = model.last, _survey(model, model.last)
    batches = survey.steps[survey.usual_step - 1].batches if survey.steps and run.batch else 1
    mode = "train" if model.trains else "infer"
    return {"mode": mode, "accumulate": max(batches, 1), "compile": run.compile, "cudnn_benchmark": run.cudnn_benchmark}


def _keeps_activations(run: Run) -> bool:
    return any(
        each.call is not None and run.calls[each.call].operator in PRODUCTS and not each.no_grad for each in run.events
    )


def _survey(model: Model, run: Run) -> Survey:
    survey: Survey = model.simulated.get((Survey, run.batch), lambda: Survey(run))
    return survey
