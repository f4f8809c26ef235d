"""Layers, weights and blocks, without sizes. It is shared between jobs and threads, and never changed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from calc.core.dtypes import DType
from calc.core.notes import Note
from calc.network.calls import Invocation
from calc.network.layers import Layer, ParameterOrBuffer


@dataclass(frozen=True, eq=False)
class Architecture:
    layers: tuple[Layer, ...]
    state_dict: Mapping[str, ParameterOrBuffer]  # in the order of first use
    outputs: tuple[str, ...]
    releases: tuple[tuple[str, ...], ...]  # for each layer, the tensors that Python drops once it has run
    blocks: tuple[Invocation, ...]  # what checkpointing and sharding treat as units
    named_blocks: tuple[Invocation, ...]  # those that the modules' names show
    loop_bodies: Mapping[int, int]  # by each loop's index, that of its body's first layer
    stand_ins: Mapping[str, str]  # for a tensor that `Shapes` lacks, one with its shape
    float_type: DType  # what the model is stored in
    scores: tuple[str, ...]  # a detector's outputs that hold a logit for each box and class
    loss: str | None  # the one that this kind of network usually trains with
    notes: tuple[Note, ...]
    assumptions: tuple[str, ...]  # the costlier readings that its source can't rule out
    held: frozenset[str] = frozenset()  # outputs that no loss reads
    knows_lifetimes: bool = False  # no variable can hold a tensor for longer than `releases` says
    checkpoints_itself: bool = False  # its own code checkpoints the blocks
    pretrained: bool = False  # a language model that transformers loads from a checkpoint
    prequantised: str = ""  # the method by which its weights are quantised already

    @cached_property
    def readers(self) -> Mapping[str, Sequence[int]]:
        """For each tensor that is read, the indices of the layers that do."""
        readers = defaultdict(list)
        for index, layer in enumerate(self.layers):
            for name in dict.fromkeys(layer.inputs):
                readers[name].append(index)
        return dict(readers)

    @cached_property
    def shaped_like(self) -> Sequence[tuple[str, ...]]:
        """For each layer, the names under which `Shapes` has its outputs."""
        return [tuple(self.stand_ins.get(name, name) for name in layer.outputs) for layer in self.layers]

    @cached_property
    def layer_names(self) -> Sequence[str]:
        return [layer.name for layer in self.layers]
