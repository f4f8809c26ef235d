"""From the kernels that `calibrate` timed to a device's rates, and whether its hardware can have reached them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from statistics import median

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT_TYPES, INT8
from calc.devices.catalogue import catalogue
from calc.devices.kernels.rates import Rates, fitted, link_bytes, published_peaks, tensor_core_types, with_attention
from calc.devices.kernels.work import ARITHMETIC, KernelKind, Work
from calc.devices.names import matches
from calc.devices.profiles.records import Device, TimedKernel

LAUNCH = "launch"  # a `TimedKernel` of this kind has its launches as its operations

# The most bytes, fp32 operations and tensor operations a second for one multiprocessor or core, with room to spare.
_MOST_FOR_EACH = {"gpu": (2e11, 1e12, 6e13), "cpu": (5e11, 2e12, 2e13)}
_OVERCLOCKED = 1.5  # times the published peak
_WINOGRAD = 4  # it saves up to so many times the multiplications that a convolution is counted with
_QUICKEST_LAUNCH, _SLOWEST_LAUNCH = 1e-7, 1e-2


def measured_rates(timings: Sequence[TimedKernel], device: Device, day: date) -> Rates | None:
    """None without timings, as in a profile from before there were any."""
    rates = _rates(timings)
    of_any_type = {kind: rate for (kind, _), rate in rates.items()}
    if not {KernelKind.ELEMENTWISE, KernelKind.STRIDED, LAUNCH} <= of_any_type.keys():
        return None
    on_host, capability = device.kind == "cpu", device.compute_capability
    flops = {Work(KernelKind.STRIDED): of_any_type[KernelKind.STRIDED]}
    for dtype in FLOAT_TYPES.values():
        timed_as = FLOAT32 if dtype == BFLOAT16 and not on_host and capability < (8, 0) else dtype
        flops |= with_attention(dtype, rates.get((KernelKind.GEMM, timed_as.name), 0), fitted())
        flops |= {Work(kind, dtype): rate for kind in ARITHMETIC if (rate := rates.get((kind, timed_as.name)))}
    flops[Work(KernelKind.GEMM, INT8)] = 2 * flops[Work(KernelKind.GEMM, FLOAT16)]
    return Rates(
        bytes=of_any_type[KernelKind.ELEMENTWISE],
        flops=flops,
        launch_seconds=1 / of_any_type[LAUNCH],
        least_seconds=0 if on_host else fitted().least_seconds,
        tensor_core_types=tensor_core_types(capability),
        link_bytes=link_bytes(device.name, capability, of_any_type[KernelKind.ELEMENTWISE]),
        measured=day,
        on_host=on_host,
    )


def impossibilities(timings: Sequence[TimedKernel], device: Device) -> Iterator[str]:
    """Each as a clause."""
    bandwidth, fp32, tensor = (device.multiprocessors * each for each in _MOST_FOR_EACH[device.kind])
    if listed := [published_peaks()[card.id] for card in matches(device.name, catalogue())]:
        bandwidth = _OVERCLOCKED * max(each.bandwidth for each in listed)
        fp32 = _OVERCLOCKED * max(each.fp32 for each in listed)
        if None not in (halves := [each.half for each in listed]):
            tensor = max(2 * fp32, *(_OVERCLOCKED * (each or 0) for each in halves))
    for (kind, dtype), rate in _rates(timings).items():
        if kind == KernelKind.ELEMENTWISE and rate > bandwidth:
            yield f"it copied {rate / 1e9:,.0f} GB a second, where it can't pass {bandwidth / 1e9:,.0f}"
        elif kind == KernelKind.STRIDED and rate > bandwidth:  # an element is at least a byte
            yield f"it passed over {rate:.2g} elements a second, where it can't pass {bandwidth:.2g}"
        elif kind == LAUNCH and not _QUICKEST_LAUNCH < 1 / rate < _SLOWEST_LAUNCH:
            yield f"a launch took it {1 / rate:.2g} s"
        elif kind in ARITHMETIC:
            most = fp32 if (kind, dtype) == (KernelKind.GEMM, FLOAT32.name) else tensor
            if rate > (most := max(most, _WINOGRAD * fp32) if kind == KernelKind.CONVOLUTION else most):
                yield f"its {kind} ran at {rate / 1e12:,.1f} TFLOPS in {dtype}, where it can't pass {most / 1e12:,.1f}"


def _rates(timings: Sequence[TimedKernel]) -> dict[tuple[str, str], float]:
    """For each kind and type, the median: one kernel may be disturbed, or be one that the library does badly."""
    rates = defaultdict(list)
    for each in timings:
        if done := each.operations or each.bytes:
            rates[each.kind, each.dtype].append(done / each.seconds)
    return {key: median(each) for key, each in rates.items()}
