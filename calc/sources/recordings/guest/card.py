"""torch.cuda, for a card that is not there."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ContextDecorator
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel._functions import Scatter

from .patching import Function, patch
from .recorder import CARD, Recorder

_DOES_NOTHING = (
    "_lazy_init", "init", "synchronize", "set_device", "set_stream", "manual_seed", "manual_seed_all", "seed",
    "seed_all", "set_rng_state", "set_rng_state_all", "ipc_collect", "reset_peak_memory_stats", "range_push",
    "reset_max_memory_allocated", "reset_accumulated_memory_stats", "set_per_process_memory_fraction", "range_pop",
    "set_device_index", "_record_memory_history", "_dump_snapshot",
)  # fmt: skip
_IN_USE = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class _Idle(ContextDecorator):
    """A stream, an event, or a context that chooses one. All work is done as soon as it is launched."""

    cuda_stream, device = 0, CARD

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __enter__(self) -> "_Idle":
        return self

    def _nothing(self, *_: object, **__: object) -> None:
        pass

    __exit__ = synchronize = record = wait = wait_stream = wait_event = is_capturing = _nothing

    def record_event(self, *_: object) -> "_Idle":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Idle)

    def __hash__(self) -> int:
        return 0

    def query(self) -> bool:
        return True

    def elapsed_time(self, *_: object) -> float:
        return 1.0


class _Generator(torch.Generator):
    """The host's, under the card's name."""

    device = CARD


class _AnyGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return _Generator() if torch.device(device).type == "cuda" else _Generator.__mro__[1](device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator.__mro__[1])


def install(card: Mapping[str, Any], recorder: Recorder) -> None:
    capability, total = tuple(card["capability"]), card["total_memory"]
    properties = SimpleNamespace(**card, major=capability[0], minor=capability[1], uuid="GPU-0", warp_size=32)
    answers = {
        **dict.fromkeys(_DOES_NOTHING),
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("current_device", "current_device_index", "utilization", "_exchange_device"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device_index"), _Idle()),
        "device_count": 1, "get_device_name": card["name"], "get_device_capability": capability,
        "get_device_properties": properties, "is_current_stream_capturing": False, "memory_summary": "",
        "is_tf32_supported": capability >= (8, 0), "get_arch_list": ["sm_{}{}".format(*capability)], "initial_seed": 0,
        "get_rng_state": torch.get_rng_state(), "get_rng_state_all": [torch.get_rng_state()],
        "memory_stats": defaultdict(int), "current_accelerator": torch.device("cuda"), "_maybe_exchange_device": 0,
    }  # fmt: skip
    modules = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.nvtx, getattr(torch, "accelerator", None)
    for module in modules:
        for name, answer in answers.items():
            patch(module, name)(lambda *_, answer=answer, **__: answer)
        patch(module, *_IN_USE)(lambda *_, **__: recorder.live_bytes)
        patch(module, "mem_get_info", "get_memory_info")(lambda *_, **__: (max(total - recorder.live_bytes, 0), total))
        patch(module, "empty_cache")(lambda _: recorder.mark("empty_cache"))
    # Older cards emulate it, and PyTorch counts that unless it is told not to.
    patch(torch.cuda, "is_bf16_supported")(
        lambda _, including_emulation=True: including_emulation or capability >= (8, 0)
    )
    patch(torch._C, "_get_accelerator")(lambda *_: torch.device("cuda"))
    patch(torch._C, "_cuda_clearCublasWorkspaces", "_cuda_emptyCache")(lambda *_: None)
    patch(torch.backends.cuda, "is_built")(lambda _: True)
    patch(torch.backends.cudnn, "version")(lambda _: 90000)
    patch(torch.nn.RNNBase, "flatten_parameters")(lambda *_: None)
    for name, base in (("Stream", "_StreamBase"), ("Event", "_EventBase"), ("device", ""), ("device_of", "")):
        # Before 2.6, Dynamo checks what these two derive from.
        marker = [each for each in getattr(torch.cuda, name).__mro__ if each.__name__ == base]
        setattr(torch.cuda, name, type(name, (_Idle, *marker), {}))
    vars(torch.version).update(cuda=torch.version.cuda or "12.8", hip=None)
    vars(torch).update(Generator=_AnyGenerator("Generator", (), {}))

    @patch(torch, "compile")
    def eagerly(_: Function, model: Any = None, *, mode: str | None = None, **options: Any) -> Any:
        if model is None:
            return partial(torch.compile, mode=mode, **options)
        # Libraries compile helpers of their own as they are imported, which says nothing of the script's model.
        is_a_helper = isinstance(model, FunctionType) and not recorder.lines.file_name(model.__code__.co_filename)[1]
        if not (options.get("disable") or is_a_helper):
            has_graphs = mode in ("reduce-overhead", "max-autotune")
            recorder.settings["compile"] = "reduce-overhead" if has_graphs else "default"
        if isinstance(model, torch.nn.Module):  # it still gets its wrapper, since scripts reach for `_orig_mod`
            return torch.compiler.disable(model)  # type: ignore[no-untyped-call]
        return model

    # DataParallel, on one card
    patch(Scatter, "apply")(lambda _, _devices, _sizes, _dim, x: (x.to(CARD),))
    patch(torch.distributed, "init_process_group")(lambda *_, **__: recorder.refuse("torch.distributed"))
    patch(torch.cuda.CUDAGraph, "__new__")(lambda *_, **__: recorder.refuse("CUDA graphs"))
