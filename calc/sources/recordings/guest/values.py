"""What the script reads back from the card.

Each storage remembers the call that wrote it, and nothing is computed until a value is asked for. Then the calls behind
it run on the CPU, back to the host's own tensors or to a result that is too costly, such as a convolution's. Those are
made up, so what follows from them is consistent (indices are in range, a loss is finite), but is a guess.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_BYTES = 1 << 26  # of a tensor that is computed
_MADE_UP = torch.Generator().manual_seed(0)


class Content:
    """What a storage holds from one write to the next."""

    __slots__ = ("call", "data", "fill", "guessed")

    def __init__(self, guessed: bool, call: "Pending | None" = None, data: Any = None, fill: Any = None) -> None:
        self.guessed, self.call, self.data, self.fill = guessed, call, data, fill


class View(NamedTuple):
    content: Content
    size: int  # of the storage
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype

    def on(self, storage: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class Pending(NamedTuple):
    """A call that has not run. Its arguments hold views in place of tensors."""

    function: Any
    arguments: Sequence[Any]
    options: dict[str, Any]
    results: list[View]  # the new tensors, by position
    written: list[tuple[View, Content]]  # the arguments that it changes, and what they then hold

    def needs(self) -> Iterator[Content]:
        for each in (*self.arguments, *self.options.values()):
            for view in each if type(each) is list else (each,):
                if isinstance(view, View) and view.content.call:
                    yield view.content


def value_of(view: View) -> Tensor:
    """On the host. It may be shared, so a caller that hands it to the script copies it."""
    stack = [view.content]
    while stack:  # a chain of calls can be longer than Python's stack
        if not (call := stack[-1].call):
            stack.pop()
        elif needed := next(call.needs(), None):
            stack.append(needed)
        else:
            _run(call)
    if view.content.data is None:
        view.content.data = _made_up(view).untyped_storage()
    return view.on(view.content.data)


def on_host(arguments: Any) -> Any:
    if isinstance(arguments, View):
        return value_of(arguments)
    if isinstance(arguments, torch.device):
        return torch.device("cpu")
    if isinstance(arguments, dict):
        return {name: on_host(each) for name, each in arguments.items()}
    return [on_host(each) for each in arguments] if isinstance(arguments, list) else arguments


def _run(call: Pending) -> None:
    made = [view.content for view in call.results] + [content for _, content in call.written]
    try:
        copies = {id(view): view.on(value_of(view).untyped_storage().clone()) for view, _ in call.written}  # type: ignore[no-untyped-call]
        arguments = [copies[id(each)] if id(each) in copies else on_host(each) for each in call.arguments]
        options = {
            name: copies[id(each)] if id(each) in copies else on_host(each) for name, each in call.options.items()
        }
        results = call.function(*arguments, **options)
        for view, result in zip(
            call.results, [results] if isinstance(results, Tensor) else results or (), strict=False
        ):
            view.content.data = torch.UntypedStorage(view.size, device="cpu")  # type: ignore[no-untyped-call]
            view.on(view.content.data).copy_(result)
        for view, content in call.written:
            content.data = copies[id(view)].untyped_storage()
    except (RuntimeError, IndexError):  # the CPU has no such kernel, or made-up values don't suit it
        for content in made:
            content.data, content.guessed = None, True
    for content in made:
        content.call = None


def _made_up(view: View) -> Tensor:
    """Between 0 and 1, where logarithms and roots are finite. A large one is left untouched, and takes no memory."""
    count, fill = max(view.size // view.dtype.itemsize, 1), view.content.fill
    if view.size > MOST_BYTES and fill is None:
        return torch.empty(count, dtype=view.dtype, device="cpu")
    if fill is not None or not view.dtype.is_floating_point:
        return torch.full((count,), fill or 0, dtype=view.dtype, device="cpu")
    return torch.empty(count, device="cpu").uniform_(0.05, 0.95, generator=_MADE_UP).to(view.dtype)
