"""A language model, known without its weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import prod

from calc.core.dtypes import INT64
from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.core.text import in_a_row
from calc.network.builder import draft_of, shapes_of, sizes_asked
from calc.network.draft import Draft
from calc.network.layers import ParameterOrBuffer
from calc.network.model import Model
from calc.network.shapes import Input, Shapes, Sizes
from calc.scenario import Scenario
from calc.sources.transformers.causal_lm import GENERATING, TASKS, causal_lm
from calc.sources.transformers.checkpoint import Checkpoint
from calc.sources.transformers.families import decoder_of
from calc.sources.transformers.names import canonical
from calc.sources.transformers.quantisation import Kind, Quantisation, Scheme, quantisation_of
from calc.sources.transformers.writer import Variant, Writer

_USUAL_SEQUENCE = 1024
_ROUTING = Note(
    "Tokens are taken to spread evenly over the experts. "
    "A skew needs no more memory, since one grouped product serves them all."
)


class LanguageModel(Model):
    from_config = has_heads = True

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        super().__init__(name, (Input("input_ids", INT64, ("batch", "sequence")),))
        self.model_type = checkpoint.config.text("model_type")
        self.decoder = decoder_of(checkpoint.config, checkpoint.float_type)
        self.positions = self.decoder.max_position_embeddings
        self.quantisation = quantisation_of(checkpoint)
        self._nets: Memo[Writer] = Memo(8)

    @property
    def default_sizes(self) -> Sizes:
        return Sizes(batch=1, sequence=min(_USUAL_SEQUENCE, self.decoder.max_position_embeddings), context=0)

    @property
    def takes_images(self) -> bool:
        return self.decoder.tower is not None

    @cached_property
    def whole(self) -> Writer:
        """With every weight of the checkpoint, its towers' too."""
        return self._net(self.variant(Scenario())._replace(towers=True))

    @cached_property
    def parameters(self) -> int:
        return sum(prod(each.shape) for each in self.whole.state_dict.values())

    @cached_property
    def matrices(self) -> Mapping[str, Kind]:
        """The weights that can be quantised."""
        net, kinds = self.whole, dict[str, Kind]()
        for layer in net.layers:
            if layer.kind == "Linear" and "router" not in layer.module and "_gate" not in layer.module:
                kinds[layer.inputs[1]] = "linear"
            elif layer.kind.endswith("Experts"):
                kinds |= {name: "experts" for name in layer.inputs if name in net.state_dict and "bias" not in name}
        kinds |= dict.fromkeys(net.idle_linears, "tower")
        del kinds[net.head]
        return kinds if self.decoder.tied else kinds | {net.head: "head"}

    def schemes(self, quantisation: Quantisation) -> Mapping[str, Scheme]:
        """Of the weights that are quantised, by their canonical names."""

        def each() -> dict[str, Scheme]:
            found = (
                (name, quantisation.scheme(name.removesuffix(".weight"), kind, prod(self.whole.state_dict[name].shape)))
                for name, kind in self.matrices.items()
            )
            return {canonical(name): scheme for name, scheme in found if scheme}

        known: Mapping[str, Scheme] = self.simulated.get(quantisation, each)
        return known

    def storage_note(self) -> Note:
        assert self.quantisation
        formats = in_a_row(sorted({each.format for each in self.schemes(self.quantisation).values()}) or ["16 bits"])
        source = "its tensors' headers" if self.quantisation.stored else "its config alone"
        return Note(f"The checkpoint is stored by {self.quantisation.method} as {formats}, going by {source}.")

    def shapes(self, scenario: Scenario) -> Shapes:
        variant, stored = self.variant(scenario), self.quantisation
        if stored and scenario.training and not (scenario.lora or variant.dequantised):
            raise Error(
                "This checkpoint is quantised, so its weights don't train. Add lora, or give the unquantised model."
            )
        if variant.task not in TASKS or (
            variant.task not in GENERATING and (scenario.generate or scenario.loop == "sft")
        ):
            known = TASKS if variant.task not in TASKS else GENERATING
            raise Error(
                f"This job can't run {self.name} with a head for {variant.task}. Set task to {' or '.join(known)}."
            )
        sizes, notes = self._sizes(scenario)
        if sizes.context and not variant.cache:
            raise Error(
                "context is what a KV cache holds, and this job keeps none. Set sequence for a sample's length."
            )
        length = (sizes.context or 0) + (sizes.sequence or 0) + (scenario.generate or 0)
        if length > (most := self.decoder.max_position_embeddings):
            text = f"{length:,} tokens are more than the {most:,} that the model was made for."
            notes += (Note(f"{text} It runs, but it may write nonsense.", setting="sequence"),)
        return shapes_of(self._net(variant), sizes, notes, variant)

    def draft(self, shapes: Shapes, scenario: Scenario, worst_case: bool) -> Draft:
        net = self._net(variant := self.variant(scenario))
        draft = draft_of(net, shapes, worst_case)
        draft.pretrained, draft.idle_linears = True, tuple(net.idle_linears)
        draft.notes += self._notes(scenario, variant)
        if self.quantisation:
            self._load_quantised(draft, self.quantisation, variant)
        return draft

    def _sizes(self, scenario: Scenario) -> tuple[Sizes, tuple[Note, ...]]:
        if not (scenario.image and (tower := self.decoder.tower)):
            return sizes_asked(self, scenario)
        if len(scenario.image) != 2:
            raise Error("Videos are not simulated. Give image as height by width.")
        sizes, notes = sizes_asked(self, replace(scenario, image=None))
        tokens = tower.patches(scenario.image) // tower.merged
        sequence = sizes.sequence if sizes.context else max(sizes.sequence or 0, tokens)
        text = f"Each sample has one image, which is {tokens:,} of its {sequence:,} tokens."
        return replace(sizes, image=scenario.image, sequence=sequence), (*notes, Note(text, setting="image"))

    def _net(self, variant: Variant) -> Writer:
        return self._nets.get(variant._replace(dequantised=False), lambda: causal_lm(self.decoder, variant))

    def variant(self, scenario: Scenario) -> Variant:
        decoder, method = self.decoder, self.quantisation and self.quantisation.method
        image = bool(scenario.image and decoder.tower)
        return Variant(
            cache=not scenario.training and scenario.kv_cache is not False,
            eager=scenario.attention == "eager" if scenario.attention else decoder.eager_only,
            padding=scenario.padding,
            own_positions=bool(scenario.generate),
            last_logits=bool(decoder.sharing_layers and (scenario.generate or scenario.last_logits)),
            tied=decoder.tied if scenario.tied_embeddings is None else scenario.tied_embeddings,
            dropout=decoder.attention_dropout if scenario.dropout is None else scenario.dropout,
            towers=decoder.loads_tower or image or scenario.loop == "sft" or scenario.task == "image-text-to-text",
            image=image,
            task=scenario.task or GENERATING[0],
            dequantised=(method == "mxfp4" and scenario.training) or (method == "fp8" and scenario.loop == "sft"),
        )

    def _notes(self, scenario: Scenario, variant: Variant) -> list[Note]:
        decoder = self.decoder
        notes = [
            Note(f"Setting {name} overrules the config.", setting=name)
            for name in ("tied_embeddings", "dropout")
            if getattr(scenario, name)
        ]
        if decoder.eager_only and scenario.attention == "fused":
            text = "PyTorch's fused attention can't run this model. These are guesses for the flash-attn package."
            notes.append(Note(text, guess=True, setting="attention"))
        elif decoder.eager_only or scenario.attention:
            text = f"Attention is {scenario.attention or 'eager, as transformers runs this model'}."
            notes.append(Note(text, setting="attention"))
        if scenario.padding:
            notes.append(Note("Batches hold padding, so attention takes a mask.", setting="padding"))
        if decoder.experts and decoder.experts.style != "llama4":
            notes.append(_ROUTING)
        if decoder.linear:
            layers, package = ("Mamba", "mamba-ssm") if decoder.linear.mamba_chunk else ("Linear attention", "fla")
            notes.append(Note(f"{layers} runs as transformers' own code. The {package} package's kernels need less."))
        if decoder.tower and not variant.image:
            notes.append(Note("The samples are text alone. To give each an image, set its size.", setting="image"))
        return notes

    def _load_quantised(self, draft: Draft, stored: Quantisation, variant: Variant) -> None:
        """As transformers' quantizers do. What depends on the card is left to `runtimes.pytorch.pretrained`."""
        if stored.method == "modelopt":
            raise Error("transformers can't load ModelOpt's checkpoints. Set loop to vllm, or give the original model.")
        if variant.dequantised:
            draft.notes.append(Note(f"To train, the checkpoint's {stored.method} weights are expanded as they load."))
            return
        without_triton = "MXFP4 weights being expanded, as they are without Triton's kernels"
        if stored.method == "mxfp4" and draft.assumptions.in_worst_case(without_triton):
            return
        schemes, expands = self.schemes(stored), stored.method == "compressed-tensors"
        for name, weight in draft.state_dict.items():
            if scheme := schemes.get(canonical(name)):
                draft.state_dict[name] = replace(stored_as(weight, scheme), expands=expands)
        draft.prequantised = stored.method
        draft.notes.append(self.storage_note())
        if expands:
            draft.notes.append(Note("transformers decompresses the weights in the first pass. vLLM keeps them packed."))
        elif stored.method != "bitsandbytes":
            draft.notes.append(Note("What its kernels need beside the weights is a guess.", guess=True))


def stored_as(weight: ParameterOrBuffer, scheme: Scheme) -> ParameterOrBuffer:
    return replace(
        weight, quantised=scheme.format, block=prod(scheme.tile), stored_bits=scheme.stored_bits, frozen=True
    )
