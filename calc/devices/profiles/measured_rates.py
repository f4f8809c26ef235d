"""From the kernels that `calibrate` timed to a device's rates, and whether its hardware can have reached them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from math import inf
from statistics import median

from calc.core.dtypes import FLOAT16, FLOAT32, FLOAT_TYPES
from calc.devices.catalogue import catalogue
from calc.devices.kernels.rates import Peaks, Rates, fitted, published_peaks, with_attention
from calc.devices.kernels.work import ARITHMETIC, KernelKind, Work
from calc.devices.names import matches
from calc.devices.profiles.records import Device, TimedKernel

# A `TimedKernel` of these kinds has its calls as its operations. On a card, the first is too noisy to be of use.
LAUNCH, CALL = "launch", "elementwise call"
_PROBED_SHARE = 0.93  # of the largest products' rate, that the probes reach in half precision on an H200
_FITTED_CALL_SECONDS = 8.1e-6  # that call on the H200's host, to which the shipped costs are fitted

# What each kind was timed as, and the usual `Work.overhead` of those probes, which their rate already includes.
_ON_PROCESSOR = {
    KernelKind.UNALIGNED_GEMM: (KernelKind.GEMM, 1),
    KernelKind.CONVOLUTION: (KernelKind.CONVOLUTION, 1.2),
    KernelKind.OLDER_CONVOLUTION: (KernelKind.CONVOLUTION, 1.2),
    KernelKind.DIRECT_CONVOLUTION: (KernelKind.CONVOLUTION, 0.5),
    KernelKind.DEPTHWISE: (KernelKind.DEPTHWISE, 2),
    KernelKind.CUDNN_DEPTHWISE: (KernelKind.DEPTHWISE, 4),
    KernelKind.EFFICIENT_ATTENTION: (KernelKind.EFFICIENT_ATTENTION, 1.5),
}

# The most bytes, fp32 operations and tensor operations a second for one multiprocessor or core, with room to spare.
_MOST_FOR_EACH = {"gpu": (2e11, 1e12, 6e13), "cpu": (5e11, 2e12, 2e13)}
_OVERCLOCKED = 1.5  # times the published peak
_WINOGRAD = 4  # it saves up to so many times the multiplications that a convolution is counted with
_AT_BEST = (KernelKind.GEMM, CALL)  # whatever disturbs them only slows them
_QUICKEST_LAUNCH, _SLOWEST_LAUNCH = 1e-7, 1e-2


def measured_rates(timings: Sequence[TimedKernel], device: Device, day: date) -> Rates | None:
    """None without timings, as in a profile from before there were any."""
    rates = _rates(timings)
    of_any_type = {kind: rate for (kind, _), rate in rates.items()}
    if not {KernelKind.ELEMENTWISE, KernelKind.STRIDED, LAUNCH} <= of_any_type.keys():
        return None
    if device.kind == "cpu":
        return _of_processor(rates, of_any_type, day)
    if not (fp32 := rates.get((KernelKind.GEMM, FLOAT32.name))):
        return None
    # Copies and large products tell what the card can do. How a shape falls short of that is the same on all cards.
    shares, capability = fitted(), device.compute_capability
    half = rates.get((KernelKind.GEMM, FLOAT16.name), 0) / _PROBED_SHARE / shares.product
    peaks = Peaks(
        bandwidth=of_any_type[KernelKind.ELEMENTWISE] / shares.memory,
        fp32=fp32 / shares.fp32_product,
        tf32=half / 2 if capability >= (8, 0) else 0,
        half=(half or None) if capability >= (7, 0) else 0,
        halved=False,
        watts=None,
        process_nm=None,
    )
    slowness = 1 / of_any_type[CALL] / _FITTED_CALL_SECONDS if CALL in of_any_type else 1
    return replace(
        shares.rates(device.card(), peaks),
        launch_seconds=slowness * shares.launch_seconds,
        measured=day,
        host_measured=CALL in of_any_type,
    )


def _of_processor(rates: Mapping[tuple[str, str], float], of_any_type: Mapping[str, float], day: date) -> Rates:
    """A card's special kernels mean nothing here, so each kind runs like the nearest one that was timed."""
    flops = {Work(kind): of_any_type[KernelKind.STRIDED] for kind in KernelKind if kind not in ARITHMETIC}
    flops[Work(KernelKind.TIME_STEP)] = inf
    for dtype in FLOAT_TYPES.values():
        flops |= with_attention(dtype, rates.get((KernelKind.GEMM, dtype.name), 0), fitted())
        for kind in ARITHMETIC:
            timed_as, overhead = _ON_PROCESSOR.get(kind, (kind, 1))
            if rate := rates.get((timed_as, dtype.name)):
                flops[Work(kind, dtype)] = rate * overhead
    launch = 1 / of_any_type[LAUNCH]
    return Rates(of_any_type[KernelKind.ELEMENTWISE], flops, launch, measured=day, on_host=True, host_measured=True)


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
        elif kind in (LAUNCH, CALL) and not _QUICKEST_LAUNCH < 1 / rate < _SLOWEST_LAUNCH:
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
    return {key: (max if key[0] in _AT_BEST else median)(each) for key, each in rates.items()}
