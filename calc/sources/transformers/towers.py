"""The weights of vision towers. They are loaded, but a job on text never runs them."""

from collections.abc import Iterator

from calc.sources.transformers.config import MOST_LAYERS, Config
from calc.sources.transformers.decoder import TowerWeight


def siglip(config: Config, text_width: int) -> Iterator[TowerWeight]:
    """Gemma 3's, with its projector."""
    config = config.defaulting(
        hidden_size=768, intermediate_size=3072, num_hidden_layers=12, image_size=224, patch_size=16
    )
    width, inner, patch = config.size("hidden_size"), config.size("intermediate_size"), config.size("patch_size")
    root = "model.vision_tower"
    yield from _affine(
        f"{root}.embeddings.patch_embedding", width, config.optional_size("num_channels") or 3, patch, patch
    )
    yield TowerWeight(
        f"{root}.embeddings.position_embedding.weight", ((config.size("image_size") // patch) ** 2, width)
    )
    for layer in (f"{root}.encoder.layers.{each}" for each in range(config.size("num_hidden_layers", MOST_LAYERS))):
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            yield from _affine(f"{layer}.self_attn.{name}", width, width)
        yield from (*_affine(f"{layer}.mlp.fc1", inner, width), *_affine(f"{layer}.mlp.fc2", width, inner))
        yield from (*_affine(f"{layer}.layer_norm1", width), *_affine(f"{layer}.layer_norm2", width))
    yield from _affine(f"{root}.post_layernorm", width)
    yield TowerWeight("model.multi_modal_projector.mm_input_projection_weight", (width, text_width))
    yield TowerWeight("model.multi_modal_projector.mm_soft_emb_norm.weight", (width,))


def qwen(config: Config) -> Iterator[TowerWeight]:
    """Qwen3.5's, with its merger."""
    config = config.defaulting(depth=27, hidden_size=1152, intermediate_size=4304, out_hidden_size=3584, patch_size=16)
    config = config.defaulting(spatial_merge_size=2, temporal_patch_size=2, num_position_embeddings=2304)
    width, inner, patch = config.size("hidden_size"), config.size("intermediate_size"), config.size("patch_size")
    root, merged = "model.visual", width * config.size("spatial_merge_size", 64) ** 2
    yield from _affine(f"{root}.patch_embed.proj", width, 3, config.size("temporal_patch_size"), patch, patch)
    yield TowerWeight(f"{root}.pos_embed.weight", (config.size("num_position_embeddings"), width))
    for block in (f"{root}.blocks.{each}" for each in range(config.size("depth", MOST_LAYERS))):
        yield from (*_affine(f"{block}.attn.qkv", 3 * width, width), *_affine(f"{block}.attn.proj", width, width))
        yield from (
            *_affine(f"{block}.mlp.linear_fc1", inner, width),
            *_affine(f"{block}.mlp.linear_fc2", width, inner),
        )
        yield from (*_affine(f"{block}.norm1", width), *_affine(f"{block}.norm2", width))
    yield from (*_affine(f"{root}.merger.norm", width), *_affine(f"{root}.merger.linear_fc1", merged, merged))
    yield from _affine(f"{root}.merger.linear_fc2", config.size("out_hidden_size"), merged)


def _affine(module: str, *shape: int) -> tuple[TowerWeight, TowerWeight]:
    """A norm, a Linear layer or a convolution, by the rank of its weight."""
    return TowerWeight(f"{module}.weight", shape, linear=len(shape) == 2), TowerWeight(f"{module}.bias", shape[:1])
