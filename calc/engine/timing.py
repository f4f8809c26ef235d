"""Add the card's rates to a trace's kernels: how long a step takes, and what bounds it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calc.core.dtypes import FLOAT32
from calc.core.notes import Note
from calc.devices import HOST, Card
from calc.devices.kernels.rates import Rates, fitted
from calc.devices.kernels.work import ARITHMETIC, KernelKind, Work
from calc.scenario import Scenario
from calc.traces.kernels import Columns
from calc.traces.trace import Trace

COMPUTE, BANDWIDTH, LAUNCHES, LINKS = "compute", "memory bandwidth", "the host", "communication"

_FP32_PRODUCT = KernelKind.GEMM, FLOAT32
_COMPILED = 1.25  # how much wider the range is under torch.compile
_WORTH_ADVISING = 0.9  # of the time
_SLOW_HOST, _FAST_HOST = 2.0, 0.5  # a guess at how processors differ, which no card's figures tell


@dataclass(frozen=True)
class Timing:
    """Of one optimizer step with its micro-steps, one forward pass, or one whole call of `generate`."""

    seconds: float
    low_seconds: float
    high_seconds: float
    bound: str  # "compute", "memory bandwidth", "the host" or "communication"
    operations: int  # on one GPU: of products, convolutions and attention
    samples: int | None  # that the step takes in, on all GPUs together
    tokens: int | None  # likewise; when generating, those that it makes
    notes: tuple[Note, ...]

    @property
    def samples_per_second(self) -> float | None:
        return self.samples and self.samples / self.seconds

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens and self.tokens / self.seconds

    def to_json(self) -> dict[str, Any]:
        names = "bound", "operations", "samples", "tokens", "samples_per_second", "tokens_per_second"
        return {name: getattr(self, name) for name in names}


class Untimed(Exception):
    """Nothing backs a time. The message says why."""


class KernelSeconds(NamedTuple):
    """For each kernel, over all the times that it runs."""

    card: NDArray[np.float64]
    host: NDArray[np.float64]
    links: NDArray[np.float64]
    computes: NDArray[np.bool_]  # whether its arithmetic takes longer than moving its bytes


def time_step(trace: Trace, card: Card | None, rates: Rates | None, scenario: Scenario) -> Timing:
    """Raises Untimed."""
    rates = _required(trace, card, rates)
    columns = [kernels.columns for kernels in trace.kernels]
    timed = [kernel_seconds(each, rates) for each in columns]

    def spent(host_slowness: float, timed: Sequence[KernelSeconds] = timed) -> dict[str, float]:
        each = [elapsed(*pair, rates, host_slowness) for pair in zip(columns, timed, strict=True)]
        return {cause: sum(shares[cause] for shares in each) for cause in each[0]}

    def advice() -> Iterator[Note]:
        if rates.tf32 > rates.flops[Work(KernelKind.GEMM)] and any(_FP32_PRODUCT in each.kinds[0] for each in columns):
            share = sum(spent(1, [kernel_seconds(each, rates.with_tf32()) for each in columns]).values()) / seconds
            if share < _WORTH_ADVISING:
                text = f"TF32 is off, as by default. With it, a step takes about {share:.0%} of this time"
                code = 'torch.set_float32_matmul_precision("high")'
                yield Note(f"{text}, and products keep 10 bits of mantissa: {code}", setting="tf32")

    shares = spent(1)
    if not shares[bound := max(shares, key=shares.__getitem__)]:
        raise Untimed("No time is given, since this model launches no kernel.")
    fast, slow = (1, 1) if rates.host_measured else (_FAST_HOST, _SLOW_HOST)
    seconds, links = sum(shares.values()), float(sum(each.links.sum() for each in timed))
    # The links' speed is a guess, so the range reaches down to the kernels alone.
    unlinked = sum(spent(1, [each._replace(links=0 * each.links) for each in timed]).values()) if links else seconds
    doubt = _COMPILED if scenario.compile else 1
    return Timing(
        seconds,
        min(fitted().low * unlinked / doubt, sum(spent(fast).values())),
        max(fitted().high * seconds * doubt, sum(spent(slow).values())) + links,  # transfers may not overlap at all
        bound,
        round(sum(float(each.arithmetic @ each.times) for each in columns)),
        *_taken_in(scenario),
        (*_notes(rates, bound, links, scenario), *advice()),
    )


def kernel_seconds(kernels: Columns, rates: Rates) -> KernelSeconds:
    """A roofline with a rounded corner, since computing and moving bytes never overlap fully. Raises Untimed."""
    costs, (kinds, index) = [], kernels.kinds
    for kind, dtype in kinds:
        if not (cost := rates.of(kind, dtype)):
            raise Untimed(f"No time is given, since there is no known rate here for a {kind} in {dtype}.")
        costs.append((*cost, rates.calls.get(kind, 1.0), kind == KernelKind.TRANSFER, kind in ARITHMETIC))
    per_flop, per_byte, call, transfers, arithmetic = np.array(costs).reshape(-1, 5)[index].T
    overhead, launches, blocks, dispatch = kernels.shapes
    computing = kernels.flops * per_flop * overhead * np.hypot(1, rates.multiprocessors / blocks)
    moving = kernels.bytes * per_byte
    busy = np.where(arithmetic, np.cbrt(computing**3 + moving**3), np.maximum(computing, moving))
    seconds = (busy + launches * rates.least_seconds) * kernels.times
    host = launches * call * dispatch * np.array(rates.stages)[kernels.stages] * rates.launch_seconds * kernels.times
    return KernelSeconds(seconds * (1 - transfers), host, seconds * transfers, computing * arithmetic > moving)


def elapsed(kernels: Columns, seconds: KernelSeconds, rates: Rates, host_slowness: float = 1) -> dict[str, float]:
    """The step's seconds, by what they are spent waiting for.

    The host launches kernels ahead of the card, so a pass ends when both are through with it. Transfers run alongside.
    """
    shares = dict.fromkeys((COMPUTE, BANDWIDTH, LAUNCHES, LINKS), 0.0)
    parts = seconds.card, seconds.card * seconds.computes, seconds.host * host_slowness, seconds.links
    sums = [np.add.reduceat(part, kernels.passes).tolist() for part in parts] if len(kernels.passes) else [[]] * 4
    lead = 0.0  # of the host over the card
    for waits, card, computing, host, links in zip(kernels.waits, *sums, strict=True):
        lead *= not waits
        if rates.on_host:
            shares[LAUNCHES] += host
        elif host - lead > max(card, links):
            shares[LAUNCHES] += host - lead
            lead = 0.0
            continue
        for cause, spent in [(LINKS, links)] if links > card else [(COMPUTE, computing), (BANDWIDTH, card - computing)]:
            shares[cause] += spent
        lead += max(card, links) - host
    return shares


def by_layer(trace: Trace, rates: Rates | None) -> Iterator[tuple[int | None, float | None]]:
    """Each layer's operations and its seconds on the card, over a whole step. `rates` have to cover its work."""
    for kernels in trace.kernels:
        columns = kernels.columns
        operations = kernels.by_layer(columns.arithmetic * columns.times)
        seconds = kernels.by_layer(kernel_seconds(columns, rates).card) if rates else [None] * len(operations)
        yield from zip(map(round, operations), seconds, strict=True)


