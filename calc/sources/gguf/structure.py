"""What a header says about a language model, as llama.cpp reads it (src/llama-hparams.cpp and src/models/)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from calc.core.errors import Error
from calc.core.units import format_bytes
from calc.sources.gguf.header import MOST_BLOCKS, Header, Tensor, damaged

# The last layer of so many attends to the whole context, and the others to a window: by default, this one.
_SLIDING = {
    "gemma2": (2, 4096), "gemma3": (6, 0), "gemma3n": (5, 0), "gpt-oss": (2, 0), "gptoss": (2, 0), "cohere2": (4, 0),
    "olmo2": (4, 0), "exaone4": (4, 0), "exaone-moe": (4, 128), "llama4": (4, 8192), "afmoe": (4, 0),
}  # fmt: skip
# Those whose caches follow from the keys that are read here.
_MODELLED = {
    *_SLIDING, "llama", "mistral3", "mistral4", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl",
    "qwen3vlmoe", "qwen3next", "qwen35", "qwen35moe", "gemma", "gemma4", "phi2", "phi3", "phimoe", "deepseek",
    "deepseek2", "glm4", "glm4moe", "granite", "granitemoe", "granitehybrid", "command-r", "olmo", "olmoe", "smollm3",
    "starcoder2", "seed_oss", "minimax-m2", "mamba", "mamba2", "jamba", "falcon-h1", "nemotron_h", "nemotron_h_moe",
    "lfm2", "lfm2moe",
}  # fmt: skip
_LOOKED_UP = ("token_embd", "per_layer_token_embd", "position_embd", "token_types")  # tables, which stay on the host
_LARGEST_SIZE = 1 << 31


class Dimensions(NamedTuple):
    """Of one block, in elements for each token. Most blocks of a model have the same."""

    heads: int  # 0 where it does not attend
    queries: int
    keys: int  # that it reads from a cache
    values: int  # none in latent attention, whose keys hold them
    caches: bool  # or else it reads an earlier block's
    window: int  # 0 where it attends to the whole context
    state: int  # recurrent: for each slot, and not for each token
    feed_forward: int  # of its widest dense MLP or projection
    experts: int  # the width of one


class Block(NamedTuple):
    tensors: tuple[Tensor, ...]
    dimensions: Dimensions


@dataclass(frozen=True, eq=False)
class Structure:
    architecture: str
    modelled: bool
    hidden: int
    trained_context: int
    experts: int
    active_experts: int
    blocks: tuple[Block, ...]
    idle_blocks: int  # for multi-token prediction: the log counts them, but they are not loaded
    tables: tuple[Tensor, ...]  # on the host, whatever is offloaded
    output: tuple[Tensor, ...]  # with a copy of the token embedding, where that is tied

    @property
    def layers(self) -> int:
        """As llama.cpp's log counts them."""
        return len(self.blocks) + self.idle_blocks + 1

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.tables, *(each for block in self.blocks for each in block.tensors), *self.output

    @cached_property
    def bytes(self) -> int:
        return sum(each.bytes for each in {*self.tensors})


def structure_of(header: Header, subject: str, converted: bool = False) -> Structure:
    """A `converted` header was written here from a config, in keys that all apply."""
    keys = _Keys(header, subject)
    count, hidden = keys.size("block_count"), keys.size("embedding_length")
    by_block: defaultdict[int | None, list[Tensor]] = defaultdict(list)
    for tensor in header.tensors:
        by_block[tensor.block].append(tensor)
    others = by_block.pop(None, [])
    tables = tuple(each for each in others if each.role in _LOOKED_UP)
    if not (count and hidden and tables):
        weights = format_bytes(sum(each.bytes for each in header.tensors))
        cause = f"{subject} holds {weights} of weights of the architecture {keys.architecture!r:.40}"
        raise Error(f"{cause}, which is no language model that is simulated. Give a language model's GGUF.")
    idle = keys.size("nextn_predict_layers")
    if not idle < count <= MOST_BLOCKS or not {*range(count - idle)} <= by_block.keys() <= {*range(count)}:
        raise damaged(subject, f"it claims {count:,} blocks, and has tensors for {len(by_block):,}")
    output = [each for each in others if each not in tables]
    if not any(each.role == "output" for each in output):
        output += (each for each in tables if each.role == "token_embd")
    return Structure(
        architecture=keys.architecture,
        modelled=converted or keys.architecture in _MODELLED,
        hidden=hidden,
        trained_context=keys.size("context_length") or 4096,
        experts=keys.size("expert_count"),
        active_experts=min(keys.size("expert_used_count"), keys.size("expert_count")),
        blocks=tuple(Block((*by_block[at],), _dimensions(keys, at, by_block[at])) for at in range(count - idle)),
        idle_blocks=idle,
        tables=tables,
        output=tuple(output),
    )


