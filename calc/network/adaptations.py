"""The user's changes to the model: cut it, freeze it, quantise it, keep a KV cache or only the last logits."""

from dataclasses import replace

from calc.core.errors import Error
from calc.core.notes import Note
from calc.network.attention import before_repetition, spelt_out_attentions
from calc.network.draft import Draft
from calc.network.layers import OWN_LOSS, Layer
from calc.network.naming import last_named

_AFTER_LOGITS = frozenset({"Div", "Tanh", "Mul", "Add", "Cast", "Upcast"})  # soft-capping, a bias, a cast


def cut_after(network: Draft, name: str) -> None:
    network.outputs = tuple(filter(None, network.layers[_position(network, name, "cut")].outputs))
    network.prune()


def freeze_through(network: Draft, name: str) -> None:
    layers = network.layers[: _position(network, name, "freeze") + 1]
    network.freeze(tensor for layer in layers for tensor in layer.inputs)


def quantise(network: Draft, width: str) -> None:
    """As bitsandbytes does: every Linear but the output layer."""
    if network.prequantised:
        network.notes.append(
            Note("The checkpoint is quantised already, so quantize changes nothing.", setting="quantize")
        )
        return
    for name in (*(layer.inputs[1] for layer in inner_linears(network, "Quantisation shrinks")), *network.idle_linears):
        network.state_dict[name] = replace(network.state_dict[name], frozen=True, quantised=width)
    text = f"Linear weights but the last are {width}, laid out as bitsandbytes does."
    if network.of_kind("Experts"):
        text += " Experts are no Linear layers, and stay as they are."
    network.notes.append(Note(f"{text} No measurement backs this.", guess=True) if width == "int8" else Note(text))


def keep_last_logits(network: Draft) -> None:
    """The output layer runs on the last position alone, as with transformers' `logits_to_keep=1`."""
    linears = network.of_kind("Linear")
    reached = network.downstream(linears[-1].output.__eq__) if linears else set()
    kinds = {layer.kind for layer in network.layers if not reached.isdisjoint(layer.inputs)}
    if not linears or len(network.shape(linears[-1].output)) != 3 or not kinds <= _AFTER_LOGITS:
        raise Error("This model does not end in a Linear layer with logits for each token. Leave last_logits out.")
    head = linears[-1]
    last = network.variant(head.inputs[0], "last position")
    select = Layer(f"{head.name}/LastPosition", "LastPosition", head.inputs[:1], (last,), head.scope)
    network.rewrite({head: [select, replace(head, inputs=(last, *head.inputs[1:]))]})


def fuse_head_and_loss(network: Draft) -> None:
    """As TRL does: the output layer and the loss run together, on a tile of the logits at a time."""
    head = network.of_kind("Linear")[-1]
    loss = network.variant(head.output, "loss")
    network.layers.append(Layer(f"{head.name}/loss", "ChunkedCrossEntropy", head.inputs[:2], (loss,), head.scope))
    network.outputs, network.loss = (loss,), OWN_LOSS
    network.prune()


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
        if not network.assumptions.in_worst_case("a KV cache"):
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


def inner_linears(network: Draft, what: str) -> list[Layer]:
    """Libraries replace nn.Linear modules. nn.MultiheadAttention calls none: it multiplies by its weights itself."""
    attending = {layer.module for layer in network.of_kind("Attention", "Softmax") if layer.scope}
    linears = [layer for layer in network.of_kind("Linear")[:-1] if layer.module not in attending]
    if not linears:
        raise Error(
            f"{what} the Linear layers before the output layer, and this model has no unquantised ones. Leave it out."
        )
    return linears
