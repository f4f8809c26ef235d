"""Vision towers. Each is a ViT under names of its own, with a projector that turns its patches into tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from calc.core.dtypes import Shape
from calc.network.builder import Extent
from calc.network.layers import NUMBER
from calc.network.shapes import Sizes
from calc.sources.transformers.config import MOST_HEADS, MOST_LAYERS, Config
from calc.sources.transformers.decoder import Tower
from calc.sources.transformers.writer import Writer

_QWEN_TOKENS = 16384  # of the largest image that its processors let through
_LLAMA4_TILES = 16


class _Block(NamedTuple):
    """The modules of one layer."""

    norms: Sequence[str]  # two; or four, before and after each branch
    attention: str
    projections: Sequence[str]  # queries, keys and values, or the one that fuses them; then the output's
    mlp: str
    linears: Sequence[str]  # two, or three where it is gated
    rms: bool = False
    bias: bool = True
    rotary: str = ""  # its style


@dataclass(frozen=True, slots=True)
class _Patches:
    """An extent: an image's patches, or with `merged` the tokens that they become."""

    count: Callable[[Shape], int]
    merged: int = 1

    def __call__(self, sizes: Sizes) -> int:
        return self.count(sizes.image or (1, 1)) // self.merged


def _images(sizes: Sizes) -> int:
    """An extent: only the prompt's pass sees them."""
    return 0 if sizes.context else sizes.batch or 0


