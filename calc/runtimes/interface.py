"""What estimates, advice and the page may ask of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from calc.core.errors import Error
from calc.core.notes import Note
from calc.devices import Card
from calc.devices.hardware import Hardware
from calc.engine.evaluation import Placement
from calc.engine.result import Estimate
from calc.engine.serving import Deployment
from calc.network.model import Model
from calc.network.shapes import Shapes
from calc.runtimes.change import Change, Settings, Snippet
from calc.scenario import Scenario
from calc.traces.trace import Trace


class Job(NamedTuple):
    """A model with a scenario in which the sizes and the runtime's defaults are filled in."""

    model: Model
    scenario: Scenario
    shapes: Shapes
    runtime: "Runtime"


class Runtime(ABC):
    title: ClassVar[str]

    def adopts(self, model: Model, scenario: Scenario) -> bool:
        """Whether it runs this model although the scenario does not name it."""
        return False

    @abstractmethod
    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        """Raises `calc.Error` for a model that it does not take, and CannotRun for sizes that it refuses."""

    @abstractmethod
    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        """What it fills in, so that the result's scenario says what ran."""

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        """The fields that a search may vary."""
        return model.default_sizes.names

    def activity(self, scenario: Scenario) -> str:
        """The job in a few words."""
        return "training" if scenario.training else "inference"

    def refusal(self, scenario: Scenario, card: Card) -> str | None:
        """Why it can't run the job on this card at all."""
        return None

    @abstractmethod
    def changes(self, model: Model, now: Estimate) -> Iterable[Change]:
        """What might save memory, mildest first. Which of them do is left to the simulation."""

    def statements(self, model: Model, scenario: Scenario) -> Iterable[Snippet]:
        """The lines that run this job, where the whole program is known. One may come out empty."""
        return ()

    def hints(self, model: Model, now: Estimate) -> Iterable[str]:
        """Sentences on what might save memory, where no simulation can say how much."""
        return ()


class Framework(Runtime):
    """It allocates what the job needs, on any card."""

    def trace(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool = False) -> Trace:
        """Simulated once for all the cards that it suits, and for all of this runtime's allocators."""
        key = self, worst_case, replace(scenario, allocator=None).key("sizes", "network", "trace")
        known: list[Trace] = model.simulated.get(key, list)
        if not (found := next((each for each in known if each.suits(hardware)), None)):
            known.append(found := self.simulate(model, scenario, hardware, worst_case))
        return found

    @abstractmethod
    def simulate(self, model: Model, scenario: Scenario, hardware: Hardware, worst_case: bool) -> Trace: ...

    def notes(self, job: Job) -> Iterable[Note]:
        return ()


class ServerRuntime(Runtime):
    """It looks at the card, and sizes itself to it. It holds one model."""

    def activity(self, scenario: Scenario) -> str:
        return f"serving with {self.title}"

    def suited(self, model: Model, scenario: Scenario) -> Scenario:
        """With the settings that it needs to start in this place at all."""
        return scenario

    def joined(self, jobs: Sequence[Job]) -> Job:
        """The one job that the models of its process amount to."""
        if len(jobs) > 1:
            remedy = "Estimate the others alone, and give what they need as occupied."
            raise Error(f"A {self.title} server holds one model. {remedy}")
        return jobs[0]

    @abstractmethod
    def deploy(self, job: Job, placement: Placement) -> Deployment: ...
