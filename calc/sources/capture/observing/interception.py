"""What never reaches the dispatcher: modules' calls, autocast regions, checkpoints, custom Functions, attributes."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from calc.core.errors import Error
from calc.sources.capture.observing import custom_functions
from calc.sources.capture.observing.observer import Observer
from calc.sources.capture.observing.tensors import CARD
from calc.sources.recordings.guest import fast_paths

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_CHECKPOINTS = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")
_DTYPE, _REQUIRES_GRAD = (getattr(Tensor, name).__get__ for name in ("dtype", "requires_grad"))


@contextmanager
def intercepted(observer: Observer, paths: Mapping[int, str]) -> Iterator[None]:
    """`paths` has each submodule's name, by its id. Other threads go on using the originals."""
    regions: list[AbstractContextManager[None]] = []

    def describe(region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *_: Any, **__: Any) -> None:
        region.device, region.fast_dtype, region._enabled = device_type, dtype or torch.float16, enabled

    def enter(region: Any) -> None:
        observer.depends_on_types = True
        regions.append(observer.autocast_as(region.fast_dtype if region._enabled else None))
        regions[-1].__enter__()

    def is_autocast_enabled(*_: Any) -> bool:
        observer.depends_on_types = True
        return observer.autocast is not None

    def call(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        scope, depth = observer.tape.scope, len(observer.tape.scope)
        scope += filter(None, [paths.get(id(module))])
        result = call_module(module, *arguments, **keywords)
        del scope[depth:]  # after an exception, it still names the layer
        return result

    def checkpoint(*_: Any, **__: Any) -> Iterator[None]:
        with observer.tape.checkpointing():
            yield

    def hook_saved_tensors(hooks: Any, *arguments: Any, **keywords: Any) -> None:
        if type(hooks).__module__ == torch.utils.checkpoint.__name__:  # so none of `_CHECKPOINTS` was called
            raise Error(f"the checkpoints of PyTorch {torch.__version__} can't be followed. Upgrade vramplan")
        make_hooks(hooks, *arguments, **keywords)

    make_hooks = saved_tensors_hooks.__init__
    call_module: Callable[..., Any] = nn.Module._call_impl
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (nn.Module, "_call_impl", call),
        (saved_tensors_hooks, "__init__", hook_saved_tensors),
        (torch.autocast, "__init__", describe),
        (torch.autocast, "__enter__", enter),
        (torch.autocast, "__exit__", lambda *_: regions.pop().__exit__(None, None, None)),
        (torch, "is_autocast_enabled", is_autocast_enabled),
        (torch, "get_autocast_dtype", lambda *_: observer.autocast or torch.float16),
        *((kind, "forward", forward) for kind, forward in fast_paths.FORWARDS.items()),
        *((torch.utils.checkpoint, name, checkpoint) for name in _CHECKPOINTS if hasattr(torch.utils.checkpoint, name)),
    ]
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, _on_this_thread(replacement, getattr(owner, name))))

        def follow(function: Any, forward: Callable[..., Any] | None = None) -> None:
            forward = forward or function.forward
            followed = _on_this_thread(partial(custom_functions.call, observer, function, forward), forward)
            stack.enter_context(patch.object(function, "forward", staticmethod(followed)))

        # `apply` is built in, and is often bound to a name at import. It looks `forward` up at each call.
        for function, forward in {each: each.forward for each in _subclasses(torch.autograd.Function)}.items():
            follow(function, forward)
        stack.enter_context(patch.object(torch.autograd.Function, "__init_subclass__", classmethod(follow)))
        with torch._C._AutoDispatchBelowADInplaceOrView(), _Attributes(observer), observer:
            yield


def _subclasses(base: Any) -> list[Any]:
    return [each for child in base.__subclasses__() for each in (child, *_subclasses(child))]


def _on_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)


class _Attributes(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observer, kwargs = self._observer, kwargs or {}
        if func == _DTYPE:
            observer.depends_on_types = True
        elif func == _REQUIRES_GRAD and (variable := observer.tape.variables.get(id(args[0]))):
            return variable.value.requires_grad
        elif func is Tensor.contiguous:  # which returns early where the strides here allow it
            return torch.ops.aten.contiguous(*args, **kwargs)
        elif func is torch._C._set_grad_enabled:
            observer.grad_enabled = args[0]
        elif func is Tensor.cuda:
            return args[0].to(CARD)
        elif func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            args = (args[0].cpu(), *args[1:])
        elif func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            raise Error("it runs a backward pass, which can't be followed. Capture the part that returns the loss")
        if func is Tensor.to:
            args = tuple(map(_card_for_cuda, args))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _card_for_cuda(kwargs["device"])}
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device, **kwargs}
        if func in _FROM_DATA and args and not isinstance(args[0], Tensor) and kwargs.get("device"):
            return func(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])  # so that its values are known
        return func(*args, **kwargs)


def _card_for_cuda(value: Any) -> Any:
    return CARD if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
