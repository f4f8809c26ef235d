"""The older exporter writes a tied embedding twice, the second time transposed for the output layer."""

from math import prod

from calc.core.notes import Note
from calc.network.layers import NORMALISATIONS, Layer
from calc.sources.onnx.recovery.export import Export

# Designers tie the output layer where a second copy of the table would be a large share of the model.
_SHARE_WORTH_TYING = 0.1
_ACTIVATIONS = ("Gelu", "Relu", "Silu", "Mul")  # the last ends a GELU that is written out


def tie_embeddings(network: Export, tied: bool | None) -> None:
    pair = table_and_head(network)
    if pair is None:
        return
    table, head = pair
    guess = False
    if tied is not None:
        why = "as asked"
    elif head.inputs[1] == table:
        tied, why = True, "as the file shows"
    elif (same := _have_same_values(network, table, head)) is not None:
        tied, why = same, "as the file shows"
    else:
        tied, guess = _is_likely_tied(network, table, head), True
        why = "going by its size and design: without the weights' bytes the file doesn't show it"
    if guess and tied and network.assumptions.in_worst_case("untied embeddings"):
        tied = False
    if tied:
        head.inputs, head.attributes = (head.inputs[0], table, *head.inputs[2:]), {"outputs_axis": 0}
    elif head.inputs[1] == table:
        shared = network.state_dict[table]
        own = network.store(f"{head.module or head.name}.weight", shared.shape, shared.dtype)
        head.inputs = (head.inputs[0], own, *head.inputs[2:])
    network.prune()
    text = f"The output layer {'shares' if tied else 'does not share'} the embedding table, {why}."
    network.notes.append(Note(text, guess=guess, setting="tied_embeddings"))


def table_and_head(network: Export) -> tuple[str, Layer] | None:
    """The largest embedding, and a last Linear with as many outputs as it has rows."""
    tables = [layer.inputs[0] for layer in network.of_kind("Embedding")]
    linears = network.of_kind("Linear")
    if not tables or not linears:
        return None
    table, head = max(tables, key=lambda name: prod(network.shape(name))), linears[-1]
    shape = network.shape(head.inputs[1])
    return (
        (table, head) if network.shape(table) == (shape[::-1] if head.attributes["outputs_axis"] else shape) else None
    )


def predicts_masked_tokens(network: Export, head: Layer) -> bool:
    """The head of a masked language model has a hidden layer of its own."""
    normalised = network.producer(network.source(head.inputs[0]), *NORMALISATIONS)
    return bool(normalised and network.producer(normalised.inputs[0], *_ACTIVATIONS))


def _have_same_values(network: Export, table: str, head: Layer) -> bool | None:
    if head.origin.function or head.inputs[1].endswith("weight"):
        return False  # the dynamo exporter writes a shared tensor once, and the older one keeps no name for a copy
    first, second = network.graph.weights.get(table), network.graph.weights.get(head.inputs[1])
    if first is None or second is None or first.sample is None or second.sample is None:
        return None
    return first.sample == (second.transposed_sample if head.attributes["outputs_axis"] else second.sample)


def _is_likely_tied(network: Export, table: str, head: Layer) -> bool:
    """Masked language models tie. Decoders whose head has a bias, or that run attention beside the MLP, seldom do."""
    if predicts_masked_tokens(network, head):
        return True
    parameters = sum(prod(each.shape) for each in network.state_dict.values() if each.trainable)
    size = prod(network.shape(table))
    side_by_side = any(all(network.producer(name, "Linear") for name in add.inputs) for add in network.of_kind("Add"))
    return size >= _SHARE_WORTH_TYING * (parameters - size) and not (head.inputs[2] or side_by_side)


def is_decoder(network: Export) -> bool:
    """It predicts tokens, or reads only text and attends causally."""
    if pair := table_and_head(network):
        return not predicts_masked_tokens(network, pair[1])
    causal = any(layer.attributes.get("is_causal") for layer in network.of_kind("Attention"))
    return causal and reads_tokens(network) and not network.graph.sizes.image


def reads_tokens(network: Export) -> bool:
    return any(network.source(layer.inputs[1]) in network.graph.inputs for layer in network.of_kind("Embedding"))
