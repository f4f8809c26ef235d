"""What a child measures with PyTorch. It sees one card, as cuda:0."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from calibrate.messages import STEPS, CudaDevice, Peaks, Probe, Survey, Workload
from calibrate.models import BUILDERS
from calibrate.references import REFERENCES

_SETTINGS = {"pytorch-expandable": "expandable_segments:True"}


@cache
def prepare() -> None:
    """The first optimizer imports much of PyTorch's compiler, which takes longer than most measurements."""
    torch.optim.AdamW([nn.Parameter(torch.empty(1))])


def survey() -> Iterator[Survey]:
    """Creates no context."""
    devices = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        devices.append(
            CudaDevice(
                card.name,
                str(card.uuid) if hasattr(card, "uuid") else None,
                card.total_memory,
                (card.major, card.minor),
                card.multi_processor_count,
                getattr(card, "max_threads_per_multi_processor", None),
            )
        )
    cudnn = torch.backends.cudnn.version() if devices else None  # type: ignore[no-untyped-call]
    yield Survey(tuple(devices), torch.version.cuda, str(cudnn) if cudnn else None)


def run(workload: Workload) -> Iterator[Peaks]:
    if settings := _SETTINGS.get(workload.allocator):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
        if apply := getattr(torch._C, "_accelerator_setAllocatorSettings", None):  # it may have read that on import
            apply(settings)
    _steps(workload, "cuda")
    torch.cuda.synchronize()
    statistics = torch.cuda.memory_stats()
    if statistics["num_alloc_retries"]:  # it then settles for smaller workspaces, and empties its cache
        raise MemoryError("the card was too full for the allocator to behave as usual")
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    if settings and not any(segment.get("is_expandable") for segment in segments):
        raise NotImplementedError("this PyTorch has no expandable segments on this platform")
    yield Peaks(statistics["allocated_bytes.all.peak"], statistics["reserved_bytes.all.peak"])


def run_on_host(workload: Workload) -> Iterator[int]:
    """The process's peak resident memory."""
    _steps(workload, "cpu")
    if sys.platform == "linux":  # getrusage would report the peak of the process that started this one, if higher
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        yield int(status["VmHWM"].split()[0]) * 1024
    elif sys.platform == "win32":
        yield psutil.Process().memory_info().peak_wset
    else:
        import resource

        yield resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def workspaces(probes: Sequence[Probe]) -> Iterator[list[dict[str, int]]]:
    """For each probe, the workspace of each direction that could be measured."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    yield [_workspaces(probe) for probe in probes]


def _steps(workload: Workload, device: str) -> None:
    """The job that the calculator simulates. Values don't change memory, so they are zeros."""
    reference, training = REFERENCES[workload.model], workload.mode == "train"
    model = BUILDERS[workload.model]().to(device).train(training)
    dtype = torch.long if reference.sequence else torch.float32
    batch = torch.zeros(reference.input_shape(workload.batch), dtype=dtype, device=device)
    autocast = partial(torch.autocast, "cuda", torch.float16, enabled=workload.precision == "amp-fp16")
    optimizer = torch.optim.AdamW(model.parameters()) if training else None

    def forward_and_backward() -> None:
        with autocast():
            output = model(batch)
            loss = _cross_entropy(output)
        torch.autograd.backward(loss)

    for _ in range(STEPS):
        if optimizer:
            optimizer.zero_grad()
            forward_and_backward()
            optimizer.step()
        else:
            with torch.no_grad(), autocast():
                model(batch)


def _cross_entropy(logits: Tensor) -> Tensor:
    if logits.ndim == 3:  # per token
        logits = logits.float().flatten(0, 1)
    target = torch.zeros(logits.shape[:1] + logits.shape[2:], dtype=torch.long, device=logits.device)
    return nn.functional.cross_entropy(logits, target)


def _workspaces(probe: Probe) -> dict[str, int]:
    dtype = torch.float16 if probe.element_bytes == 2 else torch.float32
    torch.cuda.empty_cache()
    try:
        x, weight, gradient = (torch.zeros(shape, dtype=dtype, device="cuda") for shape in probe.shapes)
    except torch.cuda.OutOfMemoryError:
        return {}
    stride, padding, dilation = [probe.stride] * 2, [probe.padding] * 2, [probe.dilation] * 2
    geometry = stride, padding, dilation, False, [0, 0], probe.groups
    flags = False, False, torch.backends.cudnn.allow_tf32  # no benchmark, and not deterministic
    calls = {"forward": partial(torch.cudnn_convolution, x, weight, padding, stride, dilation, probe.groups, *flags)}
    # PyTorch has kernels of its own for most depthwise convolutions, and only the forward call can insist on cuDNN.
    if torch._C._select_conv_backend(x, weight, None, *geometry).name == "Cudnn":
        backward = partial(torch.ops.aten.convolution_backward, gradient, x, weight, None, *geometry)
        calls["input-gradient"] = partial(backward, [True, False, False])
        calls["weight-gradient"] = partial(backward, [False, True, False])
    return {direction: size for direction, call in calls.items() if (size := _scratch(call)) is not None}


def _scratch(call: Callable[[], object]) -> int | None:
    """What a call takes and gives back. None where it lacked room for the engine that cuDNN prefers."""
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.reset_peak_memory_stats()
    try:
        _result = call()  # held, so that it doesn't count as given back
    except RuntimeError:
        return None
    after = torch.cuda.memory_stats()
    size: int = after["requested_bytes.all.peak"] - after["requested_bytes.all.current"]
    return size if after["num_ooms"] == failures else None
