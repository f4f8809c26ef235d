"""The one gateway to NVML, the library behind nvidia-smi. Reading it creates no CUDA context."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from calc.errors import Error

T = TypeVar("T")


class Holder(NamedTuple):
    pid: int  # in a container this is the host's number, not one that we can recognise
    bytes: int | None  # unknown on Windows and in some containers


@dataclass(frozen=True, slots=True)
class LocalCard:
    """A GPU in this machine at one moment. What the driver doesn't report is None."""

    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    used_bytes: int  # by programs: the driver's own share is neither used nor free
    utilisation: int | None  # percent
    exclusive: bool  # it admits one process at a time
    holders: tuple[Holder, ...]  # the programs that compute on it, less those that also draw the desktop


def local_cards() -> tuple[LocalCard, ...]:
    """In NVML's order, which need not be CUDA's. A machine without a working driver has none."""
    found = []
    with suppress(Error), session() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # one card that is lost or forbidden doesn't hide the others
                found.append(_read(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
    return tuple(found)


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
    except pynvml.NVMLError as error:
        raise Error(
            f"No NVIDIA driver answers ({error}); install it so that `nvidia-smi` works, "
            "or measure host memory with `calibrate --gpu cpu`."
        ) from None
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise Error(f"The NVIDIA driver failed ({error}); check the card with `nvidia-smi`.") from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _read(nvml: Any, handle: object) -> LocalCard:
    def optional(query: Callable[..., T], *arguments: object) -> T | None:
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NoPermission):
            return query(handle, *arguments)
        return None

    memory = optional(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or optional(nvml.nvmlDeviceGetMemoryInfo)
    total, free = (memory.total, memory.free) if memory else _unified_memory()
    rates = optional(nvml.nvmlDeviceGetUtilizationRates)
    computing = optional(nvml.nvmlDeviceGetComputeRunningProcesses) or ()
    drawing = {process.pid for process in optional(nvml.nvmlDeviceGetGraphicsRunningProcesses) or ()}
    return LocalCard(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        name=nvml.nvmlDeviceGetName(handle),
        total_bytes=total,
        free_bytes=free,
        used_bytes=total - free - getattr(memory, "reserved", 0),
        utilisation=rates.gpu if rates else None,
        exclusive=optional(nvml.nvmlDeviceGetComputeMode) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        # Some drivers give a container zero bytes where they mean "unknown".
        holders=tuple(Holder(each.pid, each.usedGpuMemory or None) for each in computing if each.pid not in drawing),
    )


def _unified_memory() -> tuple[int, int]:
    """Jetson and GB10 have no memory of their own."""
    import psutil

    memory = psutil.virtual_memory()
    return memory.total, memory.available
