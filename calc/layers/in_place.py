"""No exporter records `inplace=True` or `+=`. Convolutional networks use both wherever they can."""

from calc.layers.network import CONVOLUTIONS, NORMALISATIONS, Network

_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Elu", "Selu", "Silu", "Mish", "HardSwish")
_MAKE_A_FRESH_TENSOR = (*CONVOLUTIONS, *NORMALISATIONS, "Add", "Linear", "Concat")


def mark_in_place(network: Network) -> None:
    if len(network.of_kind(*CONVOLUTIONS)) < 2:  # one alone cuts a transformer's patches
        return
    for layer in network.of_kind(*_ACTIVATIONS):
        operand = layer.inputs[0]
        layer.in_place = bool(network.producer(operand, *_MAKE_A_FRESH_TENSOR) and network.only_consumer(operand))
    for layer in network.of_kind("Add"):
        # `out += identity` has the branch first, `x + block(x)` second.
        branch, shortcut = layer.inputs
        layer.in_place = bool(
            network.producer(branch, "BatchNormalization", "Mul")
            and network.only_consumer(branch)
            and network.producer(shortcut)
            and len(network.shape(branch)) > 3
        )
