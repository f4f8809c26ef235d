"""Tensors travel between GPUs packed into flat buffers."""

from collections.abc import Iterable, Iterator

from calc.runtimes.pytorch.tensor import Tensor


def closed_when_full(tensors: Iterable[Tensor], first: int, later: int) -> Iterator[list[Tensor]]:
    """A bucket closes once it has reached its limit in bytes. No tensor is divided."""
    bucket: list[Tensor] = []
    size, limit = 0, first
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.bytes
        if size >= limit:
            yield bucket
            bucket, size, limit = [], 0, later
    if bucket:
        yield bucket


def closed_before_full(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """A bucket closes rather than pass its limit, so a large tensor travels alone."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.bytes > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.bytes
    if bucket:
        yield bucket


def flat(bucket: list[Tensor]) -> Tensor:
    return bucket[0].new_result((sum(tensor.elements for tensor in bucket),))
