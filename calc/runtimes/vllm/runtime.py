"""`vllm serve`, as a runtime."""

from collections.abc import Iterable
from dataclasses import replace

from calc.core.errors import Error
from calc.core.notes import Note
from calc.devices import Card
from calc.engine.evaluation import Placement
from calc.engine.result import Estimate
from calc.engine.serving import Deployment
from calc.network.model import Model
from calc.network.shapes import CannotRun, Shapes, Sizes
from calc.runtimes.change import Change, Settings, Snippet
from calc.runtimes.interface import Job, ServerRuntime
from calc.runtimes.vllm import remedies
from calc.runtimes.vllm.deployment import Startup
from calc.runtimes.vllm.releases import RELEASES, release_of
from calc.runtimes.vllm.share import placement_of, roomy_fraction
from calc.scenario import Scenario
from calc.sources.transformers.model import LanguageModel


class Vllm(ServerRuntime):
    title = "vLLM"

    def shapes(self, model: Model, scenario: Scenario) -> Shapes:
        """Those of each request as one prompt."""
        model.require_config(self.title)
        assert isinstance(model, LanguageModel)
        most = model.decoder.max_position_embeddings
        if scenario.context and scenario.context > most:
            raise CannotRun(f"vLLM refuses a context beyond the model's {most:,} tokens. Set context to that or less.")
        sizes = Sizes(batch=scenario.batch or 1, context=scenario.context or most)
        chosen = Note(f"No context was given, so vLLM takes the model's {most:,} tokens.", setting="context")
        if scenario.image:
            raise Error("vLLM profiles a vision tower on its largest image, whatever is sent. Leave image out.")
        if sizes.batch and sizes.batch > (scenario.max_num_seqs or sizes.batch):
            raise CannotRun(f"vLLM runs no more than max_num_seqs requests at once. Raise it to {sizes.batch:,}.")
        prompts = model.shapes(Scenario(batch=sizes.batch, sequence=sizes.context))
        return replace(prompts, sizes=sizes, notes=() if scenario.context else (chosen,))

    def defaults(self, model: Model, scenario: Scenario) -> Settings:
        return {"allocator": "pytorch", "optimizer": None}

    def sizes(self, model: Model, scenario: Scenario) -> tuple[str, ...]:
        return "batch", "context"

    def refusal(self, scenario: Scenario, card: Card) -> str | None:
        if card.compute_capability >= (7, 0):
            return None
        return f"vLLM needs compute capability 7.0, which the {card.name} lacks. Use generate instead."

    def deploy(self, job: Job, placement: Placement) -> Deployment:
        assert isinstance(job.model, LanguageModel)
        return Startup(job.model, job.scenario, placement).deployment()

    def changes(self, model: Model, now: Estimate) -> Iterable[Change]:
        assert isinstance(model, LanguageModel)
        return remedies.changes(model, now)

    def statements(self, model: Model, scenario: Scenario) -> Iterable[Snippet]:
        return (remedies.SERVE,)

    def suited(self, model: Model, scenario: Scenario) -> Scenario:
        """The newest release that runs on the card. One that does not measure gets a share that leaves room."""
        assert isinstance(model, LanguageModel)
        placement = placement_of(scenario)
        if placement.card and placement.card.compute_capability < release_of(scenario).oldest_card:
            scenario = replace(scenario, vllm_version=min(RELEASES))
        if (release := release_of(scenario)).measures:
            return scenario
        fraction = roomy_fraction(scenario, placement, Startup(model, scenario, placement).above_bytes)
        return replace(scenario, memory_fraction=fraction) if 0 < fraction < release.fraction else scenario
