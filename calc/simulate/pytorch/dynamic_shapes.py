"""One job at many sizes. As in torch.compile, the extents that were seen to change are simulated as symbols."""

from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import starmap
from operator import attrgetter, eq
from typing import Any

from calc.devices.hardware import Hardware
from calc.dtypes import DType, Shape
from calc.memo import Memo
from calc.network.network import Network
from calc.network.shapes import TensorInfo
from calc.scenario import Scenario
from calc.simulate.pytorch.tracing import runs_abridged, trace
from calc.symbolic import ShapeEnv, Symbol, Template
from calc.traces.trace import Trace

_MOST_TEMPLATES = 4  # for one job on one kind of card. Each takes as long as two or three simulations

Spec = tuple[Shape, DType, bool]  # all that a simulation reads of a tensor
Specs = list[Spec]
_spec = attrgetter("shape", "dtype", "exact")


def trace_dynamically(network: Network, scenario: Scenario, hardware: Hardware, jobs: Memo["_Templates"]) -> Trace:
    """Exactly the trace that simulating gives, from one of the job's templates where that pays."""
    if runs_abridged(network, scenario):  # simulating is then the lesser part of an estimate, and replaying the greater
        return trace(network, scenario, hardware)
    if scenario.generate or scenario.validation_batch:  # their later passes have other shapes than the network's
        return trace(network, scenario, hardware)
    return jobs.get(_job_key(network, scenario), _Templates).trace(network, scenario, hardware)


def _job_key(network: Network, scenario: Scenario) -> Hashable:
    """All that a simulation reads, but for the tensors' specs and the card."""
    shapes, settings = network.shapes, scenario.key("network", "trace")
    names = tuple(shapes.tensors), shapes.inputs, shapes.cache_inputs, shapes.cache_outputs
    return network.architecture, network.worst_case, settings, names, *shapes.trip_counts.items()


@dataclass(eq=False)
class _Templates:
    _seen: list[Specs] = field(default_factory=list)
    _compiled: list[Template[Trace]] = field(default_factory=list)

    def trace(self, network: Network, scenario: Scenario, hardware: Hardware) -> Trace:
        """A job's first sizes get no template, as they may be its last."""
        tensors = network.shapes.tensors
        specs = [*map(_spec, tensors.values())]
        suitable = [template for template in self._compiled if template.as_recorded.suits(hardware)]
        for template in reversed(suitable):
            if found := template.at(tensors, specs):
                return found
        self._seen = self._seen or [specs]
        others = [each for each in self._seen if each != specs]
        if not others or len(suitable) >= _MOST_TEMPLATES or any(each.is_specialised for each in suitable):
            return trace(network, scenario, hardware)
        template = _compile(network, scenario, hardware, specs, others)
        self._compiled.append(template)
        self._seen.append(specs)
        return template.as_recorded


def _compile(
    network: Network, scenario: Scenario, hardware: Hardware, specs: Specs, others: Sequence[Specs]
) -> Template[Trace]:
    with closing(ShapeEnv(network.shapes.tensors, specs)) as env:
        given_tensors, given_specs = env.arguments
        symbolic_specs = _symbolic(given_specs, others)
        env.apply(eq, given_specs, env.lifted(symbolic_specs), guards=True)
        tensors = dict(zip(network.shapes.tensors, starmap(cache(TensorInfo), symbolic_specs), strict=True))
        env.lift_as(tensors, given_tensors)
        env.lift_as(network.architecture, network.architecture)
        symbolic = replace(network, shapes=replace(network.shapes, tensors=tensors))
        return env.template(trace(symbolic, scenario, hardware))


def _symbolic(specs: Symbol, others: Sequence[Specs]) -> Specs:
    """An extent that has never changed stays a number, and those that have always been equal share a symbol."""
    extents: dict[tuple[int, ...], Any] = {}
    alike: dict[tuple[Spec, ...], Spec] = {}

    def extent(index: int, axis: int, history: tuple[int, ...]) -> Any:
        if history not in extents:
            extents[history] = specs.env.apply(_extent_of, specs, index, axis) if len({*history}) > 1 else history[0]
        return extents[history]

    def spec(index: int, history: tuple[Spec, ...]) -> Spec:
        if history not in alike:
            shape, dtype, exact = history[0]
            axes = zip(*(each for each, _, _ in history if len(each) == len(shape)), strict=True)
            alike[history] = tuple(extent(index, *each) for each in enumerate(axes)), dtype, exact
        return alike[history]

    return [spec(*each) for each in enumerate(zip(specs.hint, *others, strict=True))]


def _extent_of(specs: Specs, index: int, axis: int) -> int:
    """0 where the tensor has lost that axis. The guard on the specs then fails."""
    shape = specs[index][0]
    return shape[axis] if axis < len(shape) else 0
