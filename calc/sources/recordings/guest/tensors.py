"""Tensors on the card: they say that they are on CUDA, and can be moved, copied, printed and saved."""

import copy
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from .overlay import Overlay
from .patching import Function, after_import, patch
from .recorder import BASE, CARD, META, THREAD, Recorder, block_of, label_weights, on_card, unrecorded

_LEGACY_TYPES = {
    "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16, "Double": torch.float64,
    "Long": torch.int64, "Int": torch.int32, "Byte": torch.uint8, "Bool": torch.bool,
}  # fmt: skip


class _LegacyType(type):
    """torch.cuda.FloatTensor and the like."""

    dtype: torch.dtype

    def __call__(cls, *given: Any) -> Any:
        return getattr(torch, cls.__name__.rpartition(".")[2])(*given).to(CARD)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and on_card(x) and x.dtype == cls.dtype


def install(recorder: Recorder, overlay: Overlay) -> None:
    _answer_as_cuda()
    _move_to_the_card(recorder)
    _copy_and_save(overlay)
    after_import("triton.runtime.jit")(lambda module: _name_kernels(module, recorder))


def _is_cuda(device: Any) -> bool:
    if isinstance(device, Tensor):
        return on_card(device)
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _answer_as_cuda() -> None:
    def posing(name: str, answer: object) -> None:
        real = getattr(BASE, name).__get__
        setattr(Tensor, name, property(lambda x: answer if on_card(x) and not THREAD.inside else real(x)))

    for name, answer in {"device": CARD, "is_cuda": True, "is_meta": False}.items():
        posing(name, answer)
    patch(Tensor, "get_device")(lambda real, x: 0 if on_card(x) else real(x))
    patch(Tensor, "pin_memory")(lambda _, x, *__, **___: x)
    patch(Tensor, "record_stream")(lambda *_: None)
    # Libraries tell which weights are tied by their addresses.
    patch(Tensor, "data_ptr")(lambda real, x: real(x) + (x.untyped_storage().data_ptr() if on_card(x) else 0))
    patch(torch.UntypedStorage, "data_ptr")(lambda real, storage: getattr(block_of(storage), "address", real(storage)))

    @patch(torch._C, "_group_tensors_by_device_and_dtype")
    def grouped(original: Function, *given: Any) -> Any:
        return {(CARD if device == META else device, dtype): each for (device, dtype), each in original(*given).items()}


