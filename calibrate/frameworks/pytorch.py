"""What a child measures with PyTorch. It sees one card, as cuda:0."""

import os
import re
import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from calibrate.messages import STEPS, CudaDevice, Peaks, Survey, Workload
from calibrate.models import BUILDERS, VOCABULARY
from calibrate.references import JOBS

_AUTOCAST = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED")  # from PyTorch, the driver, cuBLAS or cuDNN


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
    yield Survey(tuple(devices), torch.version.cuda)


def libraries() -> Iterator[dict[str, str | None]]:
    """Apart from the survey, since asking for cuDNN's version raises if any visible card is too old for it."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    cudnn = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    yield {"cuda": torch.version.cuda, "cudnn": str(cudnn) if cudnn else None}


def run(workload: Workload) -> Iterator[Peaks]:
    peaks = _on_card(workload)
    if torch.cuda.memory_stats()["num_alloc_retries"]:  # it then settles for smaller workspaces, and empties its cache
        raise MemoryError("the card was too full for the allocator to behave as usual")
    if workload.allocator == "pytorch-expandable":
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        if not any(segment.get("is_expandable") for segment in segments):
            raise NotImplementedError("this PyTorch has no expandable segments on this platform")
    yield peaks


def attempt(workload: Workload) -> Iterator[Peaks | None]:
    """A job that may fill the card. None where it ran out of memory."""
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(free / total)  # or Windows would go on in the host's memory
    try:
        yield _on_card(workload)
    except RuntimeError as error:
        # On a full card the libraries also fail in other words, such as "unable to find an engine".
        if not (_OUT_OF_MEMORY.search(str(error)) or torch.cuda.memory_stats()["num_alloc_retries"]):
            raise
        yield None


def run_on_host(workload: Workload) -> Iterator[tuple[Peaks, int, int | None]]:
    """With the process's id and its peak resident memory, which on Windows is left for the parent to read."""
    seconds, resident = _steps(workload, "cpu"), None
    if sys.platform == "linux":  # getrusage would report the peak of the process that started this one, if higher
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text("latin-1").splitlines())
        resident = int(status["VmHWM"].split()[0]) * 1024
    elif sys.platform != "win32":
        import resource

        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield Peaks(step_seconds=seconds), os.getpid(), resident


def _on_card(workload: Workload) -> Peaks:
    seconds = _steps(workload, "cuda")
    statistics = torch.cuda.memory_stats()
    return Peaks(statistics["allocated_bytes.all.peak"], statistics["reserved_bytes.all.peak"], seconds)


def _steps(workload: Workload, device: str) -> float:
    """Runs the job that the calculator simulates, and returns the seconds of its quickest step."""
    reference, training = JOBS[workload.model], workload.mode == "train"
    model = BUILDERS[workload.model]().to(device).train(training)
    shape = reference.input_shape(workload.batch)
    # Not zeros, which draw less power and so run at a higher clock.
    batch = torch.randint(VOCABULARY, shape, device=device) if reference.sequence else torch.rand(shape, device=device)
    half = _AUTOCAST.get(workload.precision)
    autocast = partial(torch.autocast, "cuda", half, enabled=half is not None)
    optimizer = torch.optim.AdamW(model.parameters()) if training else None

    def forward_and_backward() -> None:
        with autocast():
            output = model(batch)
            loss = _cross_entropy(output)
        torch.autograd.backward(loss)

    def timed_step() -> float:
        start = time.perf_counter()
        if optimizer:
            optimizer.zero_grad()
            forward_and_backward()
            optimizer.step()
        else:
            with torch.no_grad(), autocast():
                model(batch)
        if batch.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(timed_step() for _ in range(STEPS))


def _cross_entropy(logits: Tensor) -> Tensor:
    if logits.ndim == 3:  # per token
        logits = logits.float().flatten(0, 1)
    target = torch.zeros(logits.shape[:1] + logits.shape[2:], dtype=torch.long, device=logits.device)
    return nn.functional.cross_entropy(logits, target)
