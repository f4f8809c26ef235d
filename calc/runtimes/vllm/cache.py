"""vLLM's paged cache: how memory becomes blocks, and how many a request takes (vllm/v1/core/kv_cache_utils.py)."""

from collections import Counter
from dataclasses import dataclass

from calc.allocators.allocator import round_up
from calc.core.dtypes import FLOAT32, DType
from calc.sources.transformers.decoder import Decoder, Mixer

_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class PagedCache:
    """Layers of one kind form groups of equal size. A block holds some tokens for each layer of one group."""

    block_tokens: int
    block_bytes: int
    groups: dict[Mixer, int]  # how many of each kind
    longest_window: int  # the tokens that a sliding layer holds while one step's are added

    @classmethod
    def of(cls, decoder: Decoder, gpus: int, dtype: DType, fp8: bool, step_tokens: int) -> "PagedCache":
        width = 2 * -(-decoder.kv_heads // gpus) * decoder.head_dim
        if decoder.latent:  # every GPU holds all of it
            width = decoder.latent.rank + decoder.rotary_width
        token_bytes, block_tokens = width if fp8 else dtype.bytes_for(width), _BLOCK_TOKENS
        if linear := decoder.linear:  # a block grows until it can hold one layer's state instead
            state = dtype.bytes_for(linear.channels * (linear.kernel - 1))
            state += FLOAT32.bytes_for(linear.heads * linear.key_width * linear.width)
            block_tokens = round_up(-(-state // gpus // token_bytes), _BLOCK_TOKENS)
        layers = Counter(decoder.mixers)
        fewest, most = min(layers.values()), max(layers.values())
        size = most if most < 1.5 * fewest else fewest
        groups = {mixer: -(-count // size) for mixer, count in layers.items()}
        return cls(block_tokens, size * block_tokens * token_bytes, groups, decoder.window - 1 + step_tokens)

    def tokens_in(self, size: int) -> int:
        """As vLLM logs it: "GPU KV cache size"."""
        return max(size, 0) // self.block_bytes // sum(self.groups.values()) * self.block_tokens

    def bytes_for(self, context: int) -> int:
        """Of one request."""
        blocks = {
            "full_attention": -(-context // self.block_tokens),
            "sliding_attention": -(-min(self.longest_window, context) // self.block_tokens) + 1,
            "linear_attention": 1,
        }
        return self.block_bytes * sum(count * blocks[mixer] for mixer, count in self.groups.items())
