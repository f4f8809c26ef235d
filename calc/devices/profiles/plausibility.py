"""Whether a well-formed profile can have been measured. The limits are wide: they catch slips, not noise."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from calc.core.units import GIB, MIB, TIB, format_bytes
from calc.devices.profiles.records import Device, Terms

_EARLIEST = datetime(2023, 1, 1, tzinfo=UTC)  # calibrate needs PyTorch 2.0, of that year
_CLOCK_SKEW = timedelta(days=1)
_LEAST_USABLE = 0.75  # of the total. The catalogue's drivers keep under 5%, and a virtual GPU's more
_FACTORS = {"gpu": (0.7, 2.5), "cpu": (0.7, 5.0)}  # an arena that doubles can take twice what was simulated
_CONTEXTS = {"gpu": (16 * MIB, 4 * GIB), "cpu": (0, 16 * GIB)}  # reported CUDA contexts are 207 to 1,343 MiB
_MOST_MARGIN = 10  # times the reserved bytes
_MOST_WORKSPACE = 1000  # times a convolution's tensors


def implausibilities(measured: datetime, device: Device, fits: Iterable[Terms]) -> Iterator[str]:
    """Each as a clause."""
    if measured > datetime.now(UTC) + _CLOCK_SKEW:
        yield f"its date, {measured.date()}, is in the future"
    if measured < _EARLIEST:
        yield f"its date, {measured.date()}, is before calibrate existed"
    if device.kind == "gpu":
        yield from _of_gpu(device)
    for terms in fits:
        yield from _of_terms(terms, device)


def _of_gpu(device: Device) -> Iterator[str]:
    if not 256 * MIB <= device.total_bytes <= 4 * TIB:
        yield f"no card has {format_bytes(device.total_bytes)}"
    if not _LEAST_USABLE <= device.usable_bytes / device.total_bytes <= 1.01:
        yield f"it has {format_bytes(device.usable_bytes)} usable of {format_bytes(device.total_bytes)}"
    major, minor = device.compute_capability
    if not (2 <= major <= 40 and 0 <= minor <= 9):
        yield f"no card has compute capability {major}.{minor}"
    if device.multiprocessors > 2048 or not 256 <= device.threads_per_multiprocessor <= 8192:
        yield f"no card has {device.multiprocessors:,} multiprocessors of {device.threads_per_multiprocessor:,} threads"


def _of_terms(terms: Terms, device: Device) -> Iterator[str]:
    least, most = _FACTORS[device.kind]
    if not least <= terms.factor <= most:
        yield f"its factor is {terms.factor:g}, where a real one is near 1"
    least, most = _CONTEXTS[device.kind]
    if not least <= terms.context_bytes <= min(most, device.total_bytes):
        yield f"its context is {format_bytes(terms.context_bytes)}, where a real one is some hundreds of MiB"
    for margin in (terms.below, terms.above):
        if margin.context_bytes > most or margin.of_reserved > _MOST_MARGIN or margin.of_scratch > _MOST_WORKSPACE:
            yield "its range is wider than any measurement gives"
