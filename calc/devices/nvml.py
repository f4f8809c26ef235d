"""The one gateway to NVML, the library behind nvidia-smi. Reading it creates no CUDA context."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from calc.core.errors import Error

T = TypeVar("T")


class Holder(NamedTuple):
    pid: int  # in a container this is the host's number, not one that we can recognise
    bytes: int | None  # unknown on Windows and in some containers


@dataclass(frozen=True, slots=True)
class LocalCard:
    """A GPU in this machine, or a MIG slice of one, at one moment. What the driver doesn't report is None."""

    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    used_bytes: int  # by programs: the driver's own share is neither used nor free
    utilisation: int | None  # percent
    exclusive: bool  # it admits one process at a time
    holders: tuple[Holder, ...]  # the programs that compute on it, less those that also draw the desktop
    has_desktop: bool = False


def local_cards() -> tuple[LocalCard, ...]:
    """In NVML's order, which need not be CUDA's. A machine without a working driver has none."""
    with suppress(Error), session() as nvml:
        cards = (_optional(nvml, nvml.nvmlDeviceGetHandleByIndex, at) for at in range(nvml.nvmlDeviceGetCount()))
        handles = [handle for card in cards if card for handle in _slices_or_whole(nvml, card)]
        # One card that is lost or forbidden doesn't hide the others.
        return tuple(filter(None, (_optional(nvml, _read, nvml, handle) for handle in handles)))
    return ()


def read_card(uuid: str) -> LocalCard:
    """`uuid` may lack its prefix, as PyTorch's does."""
    with session() as nvml:
        for candidate in (uuid,) if uuid.startswith(("GPU-", "MIG-")) else (f"GPU-{uuid}", f"MIG-{uuid}"):
            with suppress(nvml.NVMLError_NotFound):
                return _read(nvml, nvml.nvmlDeviceGetHandleByUUID(candidate))
    raise Error(f"The driver knows no card {uuid}; check that `nvidia-smi -L` lists it.")


def driver_version() -> str:
    with session() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion())


@contextmanager
def session() -> Iterator[Any]:
    """Keeps NVML open. Sessions nest, and an outer one spares those inside the driver's slow start."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except _failures(pynvml) as error:
        raise Error(
            f"No NVIDIA driver answers ({error}); install it so that `nvidia-smi` works, "
            "or measure host memory with `calibrate --gpu cpu`."
        ) from None
    try:
        yield pynvml
    except _failures(pynvml) as error:
        raise Error(f"The NVIDIA driver failed ({error}); check the card with `nvidia-smi`.") from None
    finally:
        with suppress(*_failures(pynvml)):
            pynvml.nvmlShutdown()


def _failures(nvml: Any) -> tuple[type[Exception], ...]:
    """Some releases of pynvml raise the second, which is no NVMLError, where the driver lacks a call."""
    return nvml.NVMLError, getattr(nvml, "NVMLLibraryMismatchError", nvml.NVMLError)


def _optional(nvml: Any, query: Callable[..., T], *arguments: object) -> T | None:
    """Drivers refuse in many ways, such as WSL2's "Unknown Error", and each is a missing figure."""
    with suppress(*_failures(nvml)):
        return query(*arguments)
    return None


def _slices_or_whole(nvml: Any, card: object) -> list[object]:
    """Under MIG, jobs run on the slices, and a container may read only its own."""
    current, _pending = _optional(nvml, nvml.nvmlDeviceGetMigMode, card) or (None, None)
    if current != nvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    count = _optional(nvml, nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0
    slices = (_optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, at) for at in range(count))
    return list(filter(None, slices))


def _read(nvml: Any, handle: object) -> LocalCard:
    def optional(query: Callable[..., T], *arguments: object) -> T | None:
        return _optional(nvml, query, handle, *arguments)

    total, free, reserved = _memory(nvml, handle)
    rates = optional(nvml.nvmlDeviceGetUtilizationRates)
    computing = optional(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
    drawing = {process.pid for process in optional(nvml.nvmlDeviceGetGraphicsRunningProcesses) or ()}
    return LocalCard(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        name=nvml.nvmlDeviceGetName(handle),
        total_bytes=total,
        free_bytes=free,
        used_bytes=total - free - reserved,
        utilisation=rates.gpu if rates else None,
        exclusive=optional(nvml.nvmlDeviceGetComputeMode) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        # Some drivers give a container zero bytes where they mean "unknown".
        holders=tuple(Holder(each.pid, each.usedGpuMemory or None) for each in computing if each.pid not in drawing),
        has_desktop=bool(drawing or optional(nvml.nvmlDeviceGetDisplayActive)),
    )


def _memory(nvml: Any, handle: object) -> tuple[int, int, int]:
    """The total, what is free, and the driver's own share where that is told apart."""
    if memory := _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2):
        return memory.total, memory.free, memory.reserved
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError_NotSupported:  # Jetson and GB10 have no memory of their own
        import psutil

        shared = psutil.virtual_memory()
        return shared.total, shared.available, 0
    return memory.total, memory.free, 0