def siglip(whole: Config) -> Tower:
    """Gemma 3's. Every image is resized to one square."""
    config = whole.section("vision_config").defaulting(
        hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12,
        image_size=224, patch_size=16,
    )  # fmt: skip
    patch = config.size("patch_size")
    patches = max(config.size("image_size") // patch, 1) ** 2
    merged = max(patches // (whole.optional_size("mm_tokens_per_image") or 256), 1)
    projections = ("q_proj", "k_proj", "v_proj", "out_proj")
    block = _Block(("layer_norm1", "layer_norm2"), "self_attn", projections, "mlp", ("fc1", "fc2"))

    def write(net: Writer, tower: Tower, pixels: str) -> list[str]:
        with net.module("model.vision_tower"):
            x = _embedded(net, "embeddings.patch_embedding", pixels, (tower.width, 3, patch, patch), bias=True)
            x = net.call("Add", x, net.parameter("embeddings.position_embedding.weight", (patches, tower.width)))
            x = net.layer_norm("post_layernorm", _layers(net, tower, block, "encoder.layers", x)[-1])
        with net.module("model.multi_modal_projector"):
            pooled = net.call("PoolPatches", x, shape=(_images, _Patches(tower.patches, merged), tower.width))
            pooled = net.norm("mm_soft_emb_norm", pooled)
            weight = net.parameter("mm_input_projection_weight", (tower.width, net.decoder.hidden))
            return [net.call("MatMul", pooled, weight, shape=(*net.shape(pooled)[:2], net.decoder.hidden)), x]

    return _tower(config, write, 3 * patch**2, lambda _: patches, merged, patches, both_ways=True)


def qwen(whole: Config) -> Tower:
    """Qwen3-VL's and Qwen3.5's. The first also feeds some layers' results to the decoder, each by its own merger."""
    config = whole.section("vision_config").defaulting(
        depth=27, hidden_size=1152, intermediate_size=4304, out_hidden_size=3584, patch_size=16, num_heads=16,
        num_position_embeddings=2304, deepstack_visual_indexes=[8, 16, 24],
    )  # fmt: skip
    taps = config.items("deepstack_visual_indexes", int) if "_vl" in whole.text("model_type") else []
    positions, out = config.size("num_position_embeddings"), config.size("out_hidden_size")
    block = _Block(("norm1", "norm2"), "attn", ("qkv", "proj"), "mlp", ("linear_fc1", "linear_fc2"), rotary="float32")

    def merger(net: Writer, tower: Tower, name: str, x: str) -> str:
        with net.module(name):
            x = _merged(net, tower, net.layer_norm("norm", x)) if name == "merger" else _merged(net, tower, x)
            x = x if name == "merger" else net.layer_norm("norm", x)
            x = net.call("Gelu", net.linear("linear_fc1", x, net.width(x), bias=True))
            return net.linear("linear_fc2", x, out, bias=True)

    def write(net: Writer, tower: Tower, x: str) -> list[str]:
        x = net.call(
            "Add",
            x,
            net.call("Resample", net.parameter("pos_embed.weight", (positions, tower.width)), shape=net.shape(x)),
        )
        states = _layers(net, tower, block, "blocks", x)
        tapped = (states[min(max(layer, 0), tower.layers - 1)] for layer in taps)
        deep = [merger(net, tower, f"deepstack_merger_list.{at}", each) for at, each in enumerate(tapped)]
        return [merger(net, tower, "merger", states[-1]), *deep, states[-1]]

    return _qwen_tower(config, write, bias=True)


def qwen2_5(whole: Config) -> Tower:
    config = whole.section("vision_config").defaulting(
        depth=32, hidden_size=3584, intermediate_size=3420, out_hidden_size=3584, patch_size=14, num_heads=16
    )
    gated, out = ("gate_proj", "up_proj", "down_proj"), config.size("out_hidden_size")
    block = _Block(("norm1", "norm2"), "attn", ("qkv", "proj"), "mlp", gated, rms=True, rotary="float32")

    def write(net: Writer, tower: Tower, x: str) -> list[str]:
        last = _layers(net, tower, block, "blocks", x)[-1]
        with net.module("merger"):
            x = _merged(net, tower, net.norm("ln_q", last))
            x = net.call("Gelu", net.linear("mlp.0", x, net.width(x), bias=True))
            return [net.linear("mlp.2", x, out, bias=True), last]

    return _qwen_tower(config, write, bias=False)


def pixtral(whole: Config) -> Tower:
    """Mistral 3's. An image keeps its proportions, up to `image_size` on the longer side."""
    whole = whole.defaulting(spatial_merge_size=2)
    config = whole.section("vision_config").defaulting(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16,
        image_size=1540, patch_size=14,
    )  # fmt: skip
    patch, longest, merge = config.size("patch_size"), config.size("image_size"), whole.size("spatial_merge_size", 64)
    projections, gated = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
    block = _Block(
        ("attention_norm", "ffn_norm"), "attention", projections, "feed_forward", gated, True, False, "whole"
    )
    bias = whole.flag("multimodal_projector_bias")

    def patches(image: Shape) -> int:
        shrink = max(max(image) / longest, 1)
        return prod(max(-(-int(side / shrink) // (patch * merge)), 1) * merge for side in image)

    def write(net: Writer, tower: Tower, pixels: str) -> list[str]:
        with net.module("model.vision_tower"):
            x = net.norm("ln_pre", _embedded(net, "patch_conv", pixels, (tower.width, 3, patch, patch)))
            states = _layers(net, tower, block, "transformer.layers", x)
        with net.module("model.multi_modal_projector"):
            x = net.linear("patch_merger.merging_layer", _merged(net, tower, net.norm("norm", states[-1])), tower.width)
            x = net.call("Gelu", net.linear("linear_1", x, net.decoder.hidden, bias=bias))
            return [net.linear("linear_2", x, net.decoder.hidden, bias=bias), *states]  # it asks for every layer's

    return _tower(config, write, 3 * patch**2, patches, merge**2, patches((longest, longest)))


def llama4(whole: Config) -> Tower:
    """An image is cut into tiles, and a small copy of the whole is added."""
    config = whole.section("vision_config").defaulting(
        hidden_size=768, intermediate_size=5632, num_hidden_layers=34, num_attention_heads=16, image_size=448,
        patch_size=14, projector_input_dim=4096, projector_output_dim=4096, vision_output_dim=7680,
    )  # fmt: skip
    patch, side = config.size("patch_size"), config.size("image_size")
    in_a_tile = max(side // patch, 2) ** 2
    widths = [config.size(f"projector_{each}_dim") for each in ("input", "output")]
    norms, projections = ("input_layernorm", "post_attention_layernorm"), ("q_proj", "k_proj", "v_proj", "o_proj")
    block = _Block(norms, "self_attn", projections, "mlp", ("fc1", "fc2"), rotary="float32")

    def patches(image: Shape) -> int:
        tiles = min(prod(-(-each // side) for each in image), _LLAMA4_TILES)
        return (tiles + (tiles > 1)) * in_a_tile

    def write(net: Writer, tower: Tower, pixels: str) -> list[str]:
        with net.module("vision_model"):
            x = net.linear("patch_embedding.linear", pixels, tower.width)
            x = net.call("Add", x, net.parameter("class_embedding", (tower.width,)))
            table = net.parameter("positional_embedding_vlm", (in_a_tile + 1, tower.width))
            x = net.layer_norm("layernorm_pre", net.call("Add", x, net.call("Resample", table, shape=net.shape(x))))
            x = net.layer_norm("layernorm_post", _layers(net, tower, block, "model.layers", x)[-1])
            x = _merged(net, tower, x, tower.inner)
            for name, width in zip(("fc1", "fc2"), widths, strict=True):
                x = net.call("Gelu", net.linear(f"vision_adapter.mlp.{name}", x, width))
        return [net.linear("multi_modal_projector.linear_1", x, net.decoder.hidden)]

    return _tower(config, write, 3 * patch**2, patches, 4, (_LLAMA4_TILES + 1) * in_a_tile)


def gemma4(whole: Config) -> Tower:
    """Every image is padded to the patches of a fixed number of tokens."""
    config = whole.section("vision_config").defaulting(
        hidden_size=768, intermediate_size=3072, num_hidden_layers=16, num_attention_heads=12, patch_size=16,
        pooling_kernel_size=3, position_embedding_size=10240,
    )  # fmt: skip
    merged, positions = config.size("pooling_kernel_size", 64) ** 2, config.size("position_embedding_size")
    patches = merged * (whole.optional_size("vision_soft_tokens_per_image") or 280)
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    projections, gated = (
        [f"{each}_proj.linear" for each in names] for names in (("q", "k", "v", "o"), ("gate", "up", "down"))
    )
    block = _Block(
        [f"{each}_layernorm" for each in norms], "self_attn", projections, "mlp", gated, True, False, "whole"
    )
    audio = _gemma4_audio(whole.section("audio_config")) if whole.get("audio_config") else None

    def write(net: Writer, tower: Tower, pixels: str) -> list[str]:
        with net.module("model.vision_tower"):
            x = net.linear("patch_embedder.input_proj", pixels, tower.width)
            table = net.parameter("patch_embedder.position_embedding_table", (2, positions, tower.width))
            x = net.call("Add", x, net.call("Resample", table, shape=net.shape(x)))
            x = _merged(net, tower, _layers(net, tower, block, "encoder.layers", x)[-1], tower.width)
        if audio:
            net.parameter("model.audio_tower.weight", (audio[0],), unused=True)
            net.parameter("model.embed_audio.embedding_projection.weight", (net.decoder.hidden, audio[1]), unused=True)
        return [net.linear("model.embed_vision.embedding_projection", x, net.decoder.hidden)]

    return _tower(config, write, 3 * config.size("patch_size") ** 2, lambda _: patches, merged, patches, both_ways=True)


def _gemma4_audio(config: Config) -> tuple[int, int]:
    """The conformer never runs here, so it is one row of weights: their number, and its result's width."""
    config = config.defaulting(hidden_size=1024, num_hidden_layers=12, output_proj_dims=1536)
    width, out = config.size("hidden_size"), config.size("output_proj_dims")
    squares = 2 * 8 + 5 + 3  # in a layer: two MLPs, attention, and the convolution's projections
    return (config.size("num_hidden_layers", MOST_LAYERS) * squares * width + 1024 + out) * width, out


def _qwen_tower(config: Config, write: Callable[[Writer, Tower, str], list[str]], bias: bool) -> Tower:
    """An image keeps its size, rounded to whole tokens."""
    config = config.defaulting(spatial_merge_size=2, temporal_patch_size=2)
    config = config.defaulting(
        num_hidden_layers=config.size("depth", MOST_LAYERS), num_attention_heads=config.size("num_heads", MOST_HEADS)
    )
    patch, merge, frames = (config.size(f"{each}_size", 64) for each in ("patch", "spatial_merge", "temporal_patch"))

    def patches(image: Shape) -> int:
        return min(prod(max(round(side / (patch * merge)), 1) for side in image), _QWEN_TOKENS) * merge**2

    def within(net: Writer, tower: Tower, pixels: str) -> list[str]:
        with net.module("model.visual"):
            kernel = (tower.width, 3, frames, patch, patch)
            return write(net, tower, _embedded(net, "patch_embed.proj", pixels, kernel, bias=bias))

    return _tower(config, within, 3 * frames * patch**2, patches, merge**2, _QWEN_TOKENS * merge**2)


def _tower(
    config: Config,
    write: Callable[[Writer, Tower, str], list[str]],
    pixels: int,
    patches: Callable[[Shape], int],
    merged: int,
    most_patches: int,
    both_ways: bool = False,
) -> Tower:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads", MOST_HEADS)
    if width % (2 * heads):
        raise config.wrong("hidden_size", f"an even multiple of its {heads} heads")
    sizes = width, config.size("intermediate_size"), config.size("num_hidden_layers", MOST_LAYERS), heads

    def from_pixels(net: Writer) -> list[str]:
        return write(net, tower, net.input("pixel_values", (_images, _Patches(patches), pixels), net.dtype))

    tower = Tower(*sizes, pixels, patches, merged, most_patches, both_ways, from_pixels)
    return tower


def _embedded(net: Writer, name: str, pixels: str, kernel: Shape, *, bias: bool = False) -> str:
    """A convolution whose stride is its kernel."""
    with net.module(name):
        weights = net.parameter("weight", kernel), net.parameter("bias", kernel[:1]) if bias else NUMBER
        return net.call("PatchEmbedding", pixels, *weights, shape=(*net.shape(pixels)[:2], kernel[0]))


def _merged(net: Writer, tower: Tower, x: str, width: int = 0) -> str:
    """Neighbouring patches become one token: side by side, or pooled to `width`."""
    tokens: Extent = _Patches(tower.patches, tower.merged)
    return net.call("Resample" if width else "Reshape", x, shape=(_images, tokens, width or tower.width * tower.merged))


def _layers(net: Writer, tower: Tower, block: _Block, name: str, x: str) -> list[str]:
    """Each layer's result."""
    shapes = [(1, 1, net.shape(x)[1], tower.width // tower.heads)] * 2
    table = net.several("RotaryTable", x, shapes=shapes, in_float32=block.rotary == "float32") if block.rotary else ()
    net.hold(*table)
    norm, states = net.norm if block.rms else net.layer_norm, []
    first, *after, second = block.norms[:3]
    for layer in range(tower.layers):
        with net.module(f"{name}.{layer}"):
            mixed = _attention(net, tower, block, norm(first, x), table)
            x = net.call("Add", x, norm(after[0], mixed) if after else mixed)
            mixed = _mlp(net, tower, block, norm(second, x))
            states.append(x := net.call("Add", x, norm(block.norms[3], mixed) if after else mixed))
    return states


def _attention(net: Writer, tower: Tower, block: _Block, x: str, table: Sequence[str]) -> str:
    with net.module(block.attention):
        *names, output = block.projections
        parts = [net.linear(each, x, 3 * tower.width // len(names), bias=block.bias) for each in names]
        parts = parts if len(parts) == 3 else [*net.split(parts[0], *[tower.width] * 3)]
        query, key, value = (net.heads(each, tower.heads) for each in parts)
        if len(block.norms) == 4:
            query, key = net.norm("q_norm", query), net.norm("k_norm", key)
            value = net.norm("v_norm", value, weighted=False)
        if table:
            shapes = [net.shape(query)] * 2
            query, key = net.several("Rotary", query, key, *table, shapes=shapes, style=block.rotary)
        net.hold(query, key, value)
        mixed = net.call("EncoderAttention", query, key, value, shape=net.shape(x), eager=net.variant.eager)
        mixed = net.call("Clone", mixed) if len(names) == 1 else mixed  # Qwen's concatenates the images' results
        return net.linear(output, mixed, tower.width, bias=block.bias)


def _mlp(net: Writer, tower: Tower, block: _Block, x: str) -> str:
    with net.module(block.mlp):
        first, *gated, last = block.linears
        inner = net.call("Gelu", net.linear(first, x, tower.inner, bias=block.bias))
        for name in gated:
            inner = net.call("Mul", inner, net.linear(name, x, tower.inner, bias=block.bias))
        return net.linear(last, inner, tower.width, bias=block.bias)
