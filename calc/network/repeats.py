"""Leave out most of the repeated blocks. The first and the last are simulated, and the trace repeats their events."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import cycle, pairwise, starmap
from operator import attrgetter

from calc.network.architecture import Architecture
from calc.network.calls import Invocation
from calc.network.layers import ParameterOrBuffer
from calc.network.shapes import Shapes
from calc.traces.repeats import Repeat

_LONGEST_PERIOD = 8  # blocks: sliding-window layers alternate with global ones, up to five to one
_LEAST_WORTH_IT = 0.2  # of the layers: stretching the trace costs about as much as simulating these
_LEAST_OF_ONE = 0.02  # likewise for one run of blocks, which may fail to repeat and take the others with it
_unnamed = attrgetter(*(each.name for each in fields(ParameterOrBuffer) if each.name != "name"))


@dataclass(frozen=True)
class RepeatedBlocks:
    architecture: Architecture
    indices: Sequence[int]  # of each of its layers in the whole architecture
    repeats: Sequence[Repeat]
    _twins: Sequence[tuple[str, str]]  # a first unit's tensor and its like in a later unit, where they might differ

    def holds_at(self, shapes: Shapes) -> bool:
        """Whether the units are alike in their shapes too."""
        return all(shapes.tensors[first].shape == shapes.tensors[later].shape for first, later in self._twins)


def find_repeated_blocks(whole: Architecture, shapes: Shapes) -> RepeatedBlocks | None:
    made_at = {name: index for index, layer in enumerate(whole.layers) for name in layer.outputs if name}
    repeats = [each for each in _repeats(whole, shapes, made_at) if _is_self_contained(whole, shapes, each)]
    repeats = [each for each in repeats if len(each.left_out) > _LEAST_OF_ONE * len(whole.layers)]
    left_out = {index for each in repeats for index in each.left_out}
    if len(left_out) <= _LEAST_WORTH_IT * len(whole.layers) or whole.loop_bodies:
        return None
    indices = [index for index in range(len(whole.layers)) if index not in left_out]
    renames = {  # the last unit reads the first one's results in place of its neighbour's
        old: new
        for each in repeats
        for offset in range(each.length)
        for old, new in zip(
            whole.layers[each.last - each.length + offset].outputs,
            whole.layers[each.first + offset].outputs,
            strict=True,
        )
    }
    layers = [whole.layers[index] for index in indices]
    layers = [replace(layer, inputs=tuple(renames.get(name, name) for name in layer.inputs)) for layer in layers]
    releases = [[*whole.releases[index]] for index in indices]
    position = {index: at for at, index in enumerate([*indices, len(whole.layers)])}
    for each in repeats:
        for index in range(each.last, each.last + each.length):
            releases[position[index]] = [renames.get(name, name) for name in whole.releases[index]]
    read = {name for layer in layers for name in layer.inputs} | (whole.state_dict.keys() - whole.readers.keys())

    def kept(blocks: Sequence[Invocation]) -> tuple[Invocation, ...]:
        spans = ((block, position[block.start]) for block in blocks if block.start not in left_out)
        return tuple(Invocation(block.module, at, at + block.stop - block.start) for block, at in spans)

    short = replace(
        whole,
        layers=tuple(layers),
        state_dict={name: each for name, each in whole.state_dict.items() if name in read or name in whole.outputs},
        outputs=tuple(name for name in whole.outputs if made_at.get(name) not in left_out),
        releases=tuple(map(tuple, releases)),
        blocks=kept(whole.blocks),
        named_blocks=kept(whole.named_blocks),
    )
    return RepeatedBlocks(short, indices, repeats, [pair for each in repeats for pair in _twins(whole, shapes, each)])


def _twins(whole: Architecture, shapes: Shapes, repeat: Repeat) -> Iterable[tuple[str, str]]:
    """One pair for each pair of formulas. A tensor without one stands for itself."""
    names = [name for each in whole.shaped_like[repeat.first : repeat.last + repeat.length] for name in each if name]
    unit, formula = len(names) // repeat.count, shapes.formulas.get
    pairs = zip(cycle(names[:unit]), names[unit:])
    return {(formula(first, first), formula(later, later)): (first, later) for first, later in pairs}.values()


def _repeats(whole: Architecture, shapes: Shapes, made_at: Mapping[str, int]) -> Iterator[Repeat]:
    """The longest runs of equal units, where a unit is one block or a few."""
    blocks = whole.named_blocks
    starts = [*(block.start for block in blocks), *(block.stop for block in blocks[-1:])]
    numbers: dict[Hashable, int] = {}
    learning = (
        at[0] for name, at in whole.readers.items() if name in whole.state_dict and whole.state_dict[name].trainable
    )
    first_to_learn = min(learning, default=0)  # its block passes no gradient back, unlike those after it
    kinds = [
        numbers.setdefault((_signature(whole, shapes, made_at, before, span), first_to_learn in span), len(numbers))
        for before, span in zip([0, *starts], starmap(range, pairwise(starts)), strict=False)
    ]
    # The outermost blocks are never like the others: they take cuBLAS's workspaces, and FSDP has none to prefetch.
    at, kinds = 1, kinds[:-1]
    while at < len(kinds):
        rows = ((_units_alike(kinds[at:], period), period) for period in range(1, _LONGEST_PERIOD + 1))
        count, period = max(rows, key=lambda row: (row[0] - 2) * row[1])
        if count > 2:
            yield Repeat(starts[at], starts[at + period] - starts[at], count)
            at += count * period
        else:
            at += 1


def _units_alike(kinds: Sequence[int], period: int) -> int:
    count = 1
    while kinds[count * period : (count + 1) * period] == kinds[:period]:
        count += 1
    return count


def _signature(whole: Architecture, shapes: Shapes, made_at: Mapping[str, int], before: int, span: range) -> Hashable:
    """Equal for blocks that do the same to their own weights, and to the results of the block from `before`."""
    own: dict[str, int] = {}

    def role(name: str) -> Hashable:
        if (index := made_at.get(name, -1)) >= before:
            return index - span.start, whole.layers[index].outputs.index(name)
        stored, readers = whole.state_dict.get(name), whole.readers.get(name)
        if (stored or name in shapes.cache_inputs) and readers and readers[0] in span and readers[-1] in span:
            return own.setdefault(name, len(own)), _unnamed(stored) if stored else shapes.tensors[name]
        return name

    outputs = set(whole.outputs)
    return tuple(
        (
            layer.kind,
            layer.in_place,
            *layer.attributes.items(),
            tuple(map(role, layer.inputs)),
            tuple(name in outputs for name in layer.outputs),
            tuple(map(role, whole.releases[index])),
        )
        for index, layer in zip(span, whole.layers[span.start : span.stop], strict=True)
    )


def _is_self_contained(whole: Architecture, shapes: Shapes, repeat: Repeat) -> bool:
    """No later layer and no loss reads what is left out."""
    answers, end = {*whole.outputs} - shapes.cache_outputs, repeat.last + repeat.length
    layers = (whole.layers[index] for index in repeat.left_out)
    made = ((layer, name) for layer in layers for name in layer.outputs if name)
    return all(
        whole.readers.get(name, (0,))[-1] < end and (name not in answers or layer.kind == "Cache")
        for layer, name in made
    )
