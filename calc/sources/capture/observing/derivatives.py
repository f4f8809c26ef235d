"""Watch autograd differentiate one call: what it saves, and what its backward allocates.

The result is the attributes of an `Observed` layer (calc/runtimes/pytorch/rules/observed.py).
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, count
from math import log
from typing import Any

import torch
from torch import Tensor

from calc.network.layers import NO_GRADIENT, PASSED_ON, SCALAR
from calc.sources.capture.observing.tensors import CARD, memory_of, stand_in
from calc.sources.capture.recording import Attribute
from calc.sources.recordings.guest.dispatching import QuietMode, operands, with_operands

_EXPLICIT = torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional


def of_operator(
    operator: Callable[..., Any], values: Sequence[Any], requires_grad: Sequence[bool], in_place: bool
) -> dict[str, Attribute]:
    """`operator` takes `values` as one list. `requires_grad` says which of the tensors in it need a gradient."""
    roots = [stand_in(each).requires_grad_(flag) for each, flag in zip(operands(values), requires_grad, strict=True)]
    inputs = [roots[0].clone() if in_place else roots[0], *roots[1:]]
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> int:
        saved.append(tensor)
        return len(saved) - 1

    remaining = iter(inputs)
    with torch.autograd.graph.saved_tensors_hooks(keep, saved.__getitem__):
        outputs = operands(operator(with_operands(values, lambda _: next(remaining))))
    ends = [each for each in outputs if each.requires_grad]
    if not ends:
        return {"no_grad": True}
    position = {memory_of(each): index for index, each in reversed(list(enumerate([*inputs, *outputs])))}
    sizes = [each.numel() for each in (*inputs, *outputs)]
    copies = [_described(each, sizes) for each in saved if memory_of(each) not in position and each.is_meta]
    seeds = [torch.empty(each.shape, dtype=each.dtype, device=CARD) for each in ends]

    def backward() -> list[Tensor | None]:
        found = iter(
            torch.autograd.grad(ends, [each for each in roots if each.requires_grad], seeds, allow_unused=True)
        )
        return [next(found) if each.requires_grad else None for each in roots]

    keeps = tuple(position[memory_of(each)] for each in saved if memory_of(each) in position)
    return {"keeps": keeps, "copies": tuple(chain(*copies)), **of_backward(backward, sizes)}


def of_backward(backward: Callable[[], Sequence[Any]], sizes: Sequence[int]) -> dict[str, Attribute]:
    """`backward` returns a gradient or None for each input. `sizes` are the operands' numbers of elements."""
    with _Allocations(sizes) as watched:
        gradients = backward()
    sources = (
        watched.live.get(memory_of(each), PASSED_ON) if isinstance(each, Tensor) else NO_GRADIENT for each in gradients
    )
    return {"backward": tuple(watched.events), "gradients": tuple(sources)}


def scratch_of(func: Any, call: Callable[[Any], Any], sizes: Sequence[int]) -> dict[str, Attribute]:
    """The temporaries of a kernel that is written with other operators. `call` runs the function that it is given."""
    if _composite_key(func) is None:
        return {}
    with _Allocations(sizes, opens_kernels=True) as watched:
        results = operands(call(func))
    kept = {watched.live.get(memory_of(each)) for each in results}
    numbers, events = count(), list(zip(watched.events[::2], watched.events[1::2], strict=True))
    temporaries: dict[int, int] = {}  # each one's number among all allocations, and among themselves
    scratch: list[int] = []
    for operand, bits in events:
        if not bits and ~operand in temporaries:
            scratch += ~temporaries[~operand], 0
        elif bits and (number := next(numbers)) not in kept:
            temporaries[number] = len(temporaries)
            scratch += operand, bits
    return {"scratch": tuple(scratch)} if scratch else {}


@cache
def _composite_key(func: Any) -> Any:
    """The dispatch key of a kernel that calls other operators on every device, or None."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    simple = func.is_view or torch.Tag.pointwise in func.tags or func._schema.name.endswith("_")
    return None if simple or has("CPU") or has("CUDA") else next(filter(has, _EXPLICIT), None)


class _Allocations(QuietMode):  # type: ignore[no-untyped-call]
    def __init__(self, sizes: Sequence[int], opens_kernels: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes, self._count, self._opens_kernels = sizes, 0, opens_kernels
        self.events: list[int] = []
        self.live: dict[int, int] = {}  # the number of each storage's allocation

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._opens_kernels and (key := _composite_key(func)) is not None:
            with self:
                return func._op_dk(key, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        read = {memory_of(each) for each in operands([*args, *(kwargs or {}).values()])}
        for tensor in operands(result):
            if tensor.is_meta and memory_of(tensor) not in read:
                self.live[memory_of(tensor)] = self._count
                self._count += 1
                self.events += _described(tensor, self._sizes)
                weakref.finalize(tensor.untyped_storage(), self._freed, memory_of(tensor))
        return result

    def _freed(self, memory: int) -> None:
        if memory in self.live:
            self.events += ~self.live.pop(memory), 0


def _described(tensor: Tensor, sizes: Sequence[int]) -> tuple[int, int]:
    """The operand that is nearest to it in size, and its bits. So it follows that operand to other sizes."""
    options = {index: size for index, size in enumerate(sizes) if size} | {SCALAR: 1}
    elements = max(tensor.numel(), 1)
    nearest = min(options, key=lambda index: (round(abs(log(options[index] / elements)), 6), options[index]))
    return nearest, tensor.dtype.itemsize * 8
