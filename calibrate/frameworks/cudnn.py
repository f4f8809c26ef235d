"""What a child measures of cuDNN, through PyTorch: the workspaces of single calls."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from calibrate.messages import Probe, RecurrentProbe

_DTYPES = {2: torch.float16, 4: torch.float32}
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def convolutions(probes: Sequence[Probe]) -> Iterator[list[dict[str, int]]]:
    """For each probe, the workspace of each direction that could be measured."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    yield [_convolution(probe) for probe in probes]


def recurrences(probes: Sequence[RecurrentProbe]) -> Iterator[list[dict[str, int]]]:
    """For each probe, the spaces that could be measured: none where cuDNN refuses the layer."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    yield [_recurrence(probe) for probe in probes]


def gradients_of(output: torch.Tensor, inputs: Sequence[torch.Tensor], gradient: torch.Tensor) -> object:
    """On this thread. Autograd's own holds the results until it is next scheduled, which on a busy host is late."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(output, inputs, gradient)


def _recurrence(probe: RecurrentProbe) -> dict[str, int]:
    options = {"dtype": _DTYPES[probe.element_bytes], "device": "cuda"}
    torch.cuda.empty_cache()
    try:
        layer = getattr(torch.nn, probe.cell)(probe.inputs, probe.hidden, **options)
        x = next(layer.parameters()).new_zeros(probe.steps, probe.batch, probe.inputs).requires_grad_()
        before = _requested_bytes()
        output = layer(x)[0]
        reserve = _requested_bytes() - before - output.numel() * probe.element_bytes
        wanted, gradient = [x, *layer.parameters()], torch.zeros_like(output)
    except RuntimeError:
        return {}
    # Backward gives the reserve back too. Retaining the graph would not help, since PyTorch then copies the reserve.
    returned = _scratch(partial(gradients_of, output, wanted, gradient))
    found = {"reserve": reserve, "backward": returned and max(returned - reserve, 0)}
    del output
    found["forward"] = _scratch(partial(layer, x))
    with torch.no_grad():
        found["inference"] = _scratch(partial(layer.eval(), x))
    return {space: size for space, size in found.items() if size is not None}


def _requested_bytes() -> int:
    size: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return size


def _convolution(probe: Probe) -> dict[str, int]:
    layout = _CHANNELS_LAST[probe.dimensions] if probe.channels_last else torch.contiguous_format
    make = partial(torch.empty, dtype=_DTYPES[probe.element_bytes], device="cuda", memory_format=layout)
    torch.cuda.empty_cache()
    try:
        x, weight, gradient = (make(shape).zero_() for shape in probe.shapes)
    except torch.cuda.OutOfMemoryError:
        return {}
    stride, padding, dilation, none = (
        [each] * probe.dimensions for each in (probe.stride, probe.padding, probe.dilation, 0)
    )
    geometry = stride, padding, dilation, probe.transposed, none, probe.groups
    forward, backward = "forward", "input-gradient"
    if probe.transposed:  # it is recorded as the ordinary convolution that runs the other way
        x, gradient, forward, backward = gradient, x, backward, forward
    calls: dict[str, Callable[[], object]] = {}
    if torch._C._select_conv_backend(x, weight, None, *geometry).name.startswith("Cudnn"):
        gradients = partial(torch.ops.aten.convolution_backward, gradient, x, weight, None, *geometry)
        calls[forward] = partial(torch.convolution, x, weight, None, *geometry)
        calls[backward] = partial(gradients, [True, False, False])
        calls["weight-gradient"] = partial(gradients, [False, True, False])
    elif probe.dimensions == 2 and not probe.transposed:
        # PyTorch has kernels of its own for most depthwise convolutions, and only this call can insist on cuDNN.
        flags = False, False, True  # no benchmark, not deterministic, and TF32 as by default
        calls[forward] = partial(torch.cudnn_convolution, x, weight, padding, stride, dilation, probe.groups, *flags)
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
