"""The model as vLLM builds it on one GPU: fused, and split by tensor parallelism (vllm/model_executor/models).

It is sized for the profiling pass: `sequence` is the tokens of one step, and `batch` the requests that they belong to.
"""

from dataclasses import replace

from calc.allocators.allocator import round_up
from calc.core.dtypes import FLOAT32, INT32, DType
from calc.network.builder import Builder
from calc.network.layers import NUMBER
from calc.sources.transformers.decoder import Decoder, Experts, LatentAttention, LinearAttention, Quantisation

_VOCABULARY_PADDING = 64
_MXFP4_INNER, _MXFP4_HIDDEN = 128, 256  # what its kernels pad the experts' widths to


class Served(Builder):
    def __init__(self, decoder: Decoder, gpus: int, dtype: DType, quantisation: Quantisation | None) -> None:
        super().__init__(dtype)
        self.decoder, self.gpus, self.quantisation = decoder, gpus, quantisation
        self._write()

    def _write(self) -> None:
        decoder, hidden = self.decoder, self.decoder.hidden
        words = self._share(round_up(decoder.vocabulary, _VOCABULARY_PADDING))
        tokens = self.input("input_ids", ("sequence",), INT32)
        with self.module("model"):
            table = self.parameter("embed_tokens.weight", (words, hidden))
            x = self.call("Embedding", table, tokens, shape=("sequence", hidden))
            self._rotary = [
                self.parameter(f"rotary_emb.{index}.cos_sin_cache", (length, decoder.rotary_width), buffer=True)
                for index, length in enumerate(decoder.rotary_positions)
            ]
            x, *kept = self.several("Workspaces", x, shapes=[self.shape(x), ("sequence", self._workspace_width())])
            for layer, mixer in enumerate(decoder.mixers):
                with self.module(f"layers.{layer}"):
                    x = self._layer(x, mixer == "linear_attention", decoder.has_experts(layer))
            x = self._norm("norm", x)
        self.hold(x)
        self.hold(rows := self.call("FusedKernel", self.call("FusedKernel", x, shape=("batch", hidden))))
        with self.module("lm_head"):
            head = table if decoder.tied else self.parameter("weight", (words, hidden))
            logits = self.call("Linear", rows, head, shape=("batch", words), outputs_axis=0)
        if self.gpus > 1:
            logits = self.call("AllGather", logits, shape=("batch", words * self.gpus))
        self.outputs = self.call("Sampler", logits, shape=("batch", 1), dtype=INT32), *kept
        for weight in decoder.tower:
            rows_here = self._share(weight.shape[0]) if weight.linear else weight.shape[0]
            self.parameter(weight.name, (rows_here, *weight.shape[1:]), unused=True)

    def _workspace_width(self) -> int:
        """For each token: the fused experts' two buffers, and a vision tower's cached results and its inputs."""
        decoder, experts = self.decoder, self.decoder.experts
        width = 2 * decoder.hidden if decoder.tower else 0
        if experts and not (self.quantisation and self.quantisation.format == "mxfp4"):
            inner = self._share(experts.width)
            width += experts.active * (max(2 * inner, decoder.hidden) + max(inner, decoder.hidden))
        return width

    def _layer(self, x: str, linear: bool, sparse: bool) -> str:
        decoder = self.decoder
        normed = self._norm("input_layernorm", x)
        with self.module("linear_attn" if linear else "self_attn"):
            if linear and decoder.linear:
                mixed = self._linear_attention(normed, decoder.linear)
            else:
                mixed = self._latent_attention(normed, decoder.latent) if decoder.latent else self._attention(normed)
        x = self._norm("post_attention_layernorm", mixed)
        x = self._norm("pre_feedforward_layernorm", x) if decoder.norms == "sandwich" else x
        with self.module("mlp"):
            x = self._mixture(x, decoder.experts) if sparse and decoder.experts else self._mlp(x, decoder.intermediate)
        return self._norm("post_feedforward_layernorm", x) if decoder.norms == "sandwich" else x

    def _attention(self, x: str) -> str:
        decoder = self.decoder
        queries, keys = (self._share(heads) * decoder.head_dim for heads in (decoder.heads, decoder.kv_heads))
        width = queries * (1 + decoder.gated_attention) + 2 * keys
        fused = self._linear("qkv_proj", x, width, bias=decoder.qkv_bias, stored_as="q_proj")
        mixed = self.call("PagedAttention", fused, *self._rotary, shape=("sequence", queries))
        return self._linear("o_proj", mixed, decoder.hidden, bias=decoder.output_bias)

    def _latent_attention(self, x: str, latent: LatentAttention) -> str:
        """It never expands the cache. It multiplies queries and results by its own copy of kv_b_proj instead."""
        heads, rotary = self._share(self.decoder.heads), self.decoder.rotary_width
        source = self._linear("q_a_proj", x, latent.query_rank) if latent.query_rank else x
        query = self._linear(
            "q_b_proj" if latent.query_rank else "q_proj", source, heads * (latent.plain_width + rotary)
        )
        compressed = self._linear("kv_a_proj_with_mqa", x, latent.rank + rotary)
        shape = (heads * (latent.plain_width + latent.value_width), latent.rank)
        weights = self._weight("kv_b_proj.weight", shape), self.parameter("absorbed", shape, buffer=True)
        mixed = self.call(
            "PagedAttention", query, compressed, *weights, *self._rotary, shape=("sequence", heads * latent.value_width)
        )
        return self._linear("o_proj", mixed, self.decoder.hidden)

    def _linear_attention(self, x: str, linear: LinearAttention) -> str:
        channels, heads = self._share(linear.channels), self._share(linear.heads)
        fused = self._linear("in_proj_qkvz", x, channels + heads * linear.width, stored_as="in_proj_qkv")
        rates = self._linear("in_proj_ba", x, 2 * heads, stored_as="in_proj_b")
        weights = (
            self.parameter("conv1d.weight", (channels, 1, linear.kernel)),
            self.parameter("A_log", (heads,), FLOAT32),
        )
        mixed = self.call("FusedKernel", fused, rates, *weights, shape=("sequence", heads * linear.width))
        return self._linear("out_proj", mixed, self.decoder.hidden)

    def _mlp(self, x: str, width: int) -> str:
        fused = self._linear("gate_up_proj", x, 2 * self._share(width), stored_as="gate_proj")
        gated = self.call("SiluAndMul", fused, shape=("sequence", self._share(width)))
        return self._linear("down_proj", gated, self.decoder.hidden)

    def _mixture(self, x: str, experts: Experts) -> str:
        hidden, inner, shared = self.decoder.hidden, self._share(experts.width), NUMBER
        if self.quantisation and self.quantisation.format == "mxfp4":
            hidden, inner = round_up(hidden, _MXFP4_HIDDEN), round_up(inner, _MXFP4_INNER)
        if experts.shared_width:
            with self.module("shared_experts" if experts.style == "deepseek" else "shared_expert"):
                shared = self._mlp(x, experts.shared_width)
        weights = [self.parameter("gate.weight", (experts.total, self.decoder.hidden))]
        for name, shape in ("w13", (2 * inner, hidden)), ("w2", (hidden, inner)):
            weights.append(self._weight(f"experts.{name}_weight", (experts.total, *shape), of_experts=True))
            if experts.style == "gpt-oss":
                weights.append(self.parameter(f"experts.{name}_bias", (experts.total, shape[0]), FLOAT32))
        return self.call("FusedMoE", x, shared, *weights)

    def _linear(self, name: str, x: str, width: int, *, bias: bool = False, stored_as: str = "") -> str:
        weight = self._weight(f"{name}.weight", (width, self.width(x)), stored_as=stored_as)
        with self.module(name):
            offset = self.parameter("bias", (width,)) if bias else NUMBER
            return self.call("Linear", x, weight, offset, shape=("sequence", width), outputs_axis=0, own_kernel=True)

    def _weight(self, name: str, shape: tuple[int, ...], *, stored_as: str = "", of_experts: bool = False) -> str:
        """`stored_as` is the first of the checkpoint's modules that are fused into it."""
        path, how = self.parameter(name, shape), self.quantisation
        if (
            how
            and (how.experts if of_experts else how.linears)
            and not how.skips(self.path(stored_as or name.rpartition(".")[0]))
        ):
            self.state_dict[path] = replace(self.state_dict[path], quantised=how.format, block=how.block)
        return path

    def _norm(self, name: str, x: str) -> str:
        with self.module(name):
            return self.call("FusedAddRMSNorm", x, self.parameter("weight", (self.decoder.hidden,)))

    def _share(self, extent: int) -> int:
        """What there are fewer of than GPUs, such as KV heads, is repeated."""
        return -(-extent // self.gpus)
