"""A language model, known by its config alone."""

from dataclasses import replace
from functools import cached_property
from math import prod

from calc.core.dtypes import INT64
from calc.core.errors import Error
from calc.core.memo import Memo
from calc.core.notes import Note
from calc.network.builder import Builder, draft_of, shapes_of, sizes_asked
from calc.network.draft import Draft
from calc.network.model import Model
from calc.network.shapes import Input, Shapes, Sizes
from calc.scenario import Scenario
from calc.sources.transformers.causal_lm import causal_lm
from calc.sources.transformers.config import Config
from calc.sources.transformers.decoder import Quantisation
from calc.sources.transformers.families import decoder_of
from calc.sources.transformers.writer import Variant

_USUAL_SEQUENCE = 1024
_ROUTING = Note(
    "Tokens are taken to spread evenly over the experts. "
    "A skew needs no more memory, since one grouped product serves them all."
)


class LanguageModel(Model):
    from_config = True

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, (Input("input_ids", INT64, ("batch", "sequence")),))
        self.decoder = decoder_of(config)
        self._nets: Memo[Builder] = Memo(8)

    @property
    def default_sizes(self) -> Sizes:
        return Sizes(batch=1, sequence=min(_USUAL_SEQUENCE, self.decoder.max_position_embeddings), context=0)

    @cached_property
    def parameters(self) -> int:
        return sum(prod(each.shape) for each in self._net(self._variant(Scenario(mode="train"))).state_dict.values())

    def shapes(self, scenario: Scenario) -> Shapes:
        stored = self.decoder.quantisation
        if stored and stored.linears and scenario.training and not scenario.lora:
            raise Error(
                "This checkpoint is quantised, so its weights don't train. Add lora, or give the unquantised model."
            )
        variant = self._variant(scenario)
        sizes, notes = sizes_asked(self, scenario)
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
        decoder, draft = self.decoder, draft_of(self._net(self._variant(scenario)), shapes, worst_case)
        draft.pretrained = True
        draft.idle_linears = tuple(each.name for each in decoder.tower if each.linear and decoder.loads_tower)
        draft.notes += self._notes(scenario)
        if decoder.quantisation and self._stays_quantised(draft, decoder.quantisation, scenario):
            _quantise_as_stored(draft, decoder.quantisation)
        return draft

    def _net(self, variant: Variant) -> Builder:
        return self._nets.get(variant, lambda: causal_lm(self.decoder, variant))

    def _variant(self, scenario: Scenario) -> Variant:
        decoder = self.decoder
        return Variant(
            cache=not scenario.training and scenario.kv_cache is not False,
            eager=scenario.attention == "eager" if scenario.attention else decoder.eager_only,
            padding=scenario.padding,
            own_positions=bool(scenario.generate),
            tied=decoder.tied if scenario.tied_embeddings is None else scenario.tied_embeddings,
            dropout=decoder.attention_dropout if scenario.dropout is None else scenario.dropout,
        )

    def _notes(self, scenario: Scenario) -> list[Note]:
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
            notes.append(
                Note(
                    f"Attention is {scenario.attention or 'eager, as transformers runs this model'}.",
                    setting="attention",
                )
            )
        if scenario.padding:
            notes.append(Note("Batches hold padding, so attention takes a mask.", setting="padding"))
        if decoder.experts:
            notes.append(_ROUTING)
        if decoder.linear:
            notes.append(Note("Linear attention runs as transformers' own code. flash-linear-attention needs less."))
        if decoder.tower and decoder.loads_tower:
            notes.append(Note("The vision tower's weights are loaded, but no images are counted."))
        return notes

    @staticmethod
    def _stays_quantised(draft: Draft, stored: Quantisation, scenario: Scenario) -> bool:
        if stored.format != "mxfp4":
            return True
        if scenario.training:
            draft.notes.append(
                Note("MXFP4 weights don't train, so they are expanded, as by Mxfp4Config(dequantize=True).")
            )
            return False
        return not draft.assumptions.in_worst_case("MXFP4 weights being expanded, as they are without Triton's kernels")


def _quantise_as_stored(draft: Draft, stored: Quantisation) -> None:
    names = [layer.inputs[1] for layer in draft.of_kind("Linear")[:-1] if stored.linears]
    names += (name for layer in draft.of_kind("Experts") if stored.experts for name in layer.inputs[3::2])
    names += draft.idle_linears if stored.tower else ()
    for name in names:
        if not stored.skips(name.rpartition(".")[0]):
            draft.state_dict[name] = replace(
                draft.state_dict[name], quantised=stored.format, block=stored.block, frozen=True
            )
    draft.prequantised = True
    text = f"The checkpoint is stored as {stored.format}."
    by_bitsandbytes = not stored.experts
    draft.notes.append(
        Note(text if by_bitsandbytes else f"{text} What its kernels need beside that is a guess.", not by_bitsandbytes)
    )
