"""A model that was read from an ONNX file."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from onnx import ModelProto

from calc.core.errors import Error
from calc.core.notes import Note
from calc.network.draft import Draft
from calc.network.model import Model
from calc.network.shapes import Shapes, Sizes
from calc.scenario import Scenario
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.program import Program
from calc.sources.onnx.recovery.detection import prepare_for_training, skip_selection
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.passes import recover
from calc.sources.onnx.resizing.controls import as_sizes
from calc.sources.onnx.sizing import Sizer

_OBSERVABLE = ("attention", "batchnorm", "dropout", "freeze", "loss", "shapes", "tied_embeddings")
_CAPTURE = Note("An export hides what was guessed. calc.capture or vramplan capture observes it in the PyTorch module.")


class OnnxModel(Model):
    def __init__(self, name: str, proto: ModelProto, program: Program, opset: int) -> None:
        from_pytorch = proto.producer_name == "pytorch"
        super().__init__(name, program.inputs, str(proto.producer_version) if from_pytorch else None)
        self._sizer = Sizer(program, str(proto.producer_name), opset)

    @property
    def default_sizes(self) -> Sizes:
        return as_sizes(self._sizer.defaults)

    def shapes(self, scenario: Scenario) -> SizedGraph:
        return self._sizer.sized(self.name, scenario)

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        """At the default sizes where they run the same branches, so that it is the same whichever were asked first."""
        assert isinstance(shapes, SizedGraph)
        graph = shapes
        with suppress(Error):
            if (default := self.shapes(Scenario())).branches == shapes.branches:
                graph = default
        return recover(graph, scenario, worst_case)

    def remedies_for(self, notes: Sequence[Note]) -> Iterable[Note]:
        from_pytorch = self.torch_version is not None
        return [_CAPTURE] if from_pytorch and any(note.guess and note.setting in _OBSERVABLE for note in notes) else []

    def trim(self, draft: Draft, scenario: Scenario, shapes_given: bool) -> None:
        assert isinstance(draft, Export)
        if scenario.training:
            prepare_for_training(draft, guess_frozen=not (scenario.freeze or scenario.lora))
        elif not shapes_given:
            skip_selection(draft)
