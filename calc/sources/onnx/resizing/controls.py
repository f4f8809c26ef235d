"""From a scenario's size controls to the shape of each input."""

import re
from collections.abc import Collection, Iterable, Mapping

from calc.core.dtypes import Shape
from calc.core.errors import Error
from calc.core.units import format_shape
from calc.network.shapes import Input, Sizes, on_axes
from calc.scenario import Scenario
from calc.sources.onnx.reading.value_info import UNKNOWN_RANK
from calc.sources.onnx.resizing.input_axes import Axes, Extents, Role

Shapes = tuple[tuple[str, Shape], ...]  # by tensor, in a form that can be a cache's key

CONTROLS: Mapping[str, tuple[Role, ...]] = {
    "batch": (Role.BATCH,),
    "image": (Role.DEPTH, Role.HEIGHT, Role.WIDTH),
    "sequence": (Role.SEQUENCE,),
    "context": (Role.CONTEXT,),
}
USUAL_IMAGE = 224
USUAL_TOKENS = 128
USUAL_DEPTH = 32
USUAL_SAMPLES = 16_000  # a second of speech

_LACKS = {"batch": "batch axis", "image": "image input", "sequence": "sequence axis", "context": "KV cache that grows"}
_ALWAYS_TRUE = (("batch", 1), ("context", 0))  # of any model, so no control is needed
_MOST_LISTED = 4
_MADE_UP = re.compile(r"s\d+|unk__\d+|DynamicDimension\.\d+")


def usual_extents(axes: Axes) -> Extents:
    """What the file fixes, and a usual size for the rest."""
    baked = dict(axes.baked)
    if Role.TOTAL in baked:
        del baked[Role.TOTAL]
        baked.setdefault(Role.SEQUENCE, None)
    return {meaning: _usual(meaning, axes) if extent is None else extent for meaning, extent in baked.items()}


def _usual(meaning: str, axes: Axes) -> int:
    if meaning == Role.SEQUENCE:
        lengthy = (each for each in axes.inputs if any(axis.meaning == meaning for axis in axes.by_input[each.name]))
        return USUAL_SAMPLES if _is_waveform(next(lengthy, None)) else USUAL_TOKENS
    if meaning == Role.CONTEXT:  # a model that takes one token at a time always has a past
        return USUAL_TOKENS if axes.baked.get(Role.SEQUENCE) == 1 else 0
    if meaning in (Role.HEIGHT, Role.WIDTH):
        return USUAL_IMAGE
    if meaning == Role.DEPTH:
        return USUAL_DEPTH
    ends_an_input = any(len(each) == 3 and each[-1].meaning == meaning for each in axes.by_input.values())
    return 3 if "channel" in meaning.lower() else USUAL_TOKENS if ends_an_input else 1


def _is_waveform(each: Input | None) -> bool:
    """Floats with time as their last axis, in one or two channels."""
    if each is None or not each.dtype.floating or not isinstance(each.axes[-1], str):
        return False
    return each.axes[1:-1] in ((), (1,), (2,))


def roles_of(control: str, extents: Extents) -> tuple[Role, ...]:
    """The axes that a control sets in this model; none where the model lacks it."""
    roles = tuple(role for role in CONTROLS[control] if role in extents or role != Role.DEPTH)
    return roles if all(role in extents for role in roles) else ()


def as_sizes(extents: Extents) -> Sizes:
    image = tuple(extents[role] for role in roles_of("image", extents)) or None
    return Sizes(extents.get(Role.BATCH), image, extents.get(Role.SEQUENCE), extents.get(Role.CONTEXT))


def asked_extents(scenario: Scenario, axes: Axes, defaults: Extents) -> Extents:
    available = [control for control in CONTROLS if roles_of(control, defaults)]
    asked: dict[str, int] = {}
    for control in CONTROLS:
        value = getattr(scenario, control)
        if value is not None and control in available:
            asked |= on_axes(roles_of(control, defaults), value, list_inputs(axes))
        elif value is not None and (control, value) not in _ALWAYS_TRUE:
            raise Error(
                f"The model has no {_LACKS[control]}, so {control} doesn't apply. Its inputs are: {list_inputs(axes)}. "
                f"Leave {control} out, and set {' or '.join([*available, 'shapes'])}."
            )
    return asked


def implied_extents(given: Mapping[str, Shape], inputs: Collection[Input], axes: Axes, defaults: Extents) -> Extents:
    """The sizes that the shapes of some inputs set for the others."""
    implied: dict[str, int] = {}
    for each in inputs:
        if (shape := given.get(each.name)) is None:
            continue
        if len(shape) != len(each.axes) and each.axes != UNKNOWN_RANK:
            raise Error(
                f"The input {each.name!r} is declared as {_declared(each, axes)}, "
                f"so it can't be {format_shape(shape)}. Give {len(each.axes)} numbers, one for each axis."
            )
        for axis, extent in zip(axes.by_input[each.name], shape, strict=False):
            if axis.meaning:
                implied.setdefault(axis.meaning, extent)
    if (total := implied.pop(Role.TOTAL, None)) is not None:
        implied.setdefault(Role.SEQUENCE, max(1, total - implied.get(Role.CONTEXT, defaults.get(Role.CONTEXT, 0))))
        if Role.CONTEXT in defaults:
            implied.setdefault(Role.CONTEXT, max(0, total - implied[Role.SEQUENCE]))
    return implied


def input_shapes(
    axes: Axes, extents: Extents, given: Mapping[str, Shape] | None = None, asked: Collection[str] = ()
) -> Shapes:
    """A control that is asked for wins over a given shape, so that a search can still move it."""
    extents = {**extents, Role.TOTAL: extents.get(Role.CONTEXT, 0) + extents.get(Role.SEQUENCE, 0)}
    winning = {*asked, Role.TOTAL} if Role.SEQUENCE in asked or Role.CONTEXT in asked else asked
    shapes = []
    for name, declared in axes.by_input.items():
        shape = [extents[meaning] if meaning else baked or 0 for meaning, baked in declared]
        if given and name in given:
            own = {Role.SEQUENCE} if _has_a_length_of_its_own(name, axes, given) else set()
            won = {at: shape[at] for at, axis in enumerate(declared) if axis.meaning in {*winning} - own}
            shape = [won.get(at, extent) for at, extent in enumerate(given[name])]
        shapes.append((name, tuple(shape)))
    return tuple(shapes)


def _has_a_length_of_its_own(name: str, axes: Axes, given: Collection[str]) -> bool:
    """As a decoder's input has, where the file names its length apart from that of the inputs left to the control."""

    def lengths(inputs: Iterable[Input]) -> set[int | str | None]:
        pairs = (pair for each in inputs for pair in zip(each.axes, axes.by_input[each.name], strict=False))
        return {declared for declared, axis in pairs if axis.meaning == Role.SEQUENCE}

    others = lengths(each for each in axes.inputs if each.name not in given)
    return bool(others) and others.isdisjoint(lengths(each for each in axes.inputs if each.name == name))


def list_inputs(axes: Axes) -> str:
    return listed([f"{each.name} ({_declared(each, axes)})" for each in axes.inputs]) or "none"


def listed(texts: list[str]) -> str:
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _declared(each: Input, axes: Axes) -> str:
    """A name that an exporter made up, like s53, gives way to what the axis is."""
    roles = {at: axis.meaning for at, axis in enumerate(axes.by_input[each.name]) if axis.meaning in tuple(Role)}
    names = (roles.get(at, name) if _MADE_UP.fullmatch(name) else name for at, name in enumerate(map(str, each.axes)))
    return "×".join(map(str, names)) or "a scalar"
