"""The user's changes to the model: cut it, freeze it, add LoRA, quantise it, keep a KV cache."""

from dataclasses import replace

from calc.dtypes import FLOAT32
from calc.errors import Error
from calc.network.attention import before_repetition, spelt_out_attentions
from calc.network.draft import Draft
from calc.network.layers import NUMBER, Layer
from calc.network.naming import last_named
from calc.notes import Note
from calc.text import counted


def cut_after(network: Draft, name: str) -> None:
    network.outputs = tuple(filter(None, network.layers[_position(network, name, "cut")].outputs))
    network.prune()


def freeze_through(network: Draft, name: str) -> None:
    layers = network.layers[: _position(network, name, "freeze") + 1]
    network.freeze(tensor for layer in layers for tensor in layer.inputs)


def add_lora(network: Draft, rank: int) -> None:
    """As PEFT does for "all-linear": in float32, beside every nn.Linear but the output layer. All else is frozen."""
    targets = [layer for layer in _inner_linears(network, "LoRA adapts") if network.stored[layer.inputs[1]].trainable]
    network.freeze(network.stored)
    adapters: dict[str, tuple[str, str]] = {}
    additions = {}
    for layer in targets:
        weight, axis = network.stored[layer.inputs[1]], layer.attributes["outputs_axis"]
        if weight.name not in adapters:
            shapes = {"lora_A": (rank, weight.shape[1 - axis]), "lora_B": (weight.shape[axis], rank)}
            down, up = (
                network.store(f"{layer.module or layer.name}.{part}.weight", shape, FLOAT32)
                for part, shape in shapes.items()
            )
            network.stored |= {name: replace(network.stored[name], keeps_type=True) for name in (down, up)}
            adapters[weight.name] = down, up
        additions[layer] = _adapter(network, layer, *adapters[weight.name])
    network.append(additions)
    network.notes.append(
        Note(f"LoRA of rank {rank} trains beside {counted(len(adapters), 'Linear layer')}. All else is frozen.")
    )


def quantise(network: Draft, width: str) -> None:
    """As bitsandbytes does: every Linear but the output layer."""
    for layer in _inner_linears(network, "Quantisation shrinks"):
        network.stored[layer.inputs[1]] = replace(network.stored[layer.inputs[1]], frozen=True, quantised=width)
    text = f"Linear weights but the last are {width}, laid out as bitsandbytes does. No measurement backs this."
    network.notes.append(Note(text, guess=True))


def keep_cache(network: Draft, asked: bool | None) -> None:
    """transformers keeps a decoder's keys and values unless it is told not to, which its export doesn't show."""
    if asked and network.shapes.cache_inputs:
        raise Error("This model has KV-cache inputs already. Leave kv_cache out, and set context instead.")
    if asked is False or network.shapes.cache_inputs or (network.shapes.cache_outputs and not asked):
        return
    sites = {layer: layer.inputs[1:3] for layer in network.of_kind("Attention")}
    for attention in spelt_out_attentions(network):
        key = network.source(attention.scores.inputs[1], through=frozenset({"Transpose", "Mul"}))
        sites[attention.mix] = (key, attention.mix.inputs[1])
    if asked and not sites:
        raise Error("This model has no attention, so it has no keys and values to keep. Leave kv_cache out.")
    if not asked:
        if not (sites and network.is_decoder):
            return
        text = "No KV cache is kept, as in the file. transformers keeps one unless it is given use_cache=False."
        network.notes.append(Note(text, guess=True, setting="kv_cache"))
        if not network.doubts.suppose("a KV cache"):
            return
    replacements = {}
    for layer, operands in sites.items():
        kept = tuple(before_repetition(network, tensor) for tensor in operands)
        copies = tuple(network.variant(tensor, f"cached by {layer.name}") for tensor in kept)
        replacements[layer] = [Layer(f"{layer.name}/Cache", "Cache", kept, copies, layer.scope), layer]
        network.outputs += copies
    network.rewrite(replacements)


def _position(network: Draft, name: str, setting: str) -> int:
    return last_named([(layer.name, layer.scope, layer.outputs) for layer in network.layers], name, setting)


def _inner_linears(network: Draft, what: str) -> list[Layer]:
    """Libraries replace nn.Linear modules. nn.MultiheadAttention calls none: it multiplies by its weights itself."""
    attending = {layer.module for layer in network.of_kind("Attention", "Softmax") if layer.scope}
    linears = [layer for layer in network.of_kind("Linear")[:-1] if layer.module not in attending]
    if not linears:
        raise Error(
            f"{what} the Linear layers before the output layer, and this model has no unquantised ones. Leave it out."
        )
    return linears


def _adapter(network: Draft, base: Layer, down: str, up: str) -> list[Layer]:
    """(result + B(A(x.float())) * scale).to(result.dtype)"""
    parts = ("A's input", "A", "B", "scaled", "summed", "adapted")
    wide, low, high, scaled, total, adapted = (network.variant(base.output, part) for part in parts)
    linear = {"outputs_axis": 0}
    return [
        Layer(f"{base.name}/lora_upcast", "Upcast", base.inputs[:1], (wide,), base.scope),
        Layer(f"{base.name}/lora_A", "Linear", (wide, down), (low,), base.scope, linear),
        Layer(f"{base.name}/lora_B", "Linear", (low, up), (high,), base.scope, linear),
        Layer(f"{base.name}/lora_scale", "Mul", (high, NUMBER), (scaled,), base.scope),
        Layer(f"{base.name}/lora_add", "Add", (base.output, scaled), (total,), base.scope),
        Layer(f"{base.name}/lora_downcast", "ToLinearType", (total,), (adapted,), base.scope),
    ]
