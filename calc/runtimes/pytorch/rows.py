"""The weight and layer tables of a simulation, made only if somebody asks for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from calc.core.dtypes import BOOL, DType, Shape
from calc.network.architecture import Architecture
from calc.network.layers import OPAQUE
from calc.network.shapes import TensorInfo
from calc.runtimes.pytorch.weights import WeightTypes
from calc.traces.events import LAYER, Part
from calc.traces.repeats import Repeat
from calc.traces.rows import LayerRun, WeightRow
from calc.traces.stretches import Buffers

Result = tuple[Shape, DType, int]  # of a layer's first run, with the bytes that it newly allocated


@dataclass(frozen=True)
class Tables:
    architecture: Architecture  # the whole one
    repeats: Sequence[Repeat]
    types: WeightTypes
    results: Mapping[int, Result]  # by the index of each layer that was simulated
    tensors: Mapping[str, TensorInfo]
    buffers: Buffers
    saved_by: Mapping[int | None, int]

    def weights(self) -> list[WeightRow]:
        rows = []
        for name, stored in self.architecture.state_dict.items():
            users = [self.architecture.layers[index] for index in self.architecture.readers.get(name, ())[:1]]
            module, layer = (users[0].module, users[0].name) if users else (name.rpartition(".")[0], "")
            shape, dtype = self.types.of(stored)
            size = sum(
                each.bytes_for(prod(extents)) for extents, each in ((shape, dtype), *self.types.scales_of(stored))
            )
            is_quantised = len(shape) > 1 and dtype.bits <= 8 and dtype != BOOL
            parameters = prod(shape) if stored.parameter or is_quantised else 0  # as PyTorch counts: no buffers
            rows.append(WeightRow(name, module, layer, shape, dtype.name, parameters, size, stored.trainable))
        return rows

    def layers(self) -> list[LayerRun]:
        saved: Counter[int] = Counter()
        for buffer, moment in self.saved_by.items():
            if buffer is not None and self.buffers.parts[buffer] != Part.WEIGHTS:
                saved[moment // LAYER - 1] += self.buffers.sizes[buffer]
        # Unlike the first of a row, the last has a unit like itself before it, which may have saved its input already.
        twins = {
            index: each.last + (index - each.first) % each.length for each in self.repeats for index in each.left_out
        }
        rows = []
        for index, layer in enumerate(self.architecture.layers):
            twin = twins.get(index, index)
            shape, dtype, size = self.results[twin]
            kind = layer.kind.removeprefix(OPAQUE)
            exact = all(self.tensors[name].exact for name in self.architecture.shaped_like[index] if name)
            rows.append(LayerRun(layer.name, layer.module, kind, shape, dtype.name, size, saved[twin], exact))
        return rows
