"""Give a Python loop over samples or time steps other trips than were observed: repeat its last one, or drop it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from calc.network.shapes import CannotRun
from calc.sources.capture.recording import ForwardPass, RecordedCall, Repetition, Result

_MOST_STEPS = 500_000


def unrolled(program: ForwardPass, more_trips: Mapping[str, int]) -> ForwardPass:
    for axis, count in more_trips.items():
        if count > 0:
            program = _Unroller(program, axis, count).program()
        for _ in range(-count):
            program = _without_last_trip(program, axis)
    return program


def _without_last_trip(program: ForwardPass, axis: str) -> ForwardPass:
    """The trip before takes its place. A loop stays as it is where that one ran other code, as a first trip may."""
    steps = program.steps
    loops = [
        (start, stop)
        for each, start, stop in program.repetitions
        if each == axis
        and 2 * start >= stop
        and _outline(steps[2 * start - stop : start]) == _outline(steps[start:stop])
    ]
    earlier = {index: index - (stop - start) for start, stop in loops for index in range(start, stop)}
    pairs = [pair for a, b in earlier.items() for pair in zip(steps[a].outputs, steps[b].outputs, strict=True)]
    twins, last = {own.name: twin.name for own, twin in pairs}, {twin.name: own for own, twin in pairs}
    kept = [index for index in range(len(steps)) if index not in earlier]
    position = {index: at for at, index in enumerate(kept)}
    for index in sorted(earlier):
        position[index] = position[earlier[index]]

    def read(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(twins.get(name, name) for name in names if twins.get(name) not in names)

    def result(old: Result) -> Result:
        at = last.get(old.name, old).dropped_after
        return old._replace(dropped_after=None if at is None else position[at])

    return replace(
        program,
        steps=tuple(
            each._replace(inputs=read(each.inputs), outputs=tuple(map(result, each.outputs)))
            for each in map(steps.__getitem__, kept)
        ),
        answers=read(program.answers),
        held=read(program.held),
        repetitions=tuple(Repetition(a, position[b], position[c - 1] + 1) for a, b, c in program.repetitions),
    )


def _outline(steps: Sequence[RecordedCall]) -> list[tuple[int, int]]:
    return [(each.site, len(each.outputs)) for each in steps]


class _Unroller:
    """Trip 0 is the last that was observed. Its twin is the one before, which shows what a trip hands to the next."""

    def __init__(self, program: ForwardPass, axis: str, count: int) -> None:
        self._old, self._axis, self._count = program, axis, count
        loops = [each for each in program.repetitions if each.axis == axis]
        self._loop_of = {index: loop for loop in loops for index in range(loop.start, loop.stop)}
        if len(self._loop_of) * count > _MOST_STEPS:
            raise CannotRun(f"The module loops over {axis} in Python, too often to simulate. Give a smaller {axis}.")
        self._twin: dict[str, Result] = {}
        self._successor: dict[str, tuple[str, Repetition]] = {}
        for index, loop in self._loop_of.items():
            step, before = program.steps[index], program.steps[max(index - (loop.stop - loop.start), 0)]
            twins = before.outputs if _outline([before]) == _outline([step]) else step.outputs
            for own, twin in zip(step.outputs, twins, strict=True):
                self._twin[own.name], self._successor[twin.name] = twin, (own.name, loop)
        self._order: list[tuple[int, int]] = []  # each new step, as an old one and a trip
        for index in range(len(program.steps)):
            self._order.append((index, 0))
            if (ended := self._loop_of.get(index)) and index == ended.stop - 1:
                self._order += [(at, trip) for trip in range(1, count + 1) for at in range(ended.start, ended.stop)]
        self._position = {each: position for position, each in enumerate(self._order)}

    def program(self) -> ForwardPass:
        old = self._old
        others = (each for each in old.repetitions if each.axis != self._axis)
        return replace(
            old,
            steps=tuple(self._step(*each) for each in self._order),
            answers=self._read_after(old.answers),
            held=self._read_after(old.held),
            repetitions=tuple(Repetition(a, self._position[b, 0], self._position[c - 1, 0] + 1) for a, b, c in others),
        )

    def _name(self, name: str, trip: int) -> str:
        return f"{name} ({self._axis} +{trip})" if trip else name

    def _step(self, index: int, trip: int) -> RecordedCall:
        step, loop = self._old.steps[index], self._loop_of.get(index)
        inputs = tuple(self._read_in(name, trip) for name in step.inputs) if loop else self._read_after(step.inputs)
        outputs = tuple(
            each._replace(name=self._name(each.name, trip), dropped_after=self._dropped(each, loop, trip))
            for each in step.outputs
        )
        attributes = step.attributes
        if trip and "checkpoint" in attributes and self._old.steps[index].site and self._is_inner(step, loop):
            attributes = {**attributes, "checkpoint": self._name(str(attributes["checkpoint"]), trip)}
        return step._replace(name=self._name(step.name, trip), inputs=inputs, outputs=outputs, attributes=attributes)

    def _is_inner(self, step: RecordedCall, loop: Repetition | None) -> bool:
        """Whether its checkpoint is inside the loop, and not around it."""
        before = self._old.steps[loop.start - 1 if loop else 0]
        return before.attributes.get("checkpoint") != step.attributes["checkpoint"]

    def _read_in(self, name: str, trip: int) -> str:
        if name in self._twin:
            return self._name(name, trip)
        return self._name(self._successor[name][0], trip - 1) if trip and name in self._successor else name

    def _read_after(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """What was collected in a list is read from every trip, and any other variable from the last."""
        read: list[str] = []
        for name in names:
            twin = self._twin.get(name)
            collected = twin and twin.name != name and twin.name in names
            trips = range(self._count + 1) if collected else [self._count if twin else 0]
            read += [self._name(name, trip) for trip in trips]
        return tuple(read)

    def _dropped(self, result: Result, loop: Repetition | None, trip: int) -> int | None:
        at = result.dropped_after
        if loop and trip < self._count:
            handed_on = self._twin[result.name].dropped_after
            if handed_on is not None and loop.start <= handed_on < loop.stop and handed_on != at:
                return self._position[handed_on, trip + 1]
        if at is None:
            return None
        if at not in self._loop_of:
            return self._position[at, 0]
        if loop:
            outlives = at == self._loop_of[at].stop - 1 and self._twin[result.name].dropped_after == at
            return self._position[at, self._count if outlives else trip]
        rebound = result.name in self._successor and at != self._loop_of[at].stop - 1
        return self._position[at, 0 if rebound else self._count]
