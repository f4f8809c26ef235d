"""Tokens a second for one short request. data/scripts/derive_llamacpp_speed.py fits the constants to published runs."""

import json
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from calc.core.bundled import DATA
from calc.devices import Card
from calc.devices.kernels.rates import Peaks
from calc.runtimes.llamacpp.buffers import Offload

FITTED = DATA / "llamacpp_speed.json"
HOST_BANDWIDTH = 50  # GB/s: a guess at what two channels of DDR5 deliver

_LINK = 12e9  # bytes a second: a guess at what a PCIe 4.0 slot reaches from memory that is not pinned
_WITHOUT_TENSOR_CORES = 0.5  # of the rate for prompts: a guess


class Work(NamedTuple):
    """For each token."""

    card_bytes: float
    card_weights: float
    host_bytes: float
    block_weights: float  # all that a prompt's tokens meet, since only the last reaches the output
    blocks: int  # on the card. One with experts counts twice, for the kernels that route and gather
    stored_bytes: int  # of the blocks on the host: each pass over a prompt copies them in


def work_of(offload: Offload) -> Work:
    model = offload.model
    card_bytes = card_weights = host_bytes = block_weights = 0.0
    stored = 0
    for tensor, on_card in offload.placed():
        share = model.active_experts / model.experts if tensor.routed and model.experts else 1
        block_weights += share * tensor.elements * (tensor.block is not None)
        if on_card:
            card_bytes, card_weights = card_bytes + share * tensor.bytes, card_weights + share * tensor.elements
        else:
            host_bytes, stored = host_bytes + share * tensor.bytes, stored + tensor.bytes * (tensor.block is not None)
    blocks = sum(1 + bool(model.blocks[at].dimensions.experts) for at in offload.blocks)
    return Work(card_bytes, card_weights, host_bytes, block_weights, blocks, stored)


def at_peak_rates(work: Work, card: Card, peaks: Peaks) -> tuple[float, float, float]:
    """The seconds to read a token's weights, for one operation on each, and for one clock cycle in each block."""
    clock = peaks.clocks(card) / card.multiprocessors
    return work.card_bytes / peaks.bandwidth, work.card_weights / peaks.fp32, work.blocks / clock


@dataclass(frozen=True)
class Efficiencies:
    bandwidth: float  # the share of it that streaming the weights reaches
    operations_per_weight: float  # to unpack and multiply one, at the fp32 rate
    block_cycles: float  # to start and to drain a block's kernels
    prompt: float  # the rate of a prompt's integer products, in multiples of the fp32 rate

    def tokens_per_second(self, work: Work, card: Card, peaks: Peaks, host_bandwidth: float = HOST_BANDWIDTH) -> float:
        reading, unpacking, starting = at_peak_rates(work, card, peaks)
        seconds = reading / self.bandwidth + unpacking * self.operations_per_weight + starting * self.block_cycles
        return 1 / (seconds + work.host_bytes / (host_bandwidth * 1e9))

    def prompt_tokens_per_second(self, work: Work, peaks: Peaks, ubatch: int = 512) -> float:
        rate = self.prompt * peaks.fp32 * (1 if peaks.half else _WITHOUT_TENSOR_CORES)
        return 1 / (2 * work.block_weights / rate + work.stored_bytes / _LINK / ubatch)


@cache
def fitted() -> Efficiencies:
    return Efficiencies(**json.loads(FITTED.read_text(encoding="utf-8")))
