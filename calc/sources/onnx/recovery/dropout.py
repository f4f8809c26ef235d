"""An export in evaluation mode has no dropout. Training keeps a mask for each, and often one more activation."""

from math import prod

from calc.core.notes import Note
from calc.core.text import counted
from calc.network.attention import SpeltOut, spelt_out_attentions
from calc.network.layers import CONVOLUTIONS, VIEWS, Layer
from calc.network.patterns import find
from calc.sources.onnx.recovery.copies import packed_projections
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.tying import reads_tokens, table_and_head


def restore_dropout(network: Export, asked: bool | None) -> None:
    if written := network.of_kind("Dropout"):
        if asked is False:
            network.rewrite({layer: [] for layer in written}, {layer.output: layer.inputs[0] for layer in written})
        return
    spelt_out = spelt_out_attentions(network)
    attends = bool(spelt_out or network.of_kind("Attention"))
    in_blocks, in_head = _transformer_sites(network, spelt_out) if attends else [], _classifier_sites(network, attends)
    if not in_blocks and not in_head:
        return
    sites = [] if asked is False else in_head
    if asked or (
        asked is None and in_blocks and (_is_customary(network) or network.assumptions.in_worst_case("dropout"))
    ):
        sites = list(dict.fromkeys(sites + in_blocks))
        for layer in network.of_kind("Attention"):
            layer.attributes = {**layer.attributes, "dropout": True}
    network.append({layer: [_dropout_after(network, layer)] for layer in sites})
    text = f"dropout at {counted(len(sites), 'place')}" if sites else "no dropout"
    if asked is None:
        text = f"The export shows no dropout. Training is assumed to use {text}, as is usual for this kind of model."
    else:
        text = f"As asked, training uses {text}."
    network.notes.append(Note(text, guess=asked is None, setting="dropout"))


def _is_customary(network: Export) -> bool:
    """Text models trained with dropout until large decoders gave up learnt positions, and dropout along with them.

    Vision transformers drop whole paths instead, which keeps next to nothing, and image-text models nothing.
    """
    if _normalises_after_sums(network):
        return True
    if network.graph.sizes.image:
        return False
    if any(packed_projections(network)):
        return True  # nn.Transformer's default
    learnt_positions = len({layer.inputs[0] for layer in network.of_kind("Embedding")}) > 1
    rotary = network.of_kind("RotaryEmbedding") or any(find(network, "Concat(Neg(second_half), first_half)"))
    original_design = bool(network.of_kind("Relu"))
    return reads_tokens(network) and not rotary and (learnt_positions or original_design or not table_and_head(network))


def _normalises_after_sums(network: Export) -> bool:
    """The first Transformer's design, kept by BERT, DETR and wav2vec 2.0 along with its dropout."""
    norms = network.of_kind("LayerNormalization")
    on_stream = [
        norm for norm in norms if network.producer(norm.inputs[0], "Add") and network.only_consumer(norm.inputs[0])
    ]
    return 2 * sum(len(network.consumers(norm.output)) > 1 for norm in on_stream) > len(norms)


def _transformer_sites(network: Export, spelt_out: list[SpeltOut]) -> list[Layer]:
    """On the attention's probabilities, on each branch before it joins the residual stream, and on the embeddings."""
    sites = [network.only_consumer(each.softmax.output, "Downcast") or each.softmax for each in spelt_out]
    streams = []
    for add in network.of_kind("Add"):
        branches = [name for name in add.inputs if network.producer(network.source(name), "Linear")]
        if branches and all(map(network.producer, add.inputs)) and network.only_consumer(branches[-1]):
            sites += filter(None, [network.producer(branches[-1])])
            streams += [name for name in add.inputs if name != branches[-1]]
    sites += filter(None, map(network.producer, streams[:1]))
    # nn.Transformer and T5 keep the first Transformer's dropout inside the feed-forward part too.
    if any(packed_projections(network)) or not any(layer.inputs[2] for layer in network.of_kind("Linear")[:-1]):
        sites += _between_linears(network, "Relu", "Gelu")
    return [layer for layer in dict.fromkeys(sites) if layer.kind not in VIEWS or len(layer.outputs) == 1]


def _classifier_sites(network: Export, attends: bool) -> list[Layer]:
    """Between the Linear layers that end a convolutional network, or before a 1×1 classifier on coarse features."""
    convolutions = network.of_kind(*CONVOLUTIONS)
    if not convolutions:
        return []
    first, last = convolutions[0], convolutions[-1]
    classifies = set(network.shape(last.inputs[1])[2:]) == {1} and network.of_kind("Linear", *CONVOLUTIONS)[-1] is last
    coarse = 1 < prod(network.shape(last.output)[2:]) < prod(network.shape(first.inputs[0])[2:])
    features = network.producer(last.inputs[0], "Relu", "Concat")
    if classifies and coarse and features and len(network.outputs) == 1:
        return [features]
    return [] if attends else _between_linears(network, "Relu")


def _between_linears(network: Export, *activations: str) -> list[Layer]:
    return [
        layer
        for layer in network.of_kind(*activations)
        if network.producer(layer.inputs[0], "Linear") and network.only_consumer(layer.output, "Linear")
    ]


def _dropout_after(network: Export, layer: Layer) -> Layer:
    scope = layer.scope[:-1] if layer.kind not in ("Add", "Softmax", "Downcast") else layer.scope
    return Layer(
        f"{layer.name}/Dropout", "Dropout", (layer.output,), (network.variant(layer.output, "dropped"),), scope
    )
