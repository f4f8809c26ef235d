"""A recorded pass as a draft. Nothing about it has to be recovered."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from calc.core.notes import Note
from calc.network.calls import Invocation, Running
from calc.network.draft import Draft, Hold
from calc.network.layers import OWN_LOSS, Layer, ParameterOrBuffer
from calc.network.shapes import Shapes
from calc.sources.capture.recording import ForwardPass


@dataclass(eq=False, kw_only=True)
class CapturedDraft(Draft):
    program: ForwardPass

    def prune(self) -> None:
        """A layer that no output needs still ran, so only a cut drops any."""
        outputs, layers = self.outputs, self.layers
        if not {*map(self.original, outputs)}.issuperset(self.program.answers + self.program.held):
            layers = layers[: max(index for index, layer in enumerate(layers) if layer.output in outputs) + 1]
            self.loss, self.held = None, frozenset()
        self.outputs = tuple(layer.output for layer in layers)
        super().prune()
        self.outputs = outputs

    def stored_in_use(self) -> list[str]:
        """An unused weight is on the card too."""
        used = dict.fromkeys(super().stored_in_use())
        dropped = {name for step in self.program.steps for name in step.inputs} - used.keys()
        return [*used, *(name for name in self.state_dict if name not in used and name not in dropped)]

    def variables(self, running: Running) -> Iterator[Hold]:
        """Where LoRA has added to a layer, the variable holds the adapted result."""
        made = [
            (name, index) for index, each in enumerate(self.layers) if each.kind != "Cache" for name in each.outputs
        ]
        last = {self.original(name): (name, index) for name, index in made}
        for step in self.program.steps:
            for result in step.outputs:
                if result.dropped_after is not None and result.name in last:
                    after = last.get(self.program.steps[result.dropped_after].outputs[0].name)
                    yield last[result.name][0], after[1] if after else len(self.layers) - 1

    def checkpointed(self) -> list[Invocation]:
        spans: dict[object, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if "checkpoint" in layer.attributes:
                spans.setdefault(layer.attributes["checkpoint"], []).append(index)
        return [Invocation(self._common_module(each[0], each[-1]), each[0], each[-1] + 1) for each in spans.values()]

    def _common_module(self, first: int, last: int) -> str:
        shared = [module for module in self.layers[first].scope if module in self.layers[last].scope]
        return shared[-1] if shared else self.layers[first].name


def draft_of(program: ForwardPass, stored: Mapping[str, ParameterOrBuffer], shapes: Shapes) -> CapturedDraft:
    layers = [
        Layer(name, kind, inputs, tuple(each.name for each in outputs), scope, attributes, in_place=in_place)
        for name, kind, scope, inputs, outputs, attributes, in_place, _ in program.steps
    ]
    reached = _reached_by_backward(program)
    return CapturedDraft(
        shapes,
        layers,
        {name: replace(each, unused=name not in reached) for name, each in stored.items()},
        program.answers + program.held,
        notes=[Note(text, guess=True) for text in program.guesses],
        loss=OWN_LOSS if program.own_loss else None,
        held=frozenset(program.held),
        knows_lifetimes=True,
        program=program,
    )


def _reached_by_backward(program: ForwardPass) -> set[str]:
    reached = set(program.answers)
    for step in reversed(program.steps):
        differentiable = step.kind != "Detach" and "no_grad" not in step.attributes
        if differentiable and any(each.name in reached and each.dtype.floating for each in step.outputs):
            reached.update(step.inputs)
    return reached
