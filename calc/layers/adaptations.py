"""The user's changes to the model: cut it, freeze it, add LoRA, quantise it, keep a KV cache."""

from dataclasses import replace

from calc.errors import Error
from calc.layers.attention import before_repetition, spelt_out_attentions
from calc.layers.naming import last_named
from calc.layers.network import NUMBER, Layer, Network
from calc.notes import Note
from calc.text import counted


def cut_after(network: Network, name: str) -> None:
    network.outputs = tuple(filter(None, network.layers[_position(network, name, "cut")].outputs))
    network.prune()


def freeze_through(network: Network, name: str) -> None:
    _freeze(network, network.layers[: _position(network, name, "freeze") + 1])


def add_lora(network: Network, rank: int) -> None:
    """As PEFT does for "all-linear": beside every Linear but the output layer. All else is frozen."""
    targets = [layer for layer in _inner_linears(network, "LoRA adapts") if network.stored[layer.inputs[1]].trainable]
    _freeze(network, network.layers)
    adapters: dict[str, tuple[str, str]] = {}
    additions = {}
    for layer in targets:
        weight, axis = network.stored[layer.inputs[1]], layer.attributes["outputs_axis"]
        if weight.name not in adapters:
            shapes = {"lora_A": (rank, weight.shape[1 - axis]), "lora_B": (weight.shape[axis], rank)}
            down, up = (
                network.store(f"{layer.module or layer.name}.{part}.weight", shape, weight.dtype)
                for part, shape in shapes.items()
            )
            adapters[weight.name] = down, up
        additions[layer] = _adapter(network, layer, *adapters[weight.name])
    network.append(additions)
    network.notes.append(
        Note(f"LoRA of rank {rank} trains beside {counted(len(adapters), 'Linear layer')}. All else is frozen.")
    )


def quantise(network: Network, width: str) -> None:
    """As bitsandbytes does: every Linear but the output layer."""
    for layer in _inner_linears(network, "Quantisation shrinks"):
        network.stored[layer.inputs[1]] = replace(network.stored[layer.inputs[1]], frozen=True, quantised=width)
    text = f"Linear weights but the last are {width}, laid out as bitsandbytes does. No measurement backs this."
    network.notes.append(Note(text, guess=True))


def keep_cache(network: Network) -> None:
    if network.graph.cache_inputs:
        raise Error("This model has KV-cache inputs already. Leave kv_cache out, and set context instead.")
    sites = {layer: layer.inputs[1:3] for layer in network.of_kind("Attention")}
    for attention in spelt_out_attentions(network):
        key = network.source(attention.scores.inputs[1], through=frozenset({"Transpose", "Mul"}))
        sites[attention.mix] = (key, attention.mix.inputs[1])
    if not sites:
        raise Error("This model has no attention, so it has no keys and values to keep. Leave kv_cache out.")
    replacements = {}
    for layer, operands in sites.items():
        kept = tuple(before_repetition(network, tensor) for tensor in operands)
        copies = tuple(network.variant(tensor, f"cached by {layer.name}") for tensor in kept)
        replacements[layer] = [Layer(f"{layer.name}/Cache", "Cache", kept, copies, layer.scope), layer]
        network.outputs += copies
    network.rewrite(replacements)


def _position(network: Network, name: str, setting: str) -> int:
    return last_named([(layer.name, layer.scope, layer.outputs) for layer in network.layers], name, setting)


def _freeze(network: Network, layers: list[Layer]) -> None:
    for name in {name for layer in layers for name in layer.inputs} & network.stored.keys():
        network.stored[name] = replace(network.stored[name], frozen=True)


def _inner_linears(network: Network, what: str) -> list[Layer]:
    linears = network.of_kind("Linear")[:-1]
    if not linears:
        raise Error(
            f"{what} the Linear layers before the output layer, and this model has no unquantised ones. Leave it out."
        )
    return linears


def _adapter(network: Network, base: Layer, down: str, up: str) -> list[Layer]:
    """result + B(A(x)) * scale"""
    low, high, scaled, total = (network.variant(base.output, part) for part in ("A", "B", "scaled", "adapted"))
    linear = {"outputs_axis": 0}
    return [
        Layer(f"{base.name}/lora_A", "Linear", (base.inputs[0], down), (low,), base.scope, linear),
        Layer(f"{base.name}/lora_B", "Linear", (low, up), (high,), base.scope, linear),
        Layer(f"{base.name}/lora_scale", "Mul", (high, NUMBER), (scaled,), base.scope),
        Layer(f"{base.name}/lora_add", "Add", (base.output, scaled), (total,), base.scope),
    ]
