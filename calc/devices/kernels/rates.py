"""How fast a card runs each kind of work: its published peaks, and the share of them that kernels reach."""

import csv
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from math import inf
from typing import NamedTuple

from calc.core.bundled import DATA
from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from calc.devices.card import Card
from calc.devices.kernels.work import KernelKind, Work

FITTED = DATA / "efficiencies.json"

# fp32 lanes in a multiprocessor, where not 128: CUDA C++ Programming Guide, throughput of arithmetic instructions.
_LANES = {(3, 7): 192, (6, 0): 64, (7, 0): 64, (7, 5): 64, (8, 0): 64}
# Guesses at what NCCL reaches, in bytes a second. Only cards with stacked memory are taken to have NVLink.
_PCIE, _NVLINK_SHARE_OF_MEMORY = 10e9, 0.1
_NVLINK_CAPABILITIES = ((7, 0), (8, 0), (9, 0), (10, 0), (10, 3))
_PCIE_BOARD = re.compile(r"PCIe|NVL\b|A30\b", re.IGNORECASE)  # its bridge, if it has one, joins only its neighbours


class Peaks(NamedTuple):
    """A row of data/rates.csv, in bytes and operations a second. 0 is no such unit, and None is not known."""

    bandwidth: float
    fp32: float
    tf32: float | None
    half: float | None
    halved: bool  # GeForce: tensor cores run at half their speed when they accumulate in fp32, as PyTorch has them do
    watts: float | None
    process_nm: float | None


@dataclass(frozen=True)
class Rates:
    """What kernels achieve, each a second. Work that has no rate has no time."""

    bytes: float
    flops: Mapping[Work, float]  # of work without overhead
    launch_seconds: float  # of the host's time for each kernel, Python included
    least_seconds: float = 0.0  # that the card needs to start and to end one
    tensor_core_types: frozenset[DType] = frozenset()  # of convolutions
    link_bytes: float = _PCIE
    measured: date | None = None  # by `calibrate`
    on_host: bool = False  # nothing runs alongside the launches

    def of(self, work: Work) -> tuple[float, float] | None:
        """The seconds for each operation and for each byte."""
        match work.kind:
            case KernelKind.ELEMENTWISE:
                return 0.0, 1 / self.bytes
            case KernelKind.RELAYOUT:
                return 0.0, (work.dtype in self.tensor_core_types) / self.bytes
            case KernelKind.TRANSFER:
                return 0.0, 1 / self.link_bytes
        rate = self.flops.get(Work(work.kind, work.dtype))
        return (work.overhead / rate, 1 / self.bytes) if rate else None


@dataclass(frozen=True)
class Efficiencies:
    """One set for all cards and models. data/scripts/derive_efficiencies.py fits it to published runs."""

    memory: float  # of the bandwidth
    elements_per_clock: float  # that one multiprocessor reads or writes in a strided kernel
    product: float  # of the peak rate
    convolution: float
    depthwise: float  # of the fp32 rate
    flash_attention: float  # of a product's rate
    efficient_attention: float
    picojoules: float  # for an operation in half precision on a 7 nm chip. It caps the rate of a card with little power
    process_exponent: float  # how that energy grows with the process
    launch_seconds: float
    least_seconds: float
    low: float  # the range, as multiples of the estimate
    high: float

    def rates(self, card: Card, peaks: Peaks) -> Rates:
        capability = card.compute_capability
        clocks = peaks.fp32 / 2 / _LANES.get(capability, 128)  # of all its multiprocessors together
        half = dict.fromkeys((FLOAT16, BFLOAT16) if capability >= (8, 0) else (FLOAT16,), peaks.half)
        flops = {Work(KernelKind.STRIDED): self.elements_per_clock * clocks}
        for dtype in FLOAT32, FLOAT16, BFLOAT16:
            # By default PyTorch allows TF32 in convolutions, but not in matrix products.
            for_products = half.get(dtype, 0)
            for_convolutions = peaks.tf32 if dtype == FLOAT32 else for_products
            product = self._achieved(self.product, peaks, for_products, dtype)
            convolution = self._achieved(self.convolution, peaks, for_convolutions, dtype)
            flops |= with_attention(dtype, product, self) | {
                Work(KernelKind.CONVOLUTION, dtype): convolution,
                Work(KernelKind.DEPTHWISE, dtype): self.depthwise * peaks.fp32,
            }
        flops[Work(KernelKind.GEMM, INT8)] = flops[Work(KernelKind.GEMM, FLOAT16)] * (2 if peaks.half else 1)
        bandwidth = self.memory * peaks.bandwidth
        return Rates(
            bandwidth,
            flops,
            self.launch_seconds,
            self.least_seconds,
            tensor_core_types(capability) if peaks.half else frozenset(),
            link_bytes(card.name, capability, bandwidth),
        )

    def _achieved(self, efficiency: float, peaks: Peaks, tensor_rate: float | None, dtype: DType) -> float:
        """0 where it isn't known. A halved rate is easily reached, since the card is built to feed the full one."""
        if not tensor_rate:
            return 0.0 if tensor_rate is None else self.product * peaks.fp32
        fed = efficiency * tensor_rate * (2 if peaks.halved else 1)
        joules = 1e-12 * self.picojoules * ((peaks.process_nm or 0) / 7) ** self.process_exponent * dtype.bits / 16
        return min(tensor_rate, fed, peaks.watts / joules if peaks.watts and joules else inf)


def with_attention(dtype: DType, product: float, efficiencies: Efficiencies) -> dict[Work, float]:
    """The rate of matrix products, and those of the fused kernels that are made of them."""
    return {
        Work(KernelKind.GEMM, dtype): product,
        Work(KernelKind.FLASH_ATTENTION, dtype): efficiencies.flash_attention * product,
        Work(KernelKind.EFFICIENT_ATTENTION, dtype): efficiencies.efficient_attention * product,
    }


def tensor_core_types(capability: tuple[int, int]) -> frozenset[DType]:
    return frozenset((FLOAT16, BFLOAT16, FLOAT32) if capability >= (8, 0) else (FLOAT16,) * (capability >= (7, 0)))


def link_bytes(name: str, capability: tuple[int, int], bandwidth: float) -> float:
    nvlink = capability in _NVLINK_CAPABILITIES and not _PCIE_BOARD.search(name)
    return _NVLINK_SHARE_OF_MEMORY * bandwidth if nvlink else _PCIE


@cache
def fitted() -> Efficiencies:
    return Efficiencies(**json.loads(FITTED.read_text(encoding="utf-8")))


@cache
def published_peaks() -> Mapping[str, Peaks]:
    """By the card's id."""

    def peaks(row: Mapping[str, str]) -> Peaks:
        def number(column: str, unit: float = 1) -> float | None:
            return float(row[column]) * unit if row[column] else None

        bandwidth, fp32 = float(row["bandwidth_gb_s"]) * 1e9, float(row["fp32_tflops"]) * 1e12
        tf32, half = number("tf32_tflops", 1e12), number("half_tflops", 1e12)
        return Peaks(bandwidth, fp32, tf32, half, bool(row["halved"]), number("watts"), number("process_nm"))

    with (DATA / "rates.csv").open(newline="", encoding="utf-8") as file:
        return {row["id"]: peaks(row) for row in csv.DictReader(file)}


@cache
def listed_rates(card: Card) -> Rates | None:
    peaks = published_peaks().get(card.id)
    return fitted().rates(card, peaks) if peaks else None
