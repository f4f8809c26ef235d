"""The three buffers that llama.cpp's log lists for a card: the weights, the cache and the compute buffer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from calc.sources.gguf.header import Tensor, ggml_types
from calc.sources.gguf.structure import Dimensions, Structure

CELLS = 256  # a cache holds a multiple of so many tokens


class Options(NamedTuple):
    """llama-server's, once its defaults are filled in."""

    context: int  # of each slot
    slots: int
    unified: bool  # the slots share one cache of `context`
    ubatch: int
    cache_type: str
    flash_attention: bool

    @property
    def streams(self) -> int:
        return 1 if self.unified else self.slots

    @property
    def tokens(self) -> int:
        """Of one pass."""
        return min(self.ubatch, self.cells() * self.streams)

    def cells(self, window: int = 0) -> int:
        """Of one stream (src/llama-kv-cache-iswa.cpp)."""
        kept = min(self.context, window * (self.slots // self.streams) + self.ubatch) if window else self.context
        return -(-kept // CELLS) * CELLS


@dataclass(frozen=True, eq=False)
class Offload:
    """What is on the card: the last `layers`, of which the output is the very last, but for some blocks' experts."""

    model: Structure
    layers: int
    host_experts: range = range(0)  # the blocks whose experts stay on the host
    kept: int = 0  # of the first such block's matrices, so many are on the card all the same

    @property
    def blocks(self) -> range:
        return range(self.model.layers - self.layers, len(self.model.blocks))

    @property
    def spilled_experts(self) -> int:
        """The blocks that are on the card without them."""
        return sum(at in self.blocks and bool(self.model.blocks[at].dimensions.experts) for at in self.host_experts)

    def placed(self) -> Iterator[tuple[Tensor, bool]]:
        """Each weight that a token is computed with, and whether it is on the card."""
        on_card = self.blocks
        for at, block in enumerate(self.model.blocks):
            spills = at in self.host_experts
            kept = ("ffn_up_exps", "ffn_gate_exps")[: self.kept] if spills and at == self.host_experts[0] else ()
            for each in block.tensors:
                yield each, at in on_card and not (spills and each.routed and each.role not in kept)
        yield from ((each, self.layers > 0) for each in self.model.output)

    @cached_property
    def _weights(self) -> tuple[int, int, int]:
        """On the card, on the host, and the largest of a block's there."""
        card = host = largest = 0
        for tensor, on_card in self.placed():
            if on_card:
                card += tensor.bytes
            elif tensor.block is not None:
                host, largest = host + tensor.bytes, max(largest, tensor.bytes)
            elif tensor not in self.model.tables:
                host += tensor.bytes
        return card, host + sum(each.bytes for each in self.model.tables), largest

    @cached_property
    def kinds(self) -> Counter[Dimensions]:
        """Of all blocks: the card computes those on the host too, when it reads a prompt."""
        return Counter(block.dimensions for block in self.model.blocks)

    @cached_property
    def _kinds_on_card(self) -> Counter[Dimensions]:
        return Counter(self.model.blocks[at].dimensions for at in self.blocks)

    @property
    def weight_bytes(self) -> int:
        return self._weights[0]

    def cache_bytes(self, options: Options) -> int:
        return sum(count * _cache_bytes(each, options) for each, count in self._kinds_on_card.items())

    def host_bytes(self, options: Options) -> int:
        return (
            self._weights[1] + replace(self, layers=self.model.layers).cache_bytes(options) - self.cache_bytes(options)
        )

    def compute_bytes(self, options: Options) -> int:
        return max(self.compute_bytes_in(each, options) for each in self.kinds)

    def compute_bytes_in(self, block: Dimensions, options: Options) -> int:
        """The most that ggml's planner holds during a block, for a full ubatch against a full cache.

        Activations are float32. For Llama 3 8B and 512 tokens, one of the hidden size is 8 MiB and one of the MLP's
        28 MiB. With the gate's, the up projection's and their product's alive, that is 4 × 8 + 3 × 28 = 116 MiB,
        and the mask adds 8 MiB for 8,192 tokens. The server keeps logits for one token a slot, so they don't count.
        """
        hidden, active, row = self.model.hidden, self.model.active_experts, 4 * options.tokens
        inner, gathered = active * block.experts, active * hidden * bool(block.experts)
        experts = 3 * inner + gathered * (gathered > 2 * inner)  # their results fill the first two's hole if they can
        mlp = row * (4 * hidden + max(3 * block.feed_forward, experts))
        if largest := self._weights[2]:  # a weight on the host is copied in, while one activation fewer is alive
            mlp += max(largest - row * max(block.feed_forward, inner), 0)
        attention, cells = row * (2 * hidden + 3 * block.queries), options.cells(block.window)
        if not options.flash_attention:
            attention += row * cells * block.heads
        elif options.cache_type != "F16":  # it is expanded for the kernel
            attention += 2 * cells * options.streams * (block.keys + block.values)
        masked = sum(map(options.cells, {each.window for each in self.kinds if each.heads}))
        return max(mlp, attention) + masked * options.tokens * (2 if options.flash_attention else 4)


def _cache_bytes(block: Dimensions, options: Options) -> int:
    """Recurrent state is float32, whatever the cache's type."""
    elements = options.cells(block.window) * options.streams * (block.keys + block.values) * block.caches
    return ggml_types()[options.cache_type].bytes_for(elements) + 4 * block.state * options.slots
