"""The sentences that say which sizes were chosen, what was guessed, and what to try instead."""

from collections.abc import Collection, Iterator, Sequence

from calc.core.notes import Note
from calc.core.units import format_shape
from calc.sources.onnx.failures import Guess
from calc.sources.onnx.resizing.controls import Shapes, listed, roles_of
from calc.sources.onnx.resizing.input_axes import Axes, Extents, Role
from calc.sources.onnx.shapes.propagation import Walk

_MOST_GUESSES = 8


def describe(extents: Extents) -> str:
    return ", ".join(text for _, text in _settings(extents))


def describe_shapes(shapes: Shapes) -> str:
    return listed([f"{name} = {format_shape(shape)}" for name, shape in shapes]) or "its own sizes"


def _settings(extents: Extents) -> Iterator[tuple[str, str]]:
    """Each Scenario field that the extents belong to, with its value in words."""
    image = roles_of("image", extents)
    for meaning, extent in extents.items():
        if image and meaning == Role.HEIGHT:
            yield "image", f"image {format_shape(tuple(extents[role] for role in image))}"
        elif meaning in (Role.BATCH, Role.SEQUENCE, Role.CONTEXT):
            yield str(meaning), f"{meaning} {extent:,}"
        elif meaning == Role.DEPTH and not image:
            yield "image", f"depth {extent:,}"
        elif meaning not in image:
            yield "shapes", f"{meaning} = {extent:,}"


def on_sizes(axes: Axes, extents: Extents, implied: Extents, asked: Extents) -> Iterator[Note]:
    """`implied` are the extents that come from the shapes of inputs, and `asked` those from the controls."""
    baked = {each: extent for each in extents if (extent := axes.baked.get(each)) is not None}
    chosen = {each: extents[each] for each in extents if each not in {*baked, *implied, *asked}}
    for setting, text in _settings(chosen):
        yield Note(f"The file leaves a size open, so {text} was chosen.", guess=setting == "shapes", setting=setting)
    in_use = {each: extents[each] for each in baked}
    for (setting, was), (_, now) in zip(_settings(baked), _settings(in_use), strict=True):
        if was != now:
            yield Note(f"The file was exported at {was}. Its shapes were re-derived for {now}.", setting=setting)
    displaced = {each: extent for each, extent in asked.items() if implied.get(each, extent) != extent}
    for setting, text in _settings(displaced):
        yield Note(f"The shapes that were given are used at {text}.", setting=setting)


def on_guesses(walk: Walk, overrides: Collection[str]) -> Iterator[Note]:
    """One note for each kind of guess, which names the first tensor of that kind that is still open."""
    if walk.refusal:
        text = f"The batch axis is declared free, but {walk.refusal}. The model's code is taken to follow the batch."
        yield Note(text, guess=True, setting="batch")
    kinds: dict[tuple[str, str], list[Guess]] = {}
    for guess in walk.guesses:
        if not guess.sized or _open_outputs(walk, guess):
            kinds.setdefault((guess.node.op, guess.reason), []).append(guess)
    for first, *others in list(kinds.values())[:_MOST_GUESSES]:
        node = first.node
        text = f"The node {node.name!r} ({'.'.join(filter(None, (node.domain, node.op)))}) {first.reason}."
        if first.sized:
            name = _open_outputs(walk, first)[0]
            shape = format_shape(walk.tensors[name].shape)
            text += f" Its output {name!r} is taken to be {shape}{', the most it can be' * first.bound}."
            text += " Give that tensor a shape to overrule this."
        if others:
            text += f" {len(others):,} more like it."
        yield Note(text, guess=True, setting="shapes" if first.sized else None)
    if len(kinds) > _MOST_GUESSES:
        yield Note(f"{len(kinds) - _MOST_GUESSES} more kinds of node have assumed sizes.", guess=True, setting="shapes")
    for name in overrides:
        if name in walk.tensors and name in walk.program.producers:
            yield Note(f"The tensor {name!r} is {format_shape(walk.tensors[name].shape)}, as given.", setting="shapes")


def _open_outputs(walk: Walk, guess: Guess) -> list[str]:
    return [name for name in guess.node.outputs if name and not walk.tensors[name].exact]


def nearest(working: Sequence[Extents], axes: Axes) -> str:
    subject = "sizes that work are" if len(working) > 1 else "size that works is"
    text = f"The nearest {subject} {' and '.join(map(describe, working))}."
    if any(axes.baked.get(meaning) is not None for meaning in working[0]):
        text += " For others, export the model at that size, or with those axes left free."
    return text
