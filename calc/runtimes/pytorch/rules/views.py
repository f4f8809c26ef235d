"""Views, and the copies that only move elements about."""

from collections.abc import Sequence
from itertools import zip_longest

from calc.core.dtypes import Shape
from calc.devices.kernels.work import IN_VECTORS, STRIDED
from calc.runtimes.pytorch import aten
from calc.runtimes.pytorch.autograd import record, record_several
from calc.runtimes.pytorch.rules.registry import Call, rule
from calc.runtimes.pytorch.tensor import Edge, Gradients, Tensor, kernel, reduce, result_type
from calc.traces.events import Part


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(call: Call, x: Tensor) -> Tensor:
    return aten.reshape(x, call.shape)


@rule("Transpose")
def transpose(call: Call, x: Tensor) -> Tensor:
    return aten.permute(x, tuple(axis % x.rank for axis in call.attribute("perm") or range(x.rank - 1, -1, -1)))


@rule("Expand")
def expand(call: Call, x: Tensor) -> Tensor:
    return aten.expand(x, call.shape)


@rule("Contiguous")
def contiguous(call: Call, x: Tensor) -> Tensor:
    return aten.contiguous(x)


@rule("Slice")
def slice_(call: Call, x: Tensor) -> Tensor:
    """Backward writes the gradient into zeros of the whole input's size, once for each axis that was cut."""
    axes = call.attribute("axes") or range(x.rank)
    steps = dict(zip((axis % x.rank for axis in axes), call.attribute("steps") or (), strict=False))
    if any(step < 0 for step in steps.values()):  # PyTorch has no negative strides: flip copies
        return record(x.new_result(call.shape), [x])
    for axis, extent in enumerate(call.shape):
        if extent != x.shape[axis]:
            strides = _with(x.strides, axis, x.strides[axis] * steps.get(axis, 1))
            x = record(x.view(_with(x.shape, axis, extent), strides), [x])
    return x


@rule("Select")
def select(call: Call, x: Tensor) -> Tensor:
    axis = call.attribute("axis", 0) % x.rank
    return record(x.view(call.shape, x.strides[:axis] + x.strides[axis + 1 :]), [x])


@rule("Split")
def split(call: Call, x: Tensor) -> Sequence[Tensor]:
    return pieces_of(x, call.shapes)


def pieces_of(x: Tensor, shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """Backward concatenates, with zeros for the pieces that had no gradient."""

    def backward(grads: Gradients, edges: Sequence[Edge]) -> Gradients:
        any_grad = next(filter(None, grads))
        pieces = [grad or any_grad.new_result(shape) for grad, shape in zip(grads, shapes, strict=True)]
        return [_concatenated(pieces, edges[0].shape)]

    if len(shapes) == 1:
        return [x]
    return record_several([x.view(shape, x.strides) for shape in shapes], [x], backward)


@rule("Concat")
def concatenate(call: Call, *pieces: Tensor) -> Tensor:
    return record(_concatenated(pieces, call.shape), pieces, _narrowed)


def cat(pieces: Sequence[Tensor], axis: int = -1) -> Tensor:
    shape = _with(pieces[0].shape, axis % pieces[0].rank, sum(piece.shape[axis] for piece in pieces))
    return record(_concatenated(pieces, shape), pieces, _narrowed)


def _narrowed(grad: Tensor, edges: Sequence[Edge | None]) -> Gradients:
    """Views, so the whole gradient lives as long as any piece."""
    return [edge and grad.view(edge.shape, grad.strides) for edge in edges]


def split_last(x: Tensor, *widths: int) -> Sequence[Tensor]:
    return pieces_of(x, [(*x.shape[:-1], width) for width in widths])


def narrow(x: Tensor, extent: int, axis: int = -1) -> Tensor:
    """A slice along one axis. Backward writes the gradient into zeros of the whole size."""
    return record(x.view(_with(x.shape, axis % x.rank, extent), x.strides), [x])


@rule("LastPosition")
def last_position(call: Call, x: Tensor) -> Tensor:
    return narrow(x, 1, axis=1)


@rule("Cache")
def cache(call: Call, *keys_and_values: Tensor) -> Sequence[Tensor]:
    """A growing cache concatenates, so it holds copies."""
    copies = [tensor.new_result(tensor.shape) for tensor in keys_and_values]
    for copy in copies:
        copy.storage.relabel(Part.KV_CACHE)
    return copies


@rule("Pad")
def pad(call: Call, x: Tensor) -> Tensor:
    constant = call.attribute("mode", "constant") == "constant"
    output = x.new_result_formatted(call.shape, x.is_channels_last)
    return record(output, [x], _in_the_gradients_format, saved=[] if constant else [x])


@rule("ZeroPad")
def zero_pad(call: Call, x: Tensor) -> Tensor:
    shape = x.shape[:2] + tuple(map(sum, zip_longest(x.shape[2:], call.attribute("added"), fillvalue=0)))
    return record(x.new_result_formatted(shape, x.is_channels_last), [x], _in_the_gradients_format)


@rule("Roll", "DepthToSpace", "SpaceToDepth", "Unfold", "Col2Im", "ReverseSequence", "Resample", "LayerInput")
def rearrange(call: Call, x: Tensor, *_: Tensor | None) -> Tensor:
    """Moved, interpolated or picked: backward needs nothing large."""
    source = x.contiguous() if call.layer.kind == "Roll" else x
    return record(source.new_result(call.shape), [x])


@rule("Tile")
def repeat(call: Call, x: Tensor) -> Tensor:
    return record(x.new_result(call.shape), [x], lambda grad, edges: [reduce(grad, (), edges[0].shape)])


def _in_the_gradients_format(grad: Tensor, edges: Sequence[Edge], *_: object) -> Gradients:
    return [grad.new_result_formatted(edges[0].shape, grad.is_channels_last)]


def _concatenated(pieces: Sequence[Tensor], shape: Shape) -> Tensor:
    output = pieces[0].new_empty_formatted(shape, all(piece.is_channels_last for piece in pieces), result_type(*pieces))
    kernel(output, *pieces, work=IN_VECTORS if all(piece.is_dense for piece in pieces) else STRIDED)
    return output


def _with(extents: Shape, axis: int, value: int) -> Shape:
    return (*extents[:axis], value, *extents[axis + 1 :])
