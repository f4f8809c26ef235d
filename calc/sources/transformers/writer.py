"""What the parts of a language model share while they are written down."""

from dataclasses import dataclass
from typing import NamedTuple

from calc.network.builder import Builder
from calc.network.layers import NUMBER
from calc.network.shapes import Sizes
from calc.sources.transformers.decoder import Decoder


class Variant(NamedTuple):
    """What a job decides about the layers that run."""

    cache: bool
    eager: bool
    padding: bool | None  # None where it is not known
    own_positions: bool  # each sample has its own, as in generate
    last_logits: bool  # where that lets whole layers skip the other positions
    tied: bool
    dropout: bool
    towers: bool  # whether they are loaded
    image: bool  # and whether each sample has one
    task: str
    dequantised: bool  # the loader is told to expand a quantised checkpoint


@dataclass(frozen=True, slots=True)
class Keys:
    """An extent: how many keys a layer has cached, with or without those of this pass."""

    window: int
    new: bool = True

    def __call__(self, sizes: Sizes) -> int:
        cached = min(sizes.context or 0, self.window - 1) if self.window else sizes.context or 0
        return cached + (sizes.sequence or 0) * self.new


def batch_if_cached(sizes: Sizes) -> int:
    """An extent: a recurrent state exists only once there is a context."""
    return (sizes.batch or 0) if sizes.context else 0


class Writer(Builder):
    def __init__(self, decoder: Decoder, variant: Variant) -> None:
        super().__init__(decoder.dtype)
        self.decoder, self.variant = decoder, variant
        self.tower_weights: set[str] = set()
        self.head = ""  # the weight of the output layer, where it predicts tokens
        self.idle_linears: list[str] = []  # the weights of a tower's Linear layers, where it doesn't run
        self.last_keys: dict[str, tuple[str, ...]] = {}  # and values, by the kind of layer, for those that share them

    def norm(self, name: str, x: str, *, weighted: bool = True) -> str:
        with self.module(name):
            weight = self.parameter("weight", (self.width(x),)) if weighted else NUMBER
            return self.call("RMSNorm", x, weight, weighs_in_float32=self.decoder.weighs_in_float32)

    def layer_norm(self, name: str, x: str) -> str:
        with self.module(name):
            weights = (self.parameter(each, (self.width(x),)) for each in ("weight", "bias"))
            return self.call("LayerNormalization", x, *weights)

    def embedding(self, name: str, tokens: str, rows: int, width: int) -> str:
        with self.module(name):
            table = self.parameter("weight", (rows, width))
            x = self.call("Embedding", table, tokens, shape=("batch", "sequence", width))
            return self.call("Mul", x, NUMBER) if self.decoder.scaled_embedding else x

    def split(self, x: str, *widths: int) -> tuple[str, ...]:
        return self.several("Split", x, shapes=[(*self.shape(x)[:-1], width) for width in widths])

    def heads(self, x: str, count: int) -> str:
        """(batch, heads, tokens, width)"""
        batch, tokens, _ = self.shape(x)
        return self.call("SplitHeads", x, shape=(batch, count, tokens, self.width(x) // count))
