"""How fast a card runs each kind of work: its published peaks, and the share of them that kernels reach."""

import csv
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache
from math import inf
from typing import NamedTuple

from calc.core.bundled import DATA
from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from calc.devices.card import Card
from calc.devices.kernels.work import ATTENTIONS, CONVOLUTIONS, PRODUCTS, KernelKind, Work

FITTED = DATA / "efficiencies.json"

# fp32 lanes in a multiprocessor, where not 128: CUDA C++ Programming Guide, throughput of arithmetic instructions.
_LANES = {(3, 7): 192, (6, 0): 64, (7, 0): 64, (7, 5): 64, (8, 0): 64}
# Guesses at what NCCL reaches, in bytes a second. Only cards with stacked memory are taken to have NVLink.
_PCIE, _NVLINK_SHARE_OF_MEMORY = 10e9, 0.1
_NVLINK_CAPABILITIES = ((7, 0), (8, 0), (9, 0), (10, 0), (10, 3))
_PCIE_BOARD = re.compile(r"PCIe|NVL\b|A30\b", re.IGNORECASE)  # its bridge, if it has one, joins only its neighbours
_SECOND_BEST = {  # kernels that are no faster than these
    KernelKind.UNALIGNED_GEMM: KernelKind.GEMM,
    KernelKind.OLDER_CONVOLUTION: KernelKind.CONVOLUTION,
    KernelKind.DIRECT_CONVOLUTION: KernelKind.CONVOLUTION,
}
_FAMILIES = {  # of calls that cost the host about the same
    "product": PRODUCTS,
    "convolution": CONVOLUTIONS,
    "attention": ATTENTIONS,
    "norm": (KernelKind.ROW_NORM, KernelKind.CHANNEL_NORM),
    "foreach": (KernelKind.FOREACH,),
    "time step": (KernelKind.TIME_STEP,),
}


class Peaks(NamedTuple):
    """A row of data/rates.csv, in bytes and operations a second. 0 is no such unit, and None is not known."""

    bandwidth: float
    fp32: float
    tf32: float | None
    half: float | None
    halved: bool  # GeForce: tensor cores run at half their speed when they accumulate in fp32, as PyTorch has them do
    watts: float | None
    process_nm: float | None

    def clocks(self, card: Card) -> float:
        """Cycles a second, of all its multiprocessors together."""
        return self.fp32 / 2 / _LANES.get(card.compute_capability, 128)


@dataclass(frozen=True)
class Rates:
    """What kernels achieve, each a second. Work that has no rate has no time."""

    bytes: float
    flops: Mapping[Work, float]  # of work without overhead, on a full card
    launch_seconds: float  # of the host's time for an elementwise call, Python included
    least_seconds: float = 0.0  # that the card needs to start and to end one
    tensor_core_types: frozenset[DType] = frozenset()  # of convolutions
    link_bytes: float = _PCIE
    measured: date | None = None  # by `calibrate`
    on_host: bool = False  # nothing runs alongside the launches
    host_measured: bool = False
    multiprocessors: int = 0
    tf32: float = 0.0  # of matrix products, where they are allowed it
    streams: Mapping[KernelKind, float] = field(default_factory=dict)  # the share of `bytes` that these kinds reach
    calls: Mapping[KernelKind, float] = field(default_factory=dict)  # the host's time for these, in launches
    stages: tuple[float, float, float] = (1, 1, 1)  # and its multiples, by `Columns.stages`

    def of(self, kind: KernelKind, dtype: DType) -> tuple[float, float] | None:
        """The seconds for each operation and for each byte."""
        per_byte = 1 / (self.bytes * self.streams.get(kind, 1))
        match kind:
            case KernelKind.ELEMENTWISE | KernelKind.FOREACH | KernelKind.FUSED:
                return 0.0, per_byte
            case KernelKind.RELAYOUT if dtype not in self.tensor_core_types:
                return 0.0, 0.0
            case KernelKind.TRANSFER:
                return 0.0, 1 / self.link_bytes
        rate = self.flops.get(Work(kind, dtype))
        return (1 / rate, per_byte) if rate else None

    def with_tf32(self) -> "Rates":
        return replace(self, flops={**self.flops, Work(KernelKind.GEMM): self.tf32}) if self.tf32 else self


