"""A recording as a model. Its job is what ran, so only the batch can change, where it ran at several."""

from functools import cached_property

from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.core.text import in_a_row
from calc.network.draft import Draft
from calc.network.model import Model
from calc.network.shapes import CannotRun, Shapes, Sizes
from calc.scenario import Scenario
from calc.sources.recordings.growth import are_alike, at_batch
from calc.sources.recordings.recording import Recording, Run, to_bytes


class RecordedModel(Model):
    open_settings = ("batch", "allocator", "gpu", "budget", "occupied", "calibration", "torch_version", "tf32")

    def __init__(self, name: str, recording: Recording) -> None:
        self.recording, self.last = recording, recording.runs[-1]
        super().__init__(name, (), self.last.torch_version)
        self._runs: Memo[Run] = Memo(2)

    @property
    def default_sizes(self) -> Sizes:
        return Sizes(batch=self.last.batch)

    @cached_property
    def trains(self) -> bool:
        return any(event.phase != "forward" for event in self.last.events)

    @cached_property
    def growing(self) -> list[Run]:
        """The runs from which any other batch follows; none where they differ in more than their sizes."""
        first, *others = self.recording.runs
        alike = [run for run in others if run.batch and run.batch != first.batch and are_alike(first, run)]
        return [first, *{run.batch: run for run in alike}.values()] if alike else []

    def run_at(self, batch: int | None) -> Run:
        exact = next((run for run in reversed(self.recording.runs) if batch in (None, run.batch)), None)
        return exact or self._runs.get(batch, lambda: at_batch(self.growing, batch or 1))

    def shapes(self, scenario: Scenario) -> Shapes:
        if scenario.framework != "pytorch":
            raise Error(f"{self.name} was recorded under PyTorch. Leave allocator out, or choose one of PyTorch's.")
        batch, recorded = scenario.batch or self.last.batch, [run.batch for run in self.recording.runs]
        notes = []
        if batch not in recorded:
            if not self.last.batch:
                raise Error(f"{self.name} was recorded at one batch. Run it with {{batch}} in the command for others.")
            listed = in_a_row([f"{each:,}" for each in sorted(filter(None, recorded))])
            if not self.growing:
                raise CannotRun(
                    f"{self.name} makes other calls at each batch, so only {listed} are known. Run it again."
                )
            notes.append(Note(f"The sizes at this batch follow from the runs at {listed}.", setting="batch"))
        return Shapes((), (), {}, frozenset(), frozenset(), {}, None, Sizes(batch=batch), tuple(notes))

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        raise Error(f"{self.name} is a recording, which has calls and no layers. Give the model itself for this.")

    def to_bytes(self) -> bytes:
        return to_bytes(self.recording)
