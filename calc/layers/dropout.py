"""An export in evaluation mode has no dropout. Training keeps a mask for each, and often one more activation."""

from calc.layers.attention import spelt_out_attentions
from calc.layers.network import CONVOLUTIONS, VIEWS, Layer, Network
from calc.notes import Note


def restore_dropout(network: Network, asked: bool | None) -> None:
    if written := network.of_kind("Dropout"):
        if asked is False:
            network.rewrite({layer: [] for layer in written}, {layer.output: layer.inputs[0] for layer in written})
        return
    sites = _transformer_sites(network) or (_classifier_sites(network) if asked is not False else [])
    if not sites:
        return
    used = _is_customary(network) if asked is None else asked
    if used:
        network.append({layer: [_dropout_after(network, layer)] for layer in sites})
        for layer in network.of_kind("Attention"):
            layer.attributes = {**layer.attributes, "dropout": True}
    elif asked is None:
        network.doubts["dropout"] = True
    text = f"dropout at {len(sites)} places" if used else "no dropout"
    if asked is None:
        text = f"The export shows no dropout. Training is assumed to use {text}, as is usual for this kind of model."
    else:
        text = f"As asked, training uses {text}."
    network.notes.append(Note(text, guess=asked is None, setting="dropout"))


def _is_customary(network: Network) -> bool:
    """Text models trained with dropout until rotary positions came; vision transformers drop whole paths instead."""
    if not _has_attention(network):
        return True
    return _reads_tokens(network) and not network.of_kind("Neg", "RotaryEmbedding")


def _reads_tokens(network: Network) -> bool:
    return any(network.source(layer.inputs[1]) in network.graph.inputs for layer in network.of_kind("Embedding"))


def _has_attention(network: Network) -> bool:
    return bool(network.of_kind("Attention") or spelt_out_attentions(network))


def _transformer_sites(network: Network) -> list[Layer]:
    """On the attention's probabilities, on each branch before it joins the residual stream, and on the embeddings."""
    if not _has_attention(network):
        return []
    sites = [attention.softmax for attention in spelt_out_attentions(network)]
    streams = []
    for add in network.of_kind("Add"):
        branches = [name for name in add.inputs if network.producer(network.source(name), "Linear")]
        if branches and all(map(network.producer, add.inputs)) and network.only_consumer(branches[-1]):
            sites += filter(None, [network.producer(branches[-1])])
            streams += [name for name in add.inputs if name != branches[-1]]
    sites += filter(None, map(network.producer, streams[:1]))
    return [layer for layer in dict.fromkeys(sites) if layer.kind not in VIEWS or len(layer.outputs) == 1]


def _classifier_sites(network: Network) -> list[Layer]:
    """Between the wide Linear layers that end a convolutional network."""
    if not network.of_kind(*CONVOLUTIONS):
        return []
    return [
        layer
        for layer in network.of_kind("Relu")
        if network.producer(layer.inputs[0], "Linear") and network.only_consumer(layer.output, "Linear")
    ]


def _dropout_after(network: Network, layer: Layer) -> Layer:
    scope = layer.scope[:-1] if layer.kind not in ("Add", "Softmax") else layer.scope
    return Layer(
        f"{layer.name}/Dropout", "Dropout", (layer.output,), (network.variant(layer.output, "dropped"),), scope
    )