@dataclass(frozen=True)
class Efficiencies:
    """One set for all cards and models. data/scripts/derive_efficiencies.py fits it to measured runs."""

    memory: float  # of the bandwidth
    product: float  # of the tensor cores' peak rate
    fp32_product: float  # of the peak rate without them
    convolution: float
    flash_attention: float  # of a product's rate
    efficient_attention: float
    fp32_attention: float
    picojoules: float  # for an operation in half precision on a 7 nm chip. It caps the rate of a card with little power
    fp32_picojoules: float  # the same without tensor cores
    process_exponent: float  # how that energy grows with the process
    launch_seconds: float
    least_seconds: float
    step_seconds: float  # of the card, for a time step of a recurrent layer
    recording: float  # what a call costs the host while autograd records it, against one without
    backward: float  # and what a kernel costs autograd's engine
    streams: Mapping[str, float]  # by kind, of the rate of a copy
    per_clock: Mapping[str, float]  # by kind, the operations that one multiprocessor does in a clock
    calls: Mapping[str, float]  # by family, what a call costs the host, in launches
    low: float  # the range, as multiples of the estimate
    high: float

    def rates(self, card: Card, peaks: Peaks) -> Rates:
        capability, clocks = card.compute_capability, peaks.clocks(card)
        half = dict.fromkeys((FLOAT16, BFLOAT16) if capability >= (8, 0) else (FLOAT16,), peaks.half)
        flops = {Work(KernelKind.TIME_STEP): 1 / self.step_seconds}
        for dtype in FLOAT32, FLOAT16, BFLOAT16:
            # By default PyTorch allows TF32 in convolutions, but not in matrix products.
            for_products = half.get(dtype, 0)
            for_convolutions = peaks.tf32 if dtype == FLOAT32 else for_products
            product = self._achieved(self.product, peaks, for_products, dtype)
            convolution = self._achieved(self.convolution, peaks, for_convolutions, dtype)
            flops |= {Work(KernelKind(kind), dtype): each * clocks for kind, each in self.per_clock.items()}
            flops |= with_attention(dtype, product, self) | {Work(KernelKind.CONVOLUTION, dtype): convolution}
            flops[Work(KernelKind.OLDER_CONVOLUTION, dtype)] *= 16 / dtype.bits
            for kind, best in _SECOND_BEST.items():
                flops[Work(kind, dtype)] = min(flops[Work(kind, dtype)], flops[Work(best, dtype)])
        flops[Work(KernelKind.GEMM, INT8)] = flops[Work(KernelKind.GEMM, FLOAT16)] * (2 if peaks.half else 1)
        bandwidth = self.memory * peaks.bandwidth
        return Rates(
            bandwidth,
            flops,
            self.launch_seconds,
            self.least_seconds,
            tensor_core_types(capability) if peaks.half else frozenset(),
            link_bytes(card.name, capability, bandwidth),
            multiprocessors=card.multiprocessors,
            tf32=self._achieved(self.product, peaks, peaks.tf32, FLOAT32) if peaks.tf32 else 0.0,
            streams={KernelKind(kind): share for kind, share in self.streams.items()},
            calls={kind: self.calls[family] for family, kinds in _FAMILIES.items() for kind in kinds},
            stages=(1, self.recording, self.backward),
        )

    def _achieved(self, efficiency: float, peaks: Peaks, tensor_rate: float | None, dtype: DType) -> float:
        """0 where it isn't known. A halved rate is easily reached, since the card is built to feed the full one."""
        if tensor_rate is None:
            return 0.0
        if tensor_rate:
            rate = min(tensor_rate, efficiency * tensor_rate * (2 if peaks.halved else 1))
            picojoules = self.picojoules * dtype.bits / 16
        else:
            rate, picojoules = self.fp32_product * peaks.fp32, self.fp32_picojoules
        joules = 1e-12 * picojoules * ((peaks.process_nm or 0) / 7) ** self.process_exponent
        return min(rate, peaks.watts / joules if peaks.watts and joules else inf)


def with_attention(dtype: DType, product: float, efficiencies: Efficiencies) -> dict[Work, float]:
    """The rate of matrix products, and those of the fused kernels that are made of them."""
    efficient = efficiencies.fp32_attention if dtype == FLOAT32 else efficiencies.efficient_attention
    return {
        Work(KernelKind.GEMM, dtype): product,
        Work(KernelKind.FLASH_ATTENTION, dtype): efficiencies.flash_attention * product,
        Work(KernelKind.EFFICIENT_ATTENTION, dtype): efficient * product,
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
