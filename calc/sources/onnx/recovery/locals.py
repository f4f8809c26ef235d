"""Where a file doesn't show Python's variables: the results that nearly all code names, and holds until it returns."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations

from calc.network.attention import spelt_out_attentions
from calc.network.calls import Running, whole
from calc.network.draft import Hold
from calc.network.layers import CONVOLUTIONS, NORMALISATIONS, Layer, shared_scope
from calc.network.patterns import match
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.in_place import is_function_call

Local = tuple[str, Layer, int]  # a tensor, a layer in the function that holds it, and that function's depth
_FUNCTIONS = ("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Mish", "Tanh", "Sigmoid", "Softplus", "Sin")


def guessed_variables(network: Export, running: Running) -> Iterator[Hold]:
    position = {layer: index for index, layer in enumerate(network.layers)}
    for tensor, site, depth in _named_locals(network):
        call = running[position[site]][depth - 1] if depth else whole(network.layers)
        yield tensor, call.stop - 1
    yield from _nested_calls(network)


def _nested_calls(network: Export) -> Iterator[Hold]:
    """In `x = torch.tanh(self.conv(x))` the old x lives until the whole line has run."""
    for index, layer in enumerate(network.layers):
        if layer.kind in _FUNCTIONS and not layer.origin.statements and is_function_call(network, layer):
            operand = network.source(layer.inputs[0], through=NORMALISATIONS)
            if inner := network.producer(operand, *CONVOLUTIONS, "Linear"):
                yield inner.inputs[0], index


def _named_locals(network: Export) -> Iterator[Local]:
    if not any(layer.scope for layer in network.layers):
        return  # without module names, nothing tells when a function returns
    yield from _skips(network)
    for find in (_of_attention, _embedded_inputs, _branches, _preactivations, _before_a_norm):
        # At the top level these are as likely to be in a loop, or to be named anew.
        yield from (local for local in find(network) if local[2] > 0)


def _of_attention(network: Export) -> Iterator[Local]:
    """The query, key and value, and the probabilities. Text models name the scores apart from those."""
    for layer in network.of_kind("Attention"):
        yield from ((tensor, layer, len(layer.scope)) for tensor in layer.inputs[:3])
    reads_text = bool(network.of_kind("Embedding"))
    for attention in spelt_out_attentions(network):
        depth = len(shared_scope(attention.scores.scope, attention.mix.scope))
        scores = attention.softmax.inputs if reads_text else ()
        yield from (
            (tensor, attention.mix, depth) for tensor in (*attention.scores.inputs, *scores, *attention.mix.inputs)
        )


def _embedded_inputs(network: Export) -> Iterator[Local]:
    """In the module that asked for them."""
    for layer in network.layers:
        if layer.kind == "Embedding":
            yield layer.output, layer, len(layer.scope) - 1
        for depth, path in enumerate(layer.scope):
            if path.endswith("embeddings") and any(path not in user.scope for user in network.consumers(layer.output)):
                yield layer.output, layer, depth


def _branches(network: Export) -> Iterator[Local]:
    """A list that is concatenated, or the parts of a tensor that was split."""
    for layer in network.of_kind("Split"):
        yield from ((tensor, layer, len(layer.scope)) for tensor in layer.outputs)
    for layer in network.of_kind("Concat"):
        rejoins = layer.attributes.get("axis") == 1 and any(network.producer(each, "Split") for each in layer.inputs)
        if rejoins or len(layer.inputs) > 2:
            yield from ((tensor, layer, len(layer.scope)) for tensor in layer.inputs)


def _skips(network: Export) -> Iterator[Local]:
    """What a U-Net joins to its upsampled features is named in the function that runs both halves."""
    joins = Counter(layer.module for layer in network.of_kind("Concat"))
    for layer in network.of_kind("Concat"):
        for upsampled, skip in permutations(layer.inputs if len(layer.inputs) == 2 else (), 2):
            made = network.producer(skip)
            upsampling = network.producer(network.source(upsampled, frozenset({"Pad"})), "Resize", "ConvTranspose")
            if not (made and upsampling):
                continue
            yield skip, layer, len(shared_scope(made.scope, layer.scope))
            if joins[layer.module] == 1:
                yield upsampled, layer, len(layer.scope)
            elif (block := network.only_consumer(layer.output)) and len(block.scope) > len(layer.scope):
                yield upsampling.inputs[0], block, len(layer.scope) + 1  # x = block(join(skip, up(x))), in a loop


def _preactivations(network: Export) -> Iterator[Local]:
    """A block that activates its input first names the result, since a projecting shortcut would read it too."""
    for layer in network.of_kind("Relu", "Silu", "Mul"):
        if layer.origin.statements:  # its stack trace tells whether it is named
            continue
        readers = network.consumers(layer.output)
        if not readers or any(each.kind != "Conv" for each in readers) or network.producer(layer.inputs[0], "Add"):
            continue
        stream = network.source(layer.inputs[0], through=NORMALISATIONS | {"Relu"})
        has_shortcut = len(readers) > 1 or any(each.kind == "Add" for each in network.consumers(stream))
        if has_shortcut and network.producer(stream, "Add", "MaxPool"):
            yield layer.output, readers[0], len(shared_scope(layer.scope, readers[0].scope))


def _before_a_norm(network: Export) -> Iterator[Local]:
    """In a module that is only `hidden = dense(hidden); return norm(hidden + residual)`."""
    for norm in network.of_kind("LayerNormalization"):
        add = network.producer(norm.inputs[0], "Add")
        branch = add and network.source(add.inputs[0], through=frozenset({"Dropout"}))
        if add and branch and (found := match(network, branch, "Linear(x, weight, bias)")):
            feeder = network.producer(found.tensors["x"])
            if feeder and norm.scope[:-1] == add.scope != shared_scope(add.scope, feeder.scope):
                yield add.inputs[0], add, len(add.scope)
