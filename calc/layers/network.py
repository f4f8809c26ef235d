"""A model as the framework ran it: a list of layers over named tensors. The passes rewrite it in place."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from calc.doubts import Doubts
from calc.dtypes import DType, Shape
from calc.graph.model import SizedGraph
from calc.layers.scopes import Origin
from calc.notes import Note

NUMBER = ""  # stands among a layer's inputs for a Python number, or for an operand that is left out
VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Select", "Split"})
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
NORMALISATIONS = frozenset(
    {"BatchNormalization", "LayerNormalization", "GroupNormalization", "InstanceNormalization", "RMSNormalization"}
)


@dataclass(slots=True, eq=False)
class Layer:
    """One call into the framework. It holds no sizes, so that one network serves every batch."""

    name: str
    kind: str  # an ONNX operator, or a name of ours such as Linear
    inputs: tuple[str, ...]  # the tensors that it computes on
    outputs: tuple[str, ...]
    scope: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()  # inputs that only steer it: axes, bounds, a target shape
    origin: Origin = field(default_factory=Origin)
    in_place: bool = False

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""


@dataclass(frozen=True, slots=True)
class Stored:
    """A parameter or a buffer."""

    name: str
    shape: Shape
    dtype: DType
    parameter: bool
    frozen: bool = False
    quantised: str | None = None  # one of Scenario's `quantize`
    keeps_type: bool = False  # it is not cast with the model

    @property
    def trainable(self) -> bool:
        return self.parameter and not self.frozen


@dataclass(eq=False)
class Network:
    graph: SizedGraph  # at the model's default sizes, which need not be those of the job
    layers: list[Layer]
    stored: dict[str, Stored]
    outputs: tuple[str, ...]
    notes: list[Note] = field(default_factory=list)
    doubts: Doubts = field(default_factory=Doubts)
    scores: tuple[str, ...] = ()  # a detector's outputs that hold a logit for each box and class
    loss: str | None = None  # the one that this kind of network usually trains with
    recast: set[str] = field(default_factory=set)  # tensors that the code cast to the type that they had at export
    releases: Sequence[Sequence[str]] = ()  # for each layer, the tensors that Python drops once it has run
    _by_kind: dict[str, list[Layer]] = field(default_factory=dict)
    _producers: dict[str, Layer] = field(default_factory=dict)
    _consumers: dict[str, list[Layer]] = field(default_factory=dict)
    _stand_ins: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prune()

    def freeze(self, tensors: Iterable[str]) -> None:
        for name in self.stored.keys() & set(tensors):
            self.stored[name] = replace(self.stored[name], frozen=True)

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
        return [tensor for tensor in dict.fromkeys(used) if tensor in self.stored]

    def shape(self, tensor: str) -> Shape:
        stored = self.stored.get(tensor)
        return stored.shape if stored else self.graph.tensors[self.in_file(tensor)].shape

    def in_file(self, tensor: str) -> str:
        """The tensor itself, or the one that it is a variant of."""
        return self._stand_ins.get(tensor, tensor)

    def variant(self, tensor: str, label: str) -> str:
        """A name for a new tensor of the same rank."""
        name = f"{tensor}\0{label}"  # no file has such a name
        self._stand_ins[name] = self.in_file(tensor)
        return name

    def store(self, name: str, shape: Shape, dtype: DType, *, parameter: bool = True) -> str:
        """Add a tensor that the export dropped, under a name that is free."""
        while name in self.stored or name in self.graph.tensors:
            name += "_"
        self.stored[name] = Stored(name, shape, dtype, parameter)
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
