"""The model as vLLM runs it on one GPU: the checkpoint's weights, divided by tensor parallelism, under fused kernels.

It is sized for the profiling pass: `sequence` is the tokens of one step, and `batch` the requests that they belong to.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from calc.allocators.allocator import round_up
from calc.core.dtypes import INT32, DType, Shape
from calc.network.builder import Builder, Extents
from calc.sources.transformers.decoder import ATTENDING, Tower
from calc.sources.transformers.model import LanguageModel, stored_as
from calc.sources.transformers.names import canonical
from calc.sources.transformers.quantisation import Scheme

_VOCABULARY_PADDING = 64
_MXFP4_INNER, _MXFP4_HIDDEN = 128, 256  # what its kernels pad the experts' widths to
_MLA_WORKSPACE = 65536  # tokens, at any usual context (layers/attention/mla_attention.py)
_LAYER = re.compile(r"~\.layers\.(\d+)\.")
_BY_WORDS = re.compile(r"~\.(embed_tokens\w*|embeddings|lm_head)\.")
_BY_INPUTS = re.compile(r"\.(o_proj|out_proj|down_proj)\b")
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|fc\d_latent_proj|per_layer_\w+)\.")


def divided(model: LanguageModel, name: str, gpus: int) -> Shape:
    """One GPU's part of a weight. What there are fewer of than GPUs, such as KV heads, is repeated."""
    shape, path, decoder = [*model.whole.state_dict[name].shape], canonical(name), model.decoder
    if _BY_WORDS.match(path):
        return -(-round_up(shape[0], _VOCABULARY_PADDING) // gpus), *shape[1:]
    if name in model.matrices and not _REPLICATED.search(path):
        if (layer := _LAYER.match(path)) and path.endswith((".k_proj.weight", ".v_proj.weight")):
            gpus = min(gpus, decoder.heads_of(decoder.mixers[int(layer[1])])[0])
        transposed = len(shape) == 3 and decoder.experts is not None and decoder.experts.style == "llama4"
        axis = -1 if bool(_BY_INPUTS.search(path)) != transposed else -2
        shape[axis] = -(-shape[axis] // gpus)
    return tuple(shape)


class Served(Builder):
    def __init__(
        self, model: LanguageModel, gpus: int, dtype: DType, schemes: Mapping[str, Scheme], step_tokens: int
    ) -> None:
        super().__init__(dtype)
        self.decoder, self.gpus = model.decoder, gpus
        self._packs_experts = any(each.format == "mxfp4" for each in schemes.values())
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for name in model.whole.state_dict:
            path, shape = canonical(name), divided(model, name, gpus)
            scheme, layer = schemes.get(path), _LAYER.match(path)
            if scheme and scheme.format == "mxfp4" and len(shape) == 3:
                shape = _padded(shape, is_down=bool(_BY_INPUTS.search(path)))
            self.parameter(name, shape, unused=not layer)
            self.state_dict[name] = stored_as(self.state_dict[name], scheme) if scheme else self.state_dict[name]
            by_layer[int(layer[1]) if layer else None].append(name)
        self._write(by_layer, model.whole.head, step_tokens)

    def _write(self, weights: Mapping[int | None, Sequence[str]], head: str, step_tokens: int) -> None:
        decoder, hidden = self.decoder, self.decoder.hidden
        x = self._kernel("Embedding", self.input("input_ids", ("sequence",), INT32), shape=("sequence", hidden))
        with self.module("model"):
            self._rotary = [
                self.parameter(f"rotary_emb.{index}.cos_sin_cache", (length, self._rotary_width(index)), buffer=True)
                for index, length in enumerate(decoder.rotary_positions)
            ]
            x, *kept = self.several("Workspaces", x, shapes=[self.shape(x), ("sequence", self._workspace_width())])
            x = self._encoder(x, decoder.tower, step_tokens) if decoder.tower else x
            for layer in range(len(decoder.mixers)):
                with self.module(f"layers.{layer}"):
                    x = self._feed_forward(self._mixer(x, layer, weights[layer]), layer)
        self.hold(x)
        self.hold(rows := self._kernel("Select", self._kernel("Select", x, shape=("batch", hidden))))
        words = self.state_dict[head].shape[0]
        with self.module("lm_head"):
            logits = self.call("Linear", rows, head, shape=("batch", words), outputs_axis=0, own_kernel=True)
        if self.gpus > 1:
            logits = self._kernel("AllGather", logits, shape=("batch", words * self.gpus))
        self.outputs = self.call("Sampler", logits, shape=("batch", 1), dtype=INT32), *kept

    def _rotary_width(self, table: int) -> int:
        full_heads = self.decoder.full_heads
        return full_heads[1] if full_heads and table == 0 else self.decoder.rotary_width

    def _workspace_width(self) -> int:
        """For each token: the fused experts' two buffers, and a vision tower's cached results and its inputs."""
        decoder, experts = self.decoder, self.decoder.experts
        width = (2 * decoder.hidden if decoder.tower else 0) + 2 * decoder.per_layer_width * len(decoder.mixers)
        if experts and not self._packs_experts:
            inner, hidden = self._share(experts.width), experts.latent_width or decoder.hidden
            width += experts.active * (max(2 * inner, hidden) + max(inner, hidden))
        return width

    def _encoder(self, x: str, tower: Tower, step_tokens: int) -> str:
        """The tower is profiled on as many of its largest images as a step's tokens allow, and on one at least.

        Its MLP is the peak. Every layer is alike, so one stands for all.
        """
        patches = max(step_tokens * tower.merged // tower.most_patches, 1) * tower.most_patches
        with self.module("vision_tower"):
            pixels = self._kernel("Pixels", x, shape=(patches, tower.pixels))
            states = [self._kernel("LayerNorm", pixels, shape=(patches, tower.width)) for _ in range(3)]
            inner = self._kernel("Linear", *states, shape=(patches, self._share(tower.inner)))
            self.hold(pixels, *states)
            return self._kernel("Merger", self._kernel("Gelu", inner), x, shape=self.shape(x))

    def _mixer(self, x: str, layer: int, weights: Sequence[str]) -> str:
        decoder, mixer = self.decoder, self.decoder.mixers[layer]
        x, heads = self._kernel("FusedAddRMSNorm", x, *weights), self._share(decoder.heads)
        kv_heads, head_dim = decoder.heads_of(mixer)
        projected = (heads * (1 + decoder.gated_attention) + 2 * self._share(kv_heads)) * head_dim
        mixed = heads * head_dim
        beside = [*self._rotary]
        if latent := decoder.latent:
            # It never expands the cache, but multiplies by its own copy of kv_b_proj. A long prompt does get expanded.
            expanded = heads * (latent.plain_width + latent.value_width)
            beside.append(self.parameter("self_attn.absorbed", (expanded, latent.rank), buffer=True))
            beside.append(self._kernel("PrefillWorkspace", x, shape=(_MLA_WORKSPACE, expanded)))
            projected, mixed = heads * (latent.plain_width + decoder.rotary_width), heads * latent.value_width
        elif mixer == "linear_attention" and (linear := decoder.linear):
            mixed = self._share(linear.heads) * linear.width
            projected = self._share(linear.channels) + mixed
        elif mixer not in ATTENDING:
            return x
        fused = self._kernel("QKVLinear", x, shape=("sequence", projected))
        attended = self._kernel("PagedAttention", fused, *beside, shape=("sequence", mixed))
        return self._kernel("OutputLinear", attended, shape=self.shape(x))

    def _feed_forward(self, x: str, layer: int) -> str:
        decoder, experts = self.decoder, self.decoder.experts
        if decoder.one_branch and decoder.mixers[layer] != "none":
            return x
        width, x = decoder.intermediate_of(layer), self._kernel("FusedAddRMSNorm", x)
        if experts and experts.layers[layer]:
            width, x = width if experts.style == "gemma" else experts.shared_width, self._kernel("FusedMoE", x)
        halves = 1 if decoder.mlp == "plain" else 2
        fused = self._kernel("GateUpLinear", x, shape=("sequence", halves * self._share(width)))
        inner = self._kernel("ActivationAndMul", fused, shape=("sequence", self._share(width)))
        return self._kernel("DownLinear", inner, x, shape=self.shape(x))

    def _kernel(self, name: str, *inputs: str, shape: Extents | None = None) -> str:
        with self.module(name):
            return self.call("FusedKernel", *inputs, shape=shape, dtype=self.dtype)

    def _share(self, extent: int) -> int:
        return -(-extent // self.gpus)


def _padded(shape: Shape, is_down: bool) -> Shape:
    experts, outputs, inputs = shape
    if is_down:
        return experts, round_up(outputs, _MXFP4_HIDDEN), round_up(inputs, _MXFP4_INNER)
    return experts, round_up(outputs, 2 * _MXFP4_INNER), round_up(inputs, _MXFP4_HIDDEN)
