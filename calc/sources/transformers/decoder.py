"""A language model's dimensions. The defaults describe a Llama."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from calc.core.dtypes import DType, Shape

Mixer = Literal["full_attention", "sliding_attention", "linear_attention", "none"]
ATTENDING: tuple[Mixer, ...] = ("full_attention", "sliding_attention")


class Experts(NamedTuple):
    total: int
    active: int  # for each token
    width: int
    layers: Sequence[bool]  # which have experts in place of an MLP
    shared_width: int = 0  # of an MLP that every token goes through
    style: Literal["mixtral", "qwen", "deepseek", "gpt-oss", "gemma", "llama4"] = "qwen"
    once_linear: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # the names by which PEFT finds them
    latent_width: int = 0  # of what the experts read and write, where that is not the hidden size
    apart: bool = True  # checkpoints have a tensor for each expert, which the loader stacks


class LatentAttention(NamedTuple):
    """DeepSeek's: keys and values are cached compressed."""

    query_rank: int  # 0 where queries are not compressed
    rank: int
    plain_width: int  # of a key, beside its rotary part
    value_width: int


class LinearAttention(NamedTuple):
    """The gated delta rule, or Mamba 2, whose groups and state size stand for the keys' heads and width."""

    key_heads: int
    key_width: int
    heads: int
    width: int
    kernel: int
    fused: bool = False  # in_proj_qkvz and in_proj_ba
    mamba_chunk: int = 0  # tokens; 0 where it is not Mamba

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.width


class Tower(NamedTuple):
    """A vision transformer."""

    width: int
    inner: int  # of its MLPs
    layers: int
    heads: int
    pixels: int  # the values of one patch
    patches: Callable[[Shape], int]  # of an image of this height and width
    merged: int  # patches for each token
    most_patches: int
    both_ways: bool  # in the decoder, an image's tokens all see each other
    write: Callable[[Any], list[str]]  # onto a Writer; it returns the image's tokens, and what is held with them


class Norms(NamedTuple):
    """A layer's, by their names; empty where it has none."""

    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""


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
    labels: int = 2  # of a classifier's head

    window: int = 0  # of the sliding layers
    spare_mask: bool = False  # it makes their mask even where it has none
    rotary_width: int
    rotary: Literal["whole", "partial", "halves", "float32"] = "whole"
    rotary_positions: Sequence[int]  # of each table that vLLM keeps. transformers makes as many for each pass
    unrotated: Collection[int] = ()  # the layers without positions

    activation: str = "Silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused_qkv: bool = False
    mlp: Literal["gated", "fused", "plain"] = "gated"  # gate_proj and up_proj, gate_up_proj, or up_proj alone
    one_branch: bool = False  # a layer has a mixer or an MLP, never both
    norms: Norms = Norms()  # noqa: RUF009 (immutable)
    weighs_in_float32: bool = False  # a norm multiplies by its weight before it casts back
    qk_norm: Literal["", "each head", "all heads", "unweighted"] = ""
    gated_attention: bool = False
    sinks: bool = False
    attention_softcap: bool = False
    logit_softcap: bool = False
    scaled_embedding: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False
    multipliers: bool = False  # each branch and the logits are scaled

    # Gemma 4's
    full_heads: tuple[int, int] | None = None  # kv_heads and head_dim of the layers that don't slide
    keys_are_values: bool = False  # in those layers
    sharing_layers: int = 0  # the last ones, which read earlier layers' keys and values
    sharing_intermediate: int = 0
    per_layer_width: int = 0
    per_layer_vocabulary: int = 0

    experts: Experts | None = None
    latent: LatentAttention | None = None
    linear: LinearAttention | None = None
    root: str = "model"  # the module that holds the layers, beside a tower
    tower: Tower | None = None
    loads_tower: bool = True  # whether AutoModelForCausalLM does. vLLM always does

    @property
    def eager_only(self) -> bool:
        """scaled_dot_product_attention can neither cap scores nor take sinks."""
        return self.attention_softcap or self.sinks

    def window_of(self, mixer: Mixer) -> int:
        return self.window if mixer == "sliding_attention" else 0

    def heads_of(self, mixer: Mixer) -> tuple[int, int]:
        """kv_heads and head_dim."""
        return (mixer == "full_attention" and self.full_heads) or (self.kv_heads, self.head_dim)

    def shares_keys(self, layer: int) -> bool:
        return layer >= len(self.mixers) - self.sharing_layers

    def intermediate_of(self, layer: int) -> int:
        return self.sharing_intermediate if self.shares_keys(layer) else self.intermediate
