"""Put passes at several sizes together into one program."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from calc.network.layers import NUMBER
from calc.sources.capture.observing.fitting import Fitter, windowed
from calc.sources.capture.observing.passes import Pass
from calc.sources.capture.observing.tape import ObservedCall, Value
from calc.sources.capture.recording import Extent, Formula, ForwardPass, RecordedCall, Repetition, Result

Shapes = dict[Value, tuple[Extent, ...]]


def loops_over(axes: Sequence[str], example: Pass, other: Pass) -> list[Repetition] | None:
    """The loops that take more trips in the other pass. None where it differs in any other way."""
    calls = {call.place: call for call in other.calls}
    for call in example.calls:
        twin = calls.get(call.place)
        if not twin or any(len(a.shape) != len(b.shape) for a, b in zip(call.outputs, twin.outputs, strict=False)):
            return None
    if len(calls) == len(example.calls):
        return []
    more = other.sizes[axes[0]] - example.sizes[axes[0]]
    before, after = (Counter(call.place[0] for call in each.calls) for each in (example, other))
    added = after - before
    if len(axes) > 1 or more <= 0 or any(count % more or site not in before for site, count in added.items()):
        return None
    last_trip = [
        index
        for index, call in enumerate(example.calls)
        if call.place[1] >= before[call.place[0]] - added[call.place[0]] // more
    ]
    starts = [index for index in last_trip if index - 1 not in last_trip]
    stops = [index + 1 for index in last_trip if index + 1 not in last_trip]
    return [Repetition(axes[0], *span) for span in zip(starts, stops, strict=True)]


def program_of(
    passes: Sequence[Pass], axes: Mapping[str, tuple[Extent, ...]], free: Mapping[str, int], loops: Sequence[Repetition]
) -> ForwardPass:
    """The first pass is the example's. `axes` has each input's."""
    example, fitter = passes[0], Fitter([{axis: each.sizes[axis] for axis in free} for each in passes])
    by_place = [{call.place: call for call in each.calls} for each in passes]
    shapes: Shapes = {
        value: tuple(
            axis if axis in free else extent for axis, extent in zip(axes[value.name], value.shape, strict=True)
        )
        for value in example.inputs
    }
    steps, sites, guesses = [], {}, [*example.guesses]  # type: ignore[var-annotated]
    for call in example.calls:
        twins = [each[call.place] for each in by_place]
        near = [shapes.get(each, each.shape) for each in call.inputs if each]
        for index, value in enumerate(call.outputs):
            seen = zip(*(twin.outputs[min(index, len(twin.outputs) - 1)].shape for twin in twins), strict=True)
            shapes[value] = tuple(
                fitter.extent(extents, near, [*_by_definition(call, value, axis, near)] if near else ())
                for axis, extents in enumerate(seen)
            )
        outputs = tuple(Result(each.name, shapes[each], each.dtype, each.dropped_after) for each in call.outputs)
        site = sites.setdefault(call.place[0], len(sites) + 1)
        read = tuple(each.name if each else NUMBER for each in call.inputs)
        step = RecordedCall(call.name, call.kind, call.scope, read, outputs, call.attributes, call.in_place, site)
        steps.append(step)
    if not all(each.exact for each in fitter.formulas.values()) and not any(call.by_values for call in example.calls):
        guesses.append("Some tensors follow the sizes in no simple way. They are scaled from the example's.")
    return ForwardPass(
        inputs=tuple(Result(each.name, axes[each.name], each.dtype) for each in example.inputs),
        steps=tuple(steps),
        answers=tuple(each.name for each in example.answers),
        held=tuple(each.name for each in example.held),
        own_loss=example.own_loss,
        formulas=fitter.formulas,
        free=dict(free),
        repetitions=tuple(loops),
        guesses=tuple(guesses),
    )


def _by_definition(
    call: ObservedCall, value: Value, axis: int, near: Sequence[tuple[Extent, ...]]
) -> Iterator[Formula]:
    from_end, first = axis - len(value.shape), next(filter(None, call.inputs))
    if -from_end <= len(call.windows):
        yield windowed(near[0][from_end], call.windows[from_end])
    elif call.kind == "Concat":
        pieces = [shape[axis] for shape in near if len(shape) == len(value.shape)]
        yield from (Formula(((each,),)) for each in pieces[:1])
        yield Formula(tuple((each, count) for each, count in Counter(pieces).items()))
    elif call.by_values and axis == 0 and value.shape[0]:
        yield Formula(((*near[0], value.shape[0]),), max(prod(first.shape), 1), exact=False)