def _move_to_the_card(recorder: Recorder) -> None:
    @patch(Tensor, "to")
    def to(original: Function, x: Tensor, *given: Any, **options: Any) -> Any:
        target = options.get("device", given[0] if given else None)
        if isinstance(target, str | torch.device) and str(target) == "meta" and not THREAD.inside:
            with unrecorded():
                return original(x.detach(), *given, **options, copy=on_card(x)).requires_grad_(x.requires_grad)
        if _is_cuda(target) and not isinstance(target, Tensor):
            given, options = (
                (given, options | {"device": META}) if "device" in options else ((META, *given[1:]), options)
            )
        return original(x, *given, **options)

    @patch(Tensor, "cuda")
    def cuda(_: Function, x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return x.to(CARD, **options)

    @patch(torch._C._nn, "_parse_to")
    def parse_to(original: Function, *given: Any, **options: Any) -> Any:
        if not _is_cuda(options.get("device", given[0] if given else None)):
            return original(*given, **options)
        given = (given[0] if isinstance(given[0], Tensor) else CARD, *given[1:]) if given else ()
        return CARD, *original(*given, **options | ({"device": CARD} if "device" in options else {}))[1:]

    _device._device_constructors()  # `with torch.device(...)` knows them by identity, so before they are replaced

    @patch(torch, "tensor", "as_tensor", "asarray")
    def from_data(original: Function, data: Any, *given: Any, **options: Any) -> Any:
        device = options.get("device") or (data if isinstance(data, Tensor) else _device.CURRENT_DEVICE)
        if not _is_cuda(0 if options.get("device") == 0 else device) or THREAD.inside:
            return original(data, *given, **options)
        requires_grad = options.pop("requires_grad", False)
        stays = isinstance(data, Tensor) and on_card(data)
        made = original(data, *given, **options | {"device": META if stays else "cpu"})
        return made.to(CARD).requires_grad_() if requires_grad else made.to(CARD)

    @patch(Tensor, "new", "new_tensor")
    def like(original: Function, x: Tensor, *given: Any, **options: Any) -> Any:
        if not _is_cuda(options.get("device", x)):
            return original(x, *given, **options)
        options.pop("device", None)
        return original(torch.empty(0, dtype=x.dtype), *given, **options).to(CARD)

    types = {name: _LegacyType(f"torch.cuda.{name}Tensor", (), {"dtype": each}) for name, each in _LEGACY_TYPES.items()}
    vars(torch.cuda).update({f"{name}Tensor": each for name, each in types.items()})
    by_name = {each.__name__: each.dtype for each in types.values()}

    @patch(torch, "set_default_tensor_type")
    def set_default_type(original: Function, kind: Any) -> None:
        dtype = by_name.get(getattr(kind, "__name__", kind))
        torch.set_default_dtype(dtype) if dtype else original(kind)
        torch.set_default_device(CARD if dtype else None)

    @patch(Tensor, "type")
    def typed(original: Function, x: Tensor, dtype: Any = None, *rest: Any, **options: Any) -> Any:
        if dtype is None and on_card(x):
            return next(name for name, each in by_name.items() if each == x.dtype)
        wanted = by_name.get(getattr(dtype, "__name__", dtype))
        return x.to(CARD, wanted) if wanted else original(x, dtype, *rest, **options)

    # `module.to("cuda")` keeps each parameter's identity, on which optimizers and tied weights rely.
    patch(torch, "_has_compatible_shallow_copy_type")(lambda real, a, b: real(a, b) or on_card(a) or on_card(b))

    def set_data(x: Tensor, data: Tensor) -> None:
        if BASE.is_meta.__get__(x) == BASE.is_meta.__get__(data):
            BASE.data.__set__(x, data)
        else:
            grad, moved = x.grad, data.detach().requires_grad_(x.requires_grad)
            torch._C._swap_tensor_impl(x, moved)
            x.grad = None if grad is None else grad.to(data)

    @patch(torch.nn.Module, "_apply")
    def moved(original: Function, module: Any, *given: Any, **options: Any) -> Any:
        """A model may be gone by the end of the run, when the others' weights are labelled."""
        result = original(module, *given, **options)
        label_weights(module)
        return result

    Tensor.data = property(BASE.data.__get__, set_data)  # type: ignore[assignment]

    @patch(torch.UntypedStorage, "resize_")
    def resize(original: Function, storage: Any, size: int) -> Any:
        original(storage, size)
        recorder.resized(storage)
        return storage


def _copy_and_save(overlay: Overlay) -> None:
    patch(Tensor, "__repr__")(lambda real, x, **options: real(x.detach().cpu() if on_card(x) else x, **options))
    patch(Tensor, "tolist")(lambda real, x: real(x.detach().cpu() if on_card(x) else x))

    @patch(Tensor, "__deepcopy__")
    def deepcopy(original: Function, x: Tensor, memo: dict[int, Any]) -> Any:
        if not on_card(x):
            return original(x, memo)
        memo[id(x)] = twin = x.detach().clone().requires_grad_(x.requires_grad)
        twin.grad, twin.__dict__ = copy.deepcopy(x.grad, memo), copy.deepcopy(x.__dict__, memo)
        return twin

    @patch(Tensor, "__reduce_ex__")
    def pickled(original: Function, x: Tensor, protocol: int) -> Any:
        """As one element on the host, so that a checkpoint takes no time and no room."""
        if on_card(x):
            x = x.detach().cpu() if x.numel() <= 1 else torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)
            _for_the_card(x.untyped_storage())
        return original(x, protocol)

    @patch(torch, "save")
    @patch(torch.serialization, "save")
    def save(original: Function, obj: Any, f: Any, *rest: Any, **options: Any) -> None:
        original(obj, overlay.for_writing(f, keep=False) if isinstance(f, str | os.PathLike) else f, *rest, **options)

    @patch(torch, "load")
    def load(original: Function, f: Any, *rest: Any, **options: Any) -> Any:
        return original(overlay.for_reading(f) if isinstance(f, str | os.PathLike) else f, *rest, **options)

    # A storage that is saved from the card, or loaded to it, is the host's with a mark. Its tensors move once built.
    torch.serialization.register_package(
        0,
        lambda storage: getattr(storage, "_saved_on", None),
        lambda storage, location: _for_the_card(storage) if _is_cuda(location) else None,
    )
    patch(torch.UntypedStorage, "cuda")(lambda _, storage, *__, **___: _for_the_card(storage))

    @patch(torch._utils, "_rebuild_tensor", "_rebuild_tensor_v3")
    def rebuild(original: Function, storage: Any, *rest: Any) -> Any:
        x = original(storage, *rest)
        return x.to(CARD) if hasattr(storage._untyped_storage, "_saved_on") else x


def _for_the_card(storage: Any) -> Any:
    storage._saved_on = str(CARD)
    return storage


def _name_kernels(module: Any, recorder: Recorder) -> None:
    """A Triton kernel allocates nothing: its caller has made its results."""

    @patch(module.KernelInterface, "__getitem__")
    def launcher(_: Function, kernel: Any, grid: object) -> Function:
        def launch(*given: Any, **options: Any) -> None:
            operands = [("self", each) for each in (*given, *options.values()) if isinstance(each, Tensor)]
            recorder.call("triton", operands, [], {})

        return launch
