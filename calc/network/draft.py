"""A network while it is put together: a list of layers over named tensors, which passes rewrite in place."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from calc.core.assumptions import Assumptions
from calc.core.dtypes import DType, Shape
from calc.core.notes import Note
from calc.network.calls import Invocation, Running
from calc.network.layers import NUMBER, VIEWS, Layer, ParameterOrBuffer
from calc.network.shapes import Shapes

Hold = tuple[str, int]  # a tensor, and the last layer to run before a variable lets go of it


@dataclass(eq=False)
class Draft:
    shapes: Shapes  # at the model's default sizes, which need not be those of the job
    layers: list[Layer]
    state_dict: dict[str, ParameterOrBuffer]
    outputs: tuple[str, ...]
    notes: list[Note] = field(default_factory=list)
    marked_blocks: frozenset[str] = field(default=frozenset(), kw_only=True)  # modules that its library checkpoints
    assumptions: Assumptions = field(default_factory=Assumptions)
    scores: tuple[str, ...] = ()  # a detector's outputs that hold a logit for each box and class
    loss: str | None = None  # the one that this kind of network usually trains with
    is_decoder: bool = False  # whether transformers would keep a KV cache for it
    pretrained: bool = False  # a language model that transformers loads from a checkpoint
    prequantised: str = ""  # the method by which its weights are quantised already
    idle_linears: tuple[str, ...] = ()  # the weights of Linear layers that never run, as in a vision tower
    held: frozenset[str] = frozenset()  # outputs that the caller holds, and that no loss reads
    knows_lifetimes: bool = False  # whether `variables` has all that Python holds, arguments too
    stand_ins: dict[str, str] = field(default_factory=dict)  # for each tensor that a pass made, one of its shape
    _by_kind: dict[str, list[Layer]] = field(default_factory=dict)
    _producers: dict[str, Layer] = field(default_factory=dict)
    _consumers: dict[str, list[Layer]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prune()

    def variables(self, running: Running) -> Iterable[Hold]:
        """What the model's code holds beyond its last use. A source that can tell overrides this."""
        return ()

    def checkpointed(self) -> list[Invocation]:
        """The stretches that the model's own code checkpoints."""
        return []

    def copied(self) -> Self:
        """One that can be rewritten while this stays as it is."""
        other = copy(self)
        other.layers, other.state_dict, other.notes = [*map(copy, self.layers)], dict(self.state_dict), [*self.notes]
        other.assumptions = replace(self.assumptions, readings=dict(self.assumptions.readings))
        other.stand_ins = dict(self.stand_ins)
        other.prune()
        return other

    def freeze(self, tensors: Iterable[str]) -> None:
        for name in self.state_dict.keys() & set(tensors):
            self.state_dict[name] = replace(self.state_dict[name], frozen=True)

    def of_kind(self, *kinds: str) -> list[Layer]:
        present = [kind for kind in kinds if kind in self._by_kind]
        if len(present) > 1:
            return [layer for layer in self.layers if layer.kind in kinds]
        return list(self._by_kind[present[0]]) if present else []

    def has_all(self, kinds: Iterable[str]) -> bool:
        return all(kind in self._by_kind for kind in kinds)

    def producer(self, tensor: str, *kinds: str) -> Layer | None:
        """The layer that makes a tensor, if it is of one of the kinds given."""
        layer = self._producers.get(tensor)
        return layer if layer and (not kinds or layer.kind in kinds) else None

    def consumers(self, tensor: str) -> Sequence[Layer]:
        return self._consumers.get(tensor, ())

    def is_constant(self, tensor: str) -> bool:
        return tensor in self.state_dict

    def is_scalar(self, tensor: str) -> bool:
        return tensor == NUMBER

    def only_consumer(self, tensor: str, *kinds: str) -> Layer | None:
        layers = self.consumers(tensor)
        only = len(layers) == 1 and tensor not in self.outputs
        return layers[0] if only and (not kinds or layers[0].kind in kinds) else None

    def source(self, tensor: str, through: frozenset[str] = VIEWS) -> str:
        """The tensor that this one is a view of."""
        while layer := self.producer(tensor, *through):
            tensor = layer.inputs[0]
        return tensor

    def downstream(self, is_source: Callable[[str], bool]) -> set[str]:
        """Every tensor that is computed from a source, and the sources in use."""
        reached: set[str] = set()
        for layer in self.layers:
            reached.update(tensor for tensor in layer.inputs if is_source(tensor))
            if not reached.isdisjoint(layer.inputs):
                reached.update(layer.outputs)
        return reached

    def stored_in_use(self) -> list[str]:
        """In the order of first use, which is nearly always the order in which a model declares them."""
        used = (*(tensor for layer in self.layers for tensor in layer.inputs), *self.outputs)
        unused = (name for name, each in self.state_dict.items() if each.unused)
        return [tensor for tensor in dict.fromkeys((*used, *unused)) if tensor in self.state_dict]

    def shape(self, tensor: str) -> Shape:
        stored = self.state_dict.get(tensor)
        return stored.shape if stored else self.shapes.tensors[self.original(tensor)].shape

    def original(self, tensor: str) -> str:
        """The tensor itself, or the one that it is a variant of."""
        return self.stand_ins.get(tensor, tensor)

    def variant(self, tensor: str, label: str) -> str:
        """A name for a new tensor of the same rank."""
        name = f"{tensor}\0{label}"  # no file has such a name
        self.stand_ins[name] = self.original(tensor)
        return name

    def store(self, name: str, shape: Shape, dtype: DType, *, parameter: bool = True) -> str:
        """Add a tensor that the export dropped, under a name that is free."""
        while name in self.state_dict or name in self.shapes.tensors:
            name += "_"
        self.state_dict[name] = ParameterOrBuffer(name, shape, dtype, parameter)
        return name

    def rewrite(self, replacements: Mapping[Layer, Sequence[Layer]], renames: Mapping[str, str] | None = None) -> None:
        """Replace layers, and make their readers read other tensors."""
        if replacements:
            self.layers = list(self._replaced(replacements, renames or {}))
            self.outputs = tuple(_final(tensor, renames or {}) for tensor in self.outputs)
            self.prune()

    def prune(self) -> None:
        """Drop the layers that no output needs, and index the rest. Due after any change to inputs or outputs."""
        needed = set(self.outputs)
        layers, self.layers = self.layers, []
        for layer in reversed(layers):
            if not needed.isdisjoint(layer.outputs):
                self.layers.append(layer)
                needed.update(layer.inputs)
                needed.discard(NUMBER)  # which also stands for an output that is left out
        self.layers.reverse()
        self._producers = {tensor: layer for layer in self.layers for tensor in layer.outputs if tensor}
        self._consumers, self._by_kind = defaultdict(list), defaultdict(list)
        for layer in self.layers:
            self._by_kind[layer.kind].append(layer)
            for tensor in dict.fromkeys(layer.inputs):
                self._consumers[tensor].append(layer)

    def append(self, additions: Mapping[Layer, Sequence[Layer]]) -> None:
        """Run more layers after a layer, and give its readers the last one's result in place of its own."""
        renames = {layer.output: added[-1].output for layer, added in additions.items()}
        self.rewrite({layer: [layer, *added] for layer, added in additions.items()}, renames)

    def _replaced(self, replacements: Mapping[Layer, Sequence[Layer]], renames: Mapping[str, str]) -> Iterator[Layer]:
        """A rename takes effect after the replacement of the tensor's producer, which may still read the old name."""
        active: dict[str, str] = {}
        for old_layer in self.layers:
            for layer in replacements.get(old_layer, (old_layer,)):
                if not active.keys().isdisjoint(layer.inputs):
                    layer.inputs = tuple(_final(tensor, active) for tensor in layer.inputs)
                yield layer
            if old_layer in replacements:
                active.update((tensor, renames[tensor]) for tensor in old_layer.outputs if tensor in renames)


def _final(tensor: str, renames: Mapping[str, str]) -> str:
    while tensor in renames:
        tensor = renames[tensor]
    return tensor