def _required(trace: Trace, card: Card | None, rates: Rates | None) -> Rates:
    if not (trace.kernels and trace.timed):
        raise Untimed("No time is given: it takes PyTorch, or a llama.cpp server that starts on a known card.")
    if card is None:
        raise Untimed("No time is given without a card.")
    if rates is None:
        owner = "this machine's rates are" if card.id == HOST else "this card's rates are"
        raise Untimed(f"No time is given, since {owner} not known. `calibrate` measures them.")
    return rates


def _taken_in(scenario: Scenario) -> tuple[int | None, int | None]:
    samples, tokens = scenario.effective_batch, scenario.generate or scenario.sequence
    return samples, samples and tokens and samples * tokens


def _notes(rates: Rates, bound: str, links: float, scenario: Scenario) -> Iterator[Note]:
    source = f"the rates that were measured on {rates.measured}" if rates.measured else "the card's published rates"
    yield Note(f"The time comes from {source}, for a batch that is already loaded.")
    if bound == LAUNCHES and not rates.host_measured:
        yield Note("The card waits for Python's launches, and the processor is taken to be a typical one.", guess=True)
    if scenario.tf32 and not rates.tf32:
        yield Note("TF32 changes nothing here: it came with Ampere.", setting="tf32")
    if scenario.compile:
        yield Note("The time is that after compiling, which can take minutes.", guess=True, setting="compile")
    if scenario.quantize == "int8":
        yield Note("Each 8-bit layer is taken to find a few outliers, which it multiplies apart.", guess=True)
    if links:
        speed = f"{rates.link_bytes / 1e9:,.0f} GB/s"
        yield Note(f"The GPUs are taken to exchange {speed}, alongside their kernels.", guess=True)
