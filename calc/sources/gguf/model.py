"""A GGUF file as a model. It has no graph, so only llama.cpp and Ollama run it."""

from collections.abc import Mapping
from copy import copy

from calc.core.dtypes import INT32
from calc.core.errors import Error
from calc.network.draft import Draft
from calc.network.model import Model
from calc.network.shapes import Input, Shapes, Sizes
from calc.scenario import GGUF_LOOPS, Scenario
from calc.sources.gguf.header import Header, Tensor
from calc.sources.gguf.structure import structure_of


class Gguf(Model):
    def __init__(self, name: str) -> None:
        super().__init__(name, (Input("tokens", INT32, ("batch", "context")),))
        self.loops = GGUF_LOOPS

    @property
    def default_sizes(self) -> Sizes:
        return Sizes(batch=1, context=self.positions)

    def shapes(self, scenario: Scenario) -> Shapes:
        raise self.only_served()

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        raise self.only_served()

    def only_served(self) -> Error:
        remedy = "Leave mode and loop out, or give the model that it was made from."
        return Error(f"{self.name} is a GGUF file, which is simulated under llama.cpp and Ollama alone. {remedy}")


class Projector(Gguf):
    """What llama-server takes as --mmproj: the tower that turns images or sound into tokens."""

    def __init__(self, name: str, header: Header) -> None:
        super().__init__(name)
        self.tensors = header.tensors


class GgufModel(Gguf):
    def __init__(self, name: str, header: Header) -> None:
        super().__init__(name)
        self.structure = structure_of(header, name)
        self.positions = self.structure.trained_context
        self.projector: tuple[Tensor, ...] = ()
        self.siblings: Mapping[str, int] = {}  # the bytes of its repository's files, by label, where none was chosen
        self.ollama_context: int | None = None  # its Modelfile's num_ctx

    def with_projector(self, projector: Projector) -> "GgufModel":
        both = copy(self)
        both.projector = projector.tensors
        return both


def model_of(name: str, header: Header) -> Gguf:
    if header.metadata.get("general.type") == "adapter":
        raise Error(f"{name} is an adapter, which adds about its own size. Give the GGUF that it is applied to.")
    return (Projector if header.metadata.get("general.architecture") == "clip" else GgufModel)(name, header)
