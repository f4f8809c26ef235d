"""A graph doesn't show `inplace=True` or `+=`. Convolutional networks use both wherever they can."""

from dataclasses import replace

from calc.layers.network import CONVOLUTIONS, NORMALISATIONS, Network
from calc.layers.patterns import match

_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Elu", "Selu", "Silu", "Mish", "HardSwish")
_MAKE_A_FRESH_TENSOR = (*CONVOLUTIONS, *NORMALISATIONS, "Add", "Linear", "Concat")


def mark_in_place(network: Network) -> None:
    if network.graph.model.producer == "pytorch":
        _recover_assignments(network)
    if len(network.of_kind(*CONVOLUTIONS)) > 1:  # one alone cuts a transformer's patches
        _mark_as_convolutional_networks_do(network)
    _follow_recorded_lines(network)


def _recover_assignments(network: Network) -> None:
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


def _mark_as_convolutional_networks_do(network: Network) -> None:
    for layer in network.of_kind(*_ACTIVATIONS):
        operand = layer.inputs[0]
        layer.in_place = bool(network.producer(operand, *_MAKE_A_FRESH_TENSOR) and network.only_consumer(operand))
        if layer.kind == "Silu" and network.producer(operand, "GroupNormalization"):  # diffusion models' F.silu
            layer.in_place = False
    for layer in network.of_kind("Add"):
        # `out += identity` has the branch first, `x + block(x)` second.
        branch, shortcut = layer.inputs
        layer.in_place = bool(
            (network.producer(branch, "BatchNormalization") or match(network, branch, "Mul(x, gate)"))
            and network.only_consumer(branch)
            and network.producer(shortcut)
            and len(network.shape(branch)) > 3
        )


def _follow_recorded_lines(network: Network) -> None:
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
