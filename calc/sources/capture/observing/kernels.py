"""Where CUDA does something else than the meta device, or the meta device nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calc.core.dtypes import DType
from calc.network.registry import Registry
from calc.sources.capture.observing.tensors import CARD, dtype_of, stand_in
from calc.sources.capture.recording import Attribute
from calc.sources.capture.temporaries import ELEMENTWISE_LOSSES, SCANS
from calc.sources.recordings.guest.dispatching import operands, with_operands

aten = torch.ops.aten
# Each takes the operator and its arguments, and makes the calls that CUDA would, or returns NotImplemented.
LOWERINGS = Registry[Callable[..., Any]]()


@LOWERINGS.register("lstm_cell", "gru_cell")
def _cell(func: Any, x: Tensor, state: Any, weight: Tensor, hidden_weight: Tensor, *biases: Tensor | None) -> Any:
    is_gru = isinstance(state, Tensor)
    gates = functional.linear(x, weight), functional.linear(state if is_gru else state[0], hidden_weight)
    if is_gru:
        return aten._thnn_fused_gru_cell(*gates, state, *biases)[0]
    return aten._thnn_fused_lstm_cell(*gates, state[1], *biases)[:2]


@LOWERINGS.register("index", "index_put", "index_put_", "_index_put_impl_")
def _masks_as_indices(func: Any, x: Tensor, indices: Sequence[Tensor | None], *others: Any) -> Any:
    masks = [each for each in indices if each is not None and each.dtype == torch.bool]
    if not masks or (others and others[0].numel() == 1):  # one number is written with masked_fill_
        return NotImplemented
    expanded = (each.nonzero().unbind(1) if any(each is mask for mask in masks) else [each] for each in indices)  # type: ignore[union-attr]
    return func(x, [index for group in expanded for index in group], *others)


@LOWERINGS.register("one_hot")
def _one_hot(func: Any, x: Tensor, classes: int) -> Tensor:
    classes = classes if classes > 0 else int(x.max()) + 1
    return x.new_zeros((*x.shape, classes)).scatter_(-1, x.unsqueeze(-1), 1)


@LOWERINGS.register("cdist")
def _distances(func: Any, first: Tensor, second: Tensor, power: float, mode: int | None) -> Any:
    """From 26 rows it multiplies matrices. An example may have fewer, but a job whose memory matters does not."""
    return func(first, second, power, 1) if power == 2 and not mode else NotImplemented


@LOWERINGS.register("_pack_padded_sequence")
def _pack(func: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """It reads the lengths on the host, and returns there how many sequences each step has."""
    x, lengths = x.transpose(0, 1) if batch_first else x, lengths.cpu()
    counts = (lengths > torch.arange(min(int(lengths.max()), len(x)))[:, None]).sum(1)
    return x.flatten(0, 1)[: int(counts.sum())].clone(), counts


@LOWERINGS.register("_pad_packed_sequence")
def _pad(func: Any, x: Tensor, counts: Tensor, batch_first: bool, value: float, steps: int) -> tuple[Tensor, Tensor]:
    padded = x.new_full((max(steps, len(counts)), int(counts[0]), *x.shape[1:]), value)
    padded.flatten(0, 1)[: len(x)] = x
    return padded.transpose(0, 1) if batch_first else padded, (counts > torch.arange(int(counts[0]))[:, None]).sum(1)


def hidden_scratch(name: str, arguments: Mapping[str, Any], result: DType) -> dict[str, Attribute]:
    if name in SCANS and dtype_of(arguments["self"].dtype) != result:
        return {"scratch": (0, result.bits)}
    if name not in ELEMENTWISE_LOSSES or not arguments["reduction"]:
        return {}
    temporaries, keeps_memory = ELEMENTWISE_LOSSES[name]
    return {"scratch": (0, result.bits) * temporaries, "oversized": keeps_memory}


def results_on_meta(name: str, operator: Callable[[list[Any]], Any], values: list[Any]) -> Any:
    """Only their shapes, strides and types count."""
    x = values[0] if values else None
    if isinstance(x, Tensor):
        if name == "view" and isinstance(values[1], list):  # whether it can is for the real strides to say
            return x.contiguous().view(values[1]) if x.is_contiguous() else x.reshape(values[1])
        if name == "scaled_dot_product_attention" and x.ndim == 4:
            _check_attention(*values[:4])
            return x.new_empty(x.shape[0], x.shape[2], x.shape[1], values[2].shape[-1]).transpose(1, 2)
        if name == "batch_norm":  # its meta kernel is a slow decomposition
            if any(each is not None and each.shape != x.shape[1:2] for each in values[1:5]):
                raise RuntimeError(f"the norm's weights don't suit an input of {x.shape[1]} channels")
            return torch.empty_like(x)
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # their meta kernels loop over the steps
            packed = isinstance(values[3], list)
            hidden, bidirectional = operands(values[1 + packed]), values[7 + packed]
            return x.new_empty(*x.shape[:-1], hidden[0].shape[-1] * (1 + bidirectional)), *map(stand_in, hidden)
        if name == "_masked_softmax":  # it has no meta kernel
            return torch.empty_like(x)
        if name == "_grouped_mm" and x.dtype == torch.float32:  # CUDA takes it, with a product for each group
            halves = [stand_in(each, torch.bfloat16) for each in values[:2]]
            return stand_in(operator([*halves, *values[2:]]), x.dtype)
        if name.startswith("_thnn_fused"):
            state, (states, kept) = values[2], (2, 4) if "lstm" in name else (1, 5)
            return *(stand_in(state) for _ in range(states)), state.new_empty(len(state), kept * state.shape[1])
    try:
        return operator(values)
    except NotImplementedError:  # no meta kernel: the CPU's shows the shapes
        zeros = with_operands(values, lambda each: torch.zeros(each.shape, dtype=each.dtype))
        return with_operands(operator([torch.device("cpu") if each is CARD else each for each in zeros]), stand_in)


def _check_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError("the query, the key and the value don't suit each other")
    if mask is not None:
        mask.expand(*query.shape[:-1], key.shape[-2])
