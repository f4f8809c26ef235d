"""One forward call to cuDNN's attention kernel, as far as its workspace depends on it."""

from typing import NamedTuple

_KEYS_PER_SPLIT, _MOST_SPLITS = 256, 16


class CudnnAttention(NamedTuple):
    batch: int
    heads: int
    tokens: int
    keys: int
    head_dim: int

    @property
    def workspace_bytes(self) -> int:
        """As on an H200. A single query's keys are split among blocks, whose partial results it keeps in float32."""
        if self.tokens > 1:
            return 256
        splits = min(-(-self.keys // _KEYS_PER_SPLIT), _MOST_SPLITS)
        return 128 + 4 * splits * self.batch * self.heads * (self.head_dim + 2)
