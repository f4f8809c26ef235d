"""vLLM's paged cache: how memory becomes blocks, and how many a request takes (vllm/v1/core)."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from calc.allocators.allocator import round_up
from calc.core.dtypes import FLOAT32, DType
from calc.runtimes.vllm.releases import Release
from calc.sources.transformers.decoder import ATTENDING, Decoder, Mixer

_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class PagedCache:
    """Layers of one kind form groups of equal size. A block holds one page for each layer of one group."""

    release: Release
    page_tokens: Mapping[Mixer, int]  # pages are all as large, so a kind with narrower keys has more tokens in one
    block_bytes: int
    groups: Mapping[Mixer, int]  # how many of each kind
    longest_window: int  # the tokens that a sliding layer holds while those of the steps in flight are added

    @classmethod
    def of(
        cls, release: Release, decoder: Decoder, gpus: int, dtype: DType, fp8: bool, step_tokens: int
    ) -> "PagedCache":
        def token_bytes(mixer: Mixer) -> int:
            kv_heads, head_dim = decoder.heads_of(mixer)
            width = 2 * -(-kv_heads // gpus) * head_dim
            if decoder.latent:  # every GPU holds all of it
                width = decoder.latent.rank + decoder.rotary_width
            return width if fp8 else dtype.bytes_for(width)

        own = (mixer for layer, mixer in enumerate(decoder.mixers) if not decoder.shares_keys(layer))
        layers = Counter[Mixer](mixer for mixer in own if mixer != "none") or Counter[Mixer](["full_attention"])
        page = _BLOCK_TOKENS * max(map(token_bytes, ATTENDING))
        if linear := decoder.linear:  # a page grows until it can hold one layer's state instead
            state = dtype.bytes_for(linear.channels * (linear.kernel - 1))
            state += FLOAT32.bytes_for(linear.heads * linear.key_width * linear.width)
            page = round_up(max(state // gpus, 1), page)
        fewest, most = min(layers.values()), max(layers.values())
        size = most if most < 1.5 * fewest else fewest
        groups = {mixer: -(-count // size) for mixer, count in layers.items()}
        tokens = {mixer: page // token_bytes(mixer) for mixer in layers}
        return cls(release, tokens, size * page, groups, decoder.window - 1 + release.steps_in_flight * step_tokens)

    def tokens_in(self, size: int, context: int) -> int:
        """As vLLM logs it. It used to count as if every layer kept every token, and now counts whole requests."""
        blocks = max(size, 0) // self.block_bytes
        if self.release.measures:
            return blocks * self.block_bytes * context // self.bytes_for(context)
        return blocks // sum(self.groups.values()) * min(self.page_tokens.values())

    def bytes_for(self, context: int) -> int:
        """Of one request."""

        def blocks(mixer: Mixer) -> int:
            if mixer == "sliding_attention":
                return -(-min(self.longest_window, context) // self.page_tokens[mixer]) + 1
            return -(-context // self.page_tokens[mixer]) if mixer == "full_attention" else self.release.state_blocks

        return self.block_bytes * sum(count * blocks(mixer) for mixer, count in self.groups.items())
