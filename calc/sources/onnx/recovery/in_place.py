"""A graph doesn't show `inplace=True` or `+=`. Convolutional networks use both wherever they can."""

import re
from collections import Counter
from dataclasses import replace

from calc.network.layers import CONVOLUTIONS, NORMALISATIONS, Layer
from calc.network.patterns import match
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.frozen_norms import frozen_norms

_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Elu", "Selu", "Silu", "Mish", "HardSwish")
_KEEP_LESS = ("LeakyRelu", "Elu", "Selu")  # in place, their backward works from the result alone
_MAKE_A_FRESH_TENSOR = (*CONVOLUTIONS, *NORMALISATIONS, "Add", "Linear", "Concat")


def mark_in_place(network: Export, training: bool) -> None:
    if network.graph.producer == "pytorch":
        _recover_assignments(network)
    if len(network.of_kind(*CONVOLUTIONS)) > 1:  # one alone cuts a transformer's patches
        _mark_as_convolutional_networks_do(network)
        # Training keeps the other activations' results, or a copy of their inputs, either way.
        guessed = [layer for layer in network.layers if layer.in_place and (not training or layer.kind in _KEEP_LESS)]
        for layer in guessed:
            layer.in_place = _says_in_place(layer) or not network.assumptions.in_worst_case(
                "activations that are not in place"
            )
    _follow_recorded_lines(network)


def is_function_call(network: Export, layer: Layer) -> bool:
    """Such as `F.relu(...)` in a `forward`, where nn.ReLU would have a scope to itself."""
    named = layer.origin.name or "/" in layer.name
    before = network.producer(layer.inputs[0])
    return bool(named and before and before.scope and before.scope[: len(layer.scope)] == layer.scope)


def _recover_assignments(network: Export) -> None:
    """`x[:, a:b] = y` is exported as a scatter, with a tensor of indices that PyTorch never builds."""
    scatters = network.of_kind("ScatterND")
    from_data = network.downstream(lambda name: name in network.graph.inputs) if scatters else set()
    network.rewrite(
        {
            layer: [replace(layer, kind="Assign", inputs=layer.inputs[::2])]
            for layer in scatters
            if layer.inputs[1] not in from_data
        }
    )


def _mark_as_convolutional_networks_do(network: Export) -> None:
    weighted = Counter(path for layer in network.of_kind(*CONVOLUTIONS, "Linear") for path in ("", *layer.scope))
    for layer in network.of_kind(*_ACTIVATIONS):
        operand = layer.inputs[0]
        layer.in_place = bool(network.producer(operand, *_MAKE_A_FRESH_TENSOR) and network.only_consumer(operand))
        # Classifiers ask for it in place after BatchNorm. Diffusion models and fused detectors leave its default.
        if layer.kind == "Silu" and not network.producer(operand, "BatchNormalization"):
            layer.in_place = False
        # A function is seldom in place, except in a module that is only a convolution, its norm and that call.
        if is_function_call(network, layer) and weighted[layer.module] > 1 and not _says_in_place(layer):
            layer.in_place = False
    frozen = {norm.layers[0].output for norm in frozen_norms(network)}
    for layer in network.of_kind("Add"):
        # `out += identity` has the branch first, `x + block(x)` second.
        branch, shortcut = layer.inputs
        layer.in_place = bool(
            (
                branch in frozen
                or network.producer(branch, "BatchNormalization")
                or match(network, branch, "Mul(x, gate)")
            )
            and network.only_consumer(branch)
            and network.producer(shortcut)
            and len(network.shape(branch)) > 3
        )


def _says_in_place(layer: Layer) -> bool:
    return bool(re.search(r"inplace ?= ?True|, ?True\)|lu_\(", layer.origin.line))


def _follow_recorded_lines(network: Export) -> None:
    """A module such as nn.ReLU has `inplace=self.inplace` in its line, which tells nothing."""
    for layer in network.of_kind("Add"):
        line, readers = layer.origin.line, network.consumers(layer.output)
        if line.count("+") == 1:
            ends_the_line = all(each.origin.statements != layer.origin.statements for each in readers)
            layer.in_place = "+=" in line and ends_the_line and bool(network.producer(layer.inputs[0]))
    for layer in network.of_kind(*_ACTIVATIONS):
        line = layer.origin.line
        if f"{layer.origin.function}(" in line and "inplace" not in line and "True" not in line:
            layer.in_place = False
