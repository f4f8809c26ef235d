"""What the dispatcher does for CUDA and not for the meta device: autocast, and the choice of fused kernels.

Both happen above autograd, so they are registered at a dispatch key that is always on: another device's autocast.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import fast_paths
from .autocast import CELLS, DETECTION, FLOAT_RESULTS, OVERLOADS, operand_type
from .dispatching import operands, with_operands
from .patching import Function, patch
from .recorder import THREAD, Recorder, label, on_card, unrecorded

_KEY = "AutocastPrivateUse1"
_DISPATCH_KEY: Any = torch._C._parse_dispatch_key(_KEY)
_LIBRARIES: list[Any] = []  # their kernels last as long as they do
aten = torch.ops.aten


def install(recorder: Recorder) -> None:
    forms = _CudaForms(recorder).by_operator()
    library: Any = torch.library.Library
    _LIBRARIES.extend(library(each, "IMPL") for each in ("_", "aten", "torchvision"))
    _LIBRARIES[0].fallback(torch.library.fallthrough_kernel, _KEY)
    for name in OVERLOADS | forms.keys():
        is_cast = name in OVERLOADS or name.startswith(tuple(f"aten::{each}." for each in CELLS))
        _LIBRARIES[1].impl(name, partial(_run, name, is_cast, forms.get(name)), _KEY, with_keyset=True)
    for name in (f"torchvision::{each}" for each in DETECTION):
        _LIBRARIES[2].impl(name, partial(_run, name, True, None), _KEY, with_keyset=True)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_DISPATCH_KEY, False)
    torch._C._dispatch_tls_set_dispatch_key_included(_DISPATCH_KEY, True)

    @patch(torch, "clear_autocast_cache")
    def clear(original: Callable[[], None]) -> None:
        original()
        THREAD.cast_weights.clear()

    for kind, fused in fast_paths.FORWARDS.items():

        @patch(kind, "forward")
        def forward(original: Function, module: Any, *given: Any, fused: Function = fused, **options: Any) -> Any:
            tensors = [*operands([*given, *options.values()]), *module.parameters()]
            trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            return (fused if on_card(tensors[0]) and not trains else original)(module, *given, **options)


def _run(name: str, is_cast: bool, form: Any, keys: Any, *given: Any, **options: Any) -> Any:
    library, operator, overload = (*name.replace("::", ".").split("."), "default")[:3]
    function = getattr(getattr(getattr(torch.ops, library), operator), overload)
    onward = partial(function.redispatch, keys.remove(_DISPATCH_KEY))
    if THREAD.inside or not any(map(on_card, operands(given))):
        return onward(*given, **options)
    if is_cast and torch.is_autocast_enabled():
        torch.set_autocast_enabled(False)
        try:
            cast, options = _autocast(function, operator, given, options)
            result = function(*cast, **options)
            return result.to(given[0].dtype) if library == "torchvision" and isinstance(result, Tensor) else result
        finally:
            torch.set_autocast_enabled(True)
    result = form(*given, **options) if form else NotImplemented
    return onward(*given, **options) if result is NotImplemented else result


def _autocast(function: Any, operator: str, given: Sequence[Any], options: Any) -> tuple[Sequence[Any], Any]:
    lower = torch.get_autocast_dtype("cuda")
    if operator in FLOAT_RESULTS:
        typed = options.get("dtype") or any(isinstance(each, torch.dtype) for each in given)
        return given, options if typed or not _is_eligible(given[0]) else options | {"dtype": torch.float32}
    dtype = operand_type(operator, lower, [each.dtype for each in operands(given) if on_card(each)])

    def cast(x: Tensor) -> Tensor:
        if not _is_eligible(x) or x.dtype == dtype:
            return x
        is_weight = dtype == lower and x.requires_grad and x.is_leaf and not x._is_view()
        if not (is_weight and x.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
            return x.to(dtype)
        if x not in THREAD.cast_weights:
            THREAD.cast_weights[x] = x.to(dtype)
            label(THREAD.cast_weights[x], "weights")
        return THREAD.cast_weights[x]

    return with_operands(given[::-1], cast)[::-1], options  # GCC evaluates arguments from the right


def _is_eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and on_card(x) and x.is_floating_point() and x.dtype != torch.float64


class _Whole(torch.autograd.Function):
    """A call whose kernels depend on the card, and so are left to the rules.

    It saves a token with no elements, which stands for all that the rule keeps for backward.
    """

    @staticmethod
    def forward(context: Any, recorder: Recorder, name: str, options: Any, outputs: Any, *inputs: Any) -> Any:
        results = outputs()
        with unrecorded():
            token = torch.empty(0, device="meta")
        recorder.call(name, [("self", each) for each in inputs], [*results, token], options)
        context.save_for_backward(token)
        context.recorder, context.layouts = recorder, [x is not None and (x.shape, x.dtype) for x in inputs]
        context.orders = [x is not None and x.dim_order() for x in inputs]
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: Tensor | None) -> Any:
        (token,) = context.saved_tensors
        wanted = zip(context.needs_input_grad[4:], context.layouts, context.orders, strict=True)
        with unrecorded():
            gradients = [
                torch.empty_permuted(layout[0], order, dtype=layout[1], device="meta") if needed else None
                for needed, layout, order in wanted
            ]
        context.recorder.call("backward", [("self", each) for each in (token, *grads)], gradients, {})
        return None, None, None, None, *gradients


class _CudaForms:
    """Each takes an operator's arguments, and returns NotImplemented where CUDA does as the meta device."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def by_operator(self) -> dict[str, Callable[..., Any]]:
        forms: dict[str, Callable[..., Any]] = {
            "aten::dropout": self._dropout,
            "aten::softmax.int": partial(self._softmax, aten._softmax),
            "aten::log_softmax.int": partial(self._softmax, aten._log_softmax),
            "aten::_masked_softmax": lambda x, _mask, dim, _kind: x.softmax(dim),  # it has no meta kernel
            "aten::ctc_loss.Tensor": self._ctc_loss,
            "aten::scaled_dot_product_attention": self._attention,
            **({"aten::rms_norm": self._rms_norm} if hasattr(aten, "_fused_rms_norm") else {}),
        }
        for name, cell in CELLS.items():
            forms[f"aten::{name}.input"] = partial(self._recurrent, cell)
            forms[f"aten::{name}.data"] = partial(self._packed_recurrent, cell)
        return forms

    def _whole(self, name: str, options: Any, shapes: Sequence[Sequence[int]], *inputs: Any, order: Any = None) -> Any:
        def outputs() -> list[Tensor]:
            with unrecorded():
                dtype = inputs[0].dtype
                return [torch.empty_permuted(x, order or [*range(len(x))], dtype=dtype, device="meta") for x in shapes]

        trains = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
        return _Whole.apply(self._recorder, name, options | {"requires_grad": trains}, outputs, *inputs)

    @staticmethod
    def _dropout(x: Tensor, p: float, train: bool) -> Any:
        return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else NotImplemented

    @staticmethod
    def _softmax(kernel: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return kernel(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented

    @staticmethod
    def _ctc_loss(scores: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor, *rest: Any, **options: Any) -> Any:
        """CUDA's takes the lengths from the host too."""
        if on_card(counts):
            return NotImplemented
        return aten.ctc_loss.Tensor(scores, targets, lengths, counts.cuda(), *rest, **options)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, p: float = 0, causal: bool = False, **_: Any
    ) -> Any:
        if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2] or query.dtype != key.dtype:
            return NotImplemented  # which raises PyTorch's own error
        shape, options = (*query.shape[:-1], value.shape[-1]), {"dropout": p > 0, "is_causal": causal}
        order = (0, 2, 1, 3) if query.ndim == 4 and not query.is_contiguous() else None  # the query's own
        return self._whole("Attention", options, [shape], query, key, value, mask, order=order)[0]

    def _rms_norm(self, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: object = None) -> Any:
        if weight is not None and weight.dtype != x.dtype:
            return NotImplemented
        return self._whole("FusedRMSNorm", {"axis": -len(shape)}, [x.shape], x, weight)[0]

    def _recurrent(self, cell: str, x: Tensor, state: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
        _, layers, _, _, bidirectional, batch_first = settings
        states = [state] if isinstance(state, Tensor) else state
        shapes = [(*x.shape[:-1], states[0].shape[-1] * (1 + bidirectional)), *(each.shape for each in states)]
        options = {"cell": cell, "layers": layers, "batch_first": batch_first}
        return self._whole("Recurrent", options, shapes, x, *states, *weights)

    def _packed_recurrent(self, cell: str, x: Tensor, counts: Tensor, state: Any, *rest: Any) -> Any:
        """cuDNN sizes its spaces as for the padded batch."""
        padded = x.new_empty(len(counts), int(counts[0]), x.shape[-1])
        padded.flatten(0, 1)[: len(x)] = x
        output, *states = self._recurrent(cell, padded, state, *rest, False)
        return output.flatten(0, 1)[: len(x)], *states
