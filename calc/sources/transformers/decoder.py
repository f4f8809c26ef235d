"""A language model's dimensions. The defaults describe a Llama."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from calc.core.dtypes import DType, Shape

Mixer = Literal["full_attention", "sliding_attention", "linear_attention"]


class Experts(NamedTuple):
    total: int
    active: int  # for each token
    width: int
    layers: Sequence[bool]  # which have experts in place of an MLP
    shared_width: int = 0  # of an MLP that every token goes through
    style: Literal["mixtral", "qwen", "deepseek", "gpt-oss"] = "qwen"
    once_linear: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # the names by which PEFT finds them


class LatentAttention(NamedTuple):
    """DeepSeek's: keys and values are cached compressed."""

    query_rank: int  # 0 where queries are not compressed
    rank: int
    plain_width: int  # of a key, beside its rotary part
    value_width: int


class LinearAttention(NamedTuple):
    key_heads: int
    key_width: int
    heads: int
    width: int
    kernel: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.width


class TowerWeight(NamedTuple):
    name: str
    shape: Shape
    linear: bool = False  # the matrix of an nn.Linear


class Quantisation(NamedTuple):
    """A checkpoint's own."""

    format: str  # of `simulate.pytorch.weights.FORMATS`
    block: int = 0
    linears: bool = True
    experts: bool = True
    tower: bool = False
    skipped: tuple[str, ...] = ()  # module names, with * for any text

    def skips(self, module: str) -> bool:
        return any(fnmatchcase(f".{module}.", f"*.{pattern}.*") for pattern in self.skipped)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    dtype: DType
    vocabulary: int
    hidden: int
    intermediate: int
    mixers: Sequence[Mixer]  # one for each layer
    heads: int
    kv_heads: int
    head_dim: int
    max_position_embeddings: int  # the longest sequence that it was made for
    tied: bool

    window: int = 0  # of the sliding layers
    spare_mask: bool = False  # it makes their mask even where it has none
    rotary_width: int
    rotary: Literal["whole", "partial", "halves", "float32"] = "whole"
    rotary_positions: Sequence[int]  # of each table that vLLM keeps. transformers makes as many for each pass

    activation: str = "Silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused_projections: bool = False  # qkv_proj and gate_up_proj
    norms: Literal["pre", "post", "sandwich"] = "pre"  # where the norms stand, around attention and the MLP
    weighs_in_float32: bool = False  # a norm multiplies by its weight before it casts back
    qk_norm: Literal["", "each head", "all heads"] = ""
    gated_attention: bool = False
    sinks: bool = False
    attention_softcap: bool = False
    logit_softcap: bool = False
    scaled_embedding: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False

    experts: Experts | None = None
    latent: LatentAttention | None = None
    linear: LinearAttention | None = None
    root: str = "model"  # the module that holds the layers
    tower: Sequence[TowerWeight] = ()  # a vision tower, which text never reaches
    loads_tower: bool = True  # whether AutoModelForCausalLM does. vLLM always does
    quantisation: Quantisation | None = None

    @property
    def eager_only(self) -> bool:
        """scaled_dot_product_attention can neither cap scores nor take sinks."""
        return self.attention_softcap or self.sinks

    def window_of(self, mixer: Mixer) -> int:
        return self.window if mixer == "sliding_attention" else 0

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts and self.experts.layers[layer])