def _dimensions(keys: "_Keys", block: int, tensors: Sequence[Tensor]) -> Dimensions:
    """The tensors say what kind of block it is, so a new hybrid needs no rule of its own."""
    roles = {each.role: each for each in tensors}
    recurrent = any(role.startswith(("ssm_", "shortconv", "time_mix")) for role in roles)
    heads = keys.size("attention.head_count", block)
    kv_heads = keys.size("attention.head_count_kv", block, otherwise=heads)
    heads *= bool(kv_heads and {"attn_output", "attn_out"} & roles.keys())
    window = _window(keys, block) if heads else 0

    def head_size(name: str) -> int:
        usual = keys.size(name, otherwise=keys.size("embedding_length") // heads) if heads else 0
        return keys.size(f"{name}_swa", otherwise=usual) if window else usual

    def row(role: str) -> int:
        return roles[role].shape[0] if role in roles else 0

    key, value = head_size("attention.key_length"), head_size("attention.value_length")
    sharing = keys.size("attention.shared_kv_layers")
    return Dimensions(
        heads=heads,
        queries=heads * key,
        keys=kv_heads * key,
        values=0 if keys.size("attention.key_length_mla") else kv_heads * value,
        caches=block < keys.size("block_count") - sharing,
        window=window,
        state=_state(keys) if recurrent else 0,
        feed_forward=max(row("ffn_down"), row("ffn_down_shexp"), 2 * row("ssm_out")),
        experts=row("ffn_down_exps"),
    )


def _window(keys: "_Keys", block: int) -> int:
    """llama.cpp ignores the window of an architecture that it has no pattern for, as Mistral's and Phi-3's."""
    period, usual = _SLIDING.get(keys.architecture, (0, 0))
    pattern = "attention.sliding_window_pattern"
    if keys.is_listed(pattern):
        slides = bool(keys.size(pattern, block))
    else:
        slides = bool(period and (block + 1) % (keys.size(pattern) or period))
    return keys.size("attention.sliding_window", otherwise=usual) * slides


def _state(keys: "_Keys") -> int:
    hidden, inner, size = keys.size("embedding_length"), keys.size("ssm.inner_size"), keys.size("ssm.state_size")
    history = max(keys.size("ssm.conv_kernel") - 1, 0)
    if head := keys.size("wkv.head_size"):
        return hidden * (keys.size("token_shift_count", otherwise=2) + head)
    if head := keys.size("kda.head_dim"):
        return keys.size("attention.head_count") * head * (3 * history + head)
    if kernel := keys.size("shortconv.l_cache"):
        return hidden * (kernel - 1)
    return history * (inner + 2 * keys.size("ssm.group_count") * size) + size * inner


class _Keys:
    """An architecture's own, each of which may hold one value or one for each block."""

    def __init__(self, header: Header, subject: str) -> None:
        self._metadata, self._subject = header.metadata, subject
        self.architecture = str(header.metadata.get("general.architecture") or "unnamed")

    def is_listed(self, name: str) -> bool:
        return isinstance(self._metadata.get(f"{self.architecture}.{name}"), tuple)

    def size(self, name: str, block: int | None = None, otherwise: int = 0) -> int:
        value = self._metadata.get(f"{self.architecture}.{name}", otherwise)
        if isinstance(value, tuple):
            value = max(value if block is None else value[block : block + 1], default=otherwise)
        if not (isinstance(value, int) and 0 <= value < _LARGEST_SIZE):
            raise damaged(self._subject, f"its {name} is {value!r:.40}")
        return int(value)
