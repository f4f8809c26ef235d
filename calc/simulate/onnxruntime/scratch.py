"""What kernels take from the arena for the length of one call."""

from collections.abc import Callable, Sequence

from calc.devices.convolution import Convolution
from calc.graph.model import TensorInfo
from calc.simulate.onnxruntime.program import Op

Tensors = Sequence[TensorInfo]
Rule = Callable[[Op, Tensors, Tensors], list[int]]  # from the inputs that are present, and the outputs
SCRATCH: dict[str, Rule] = {}
CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv")


def rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        SCRATCH.update(dict.fromkeys(kinds.split(), function))
        return function

    return register


def convolution(op: Op, inputs: Tensors, outputs: Tensors) -> Convolution:
    x, weight, y = inputs[0], inputs[1], outputs[0]
    ones = (1,) * (len(weight.shape) - 2)
    transposed = op.kind == "ConvTranspose"
    return Convolution(
        direction="input-gradient" if transposed else "forward",
        input=y.shape if transposed else x.shape,
        weight=weight.shape,
        output=x.shape if transposed else y.shape,
        groups=op.attributes.get("group", 1),
        strides=tuple(op.attributes.get("strides", ones)),
        dilations=tuple(op.attributes.get("dilations", ones)),
        element_bytes=x.dtype.bytes_for(1),
    )


@rule("Softmax LogSoftmax")
def _softmax(op: Op, inputs: Tensors, outputs: Tensors) -> list[int]:
    """The kernel works along the last axis: any other is transposed there and back."""
    x = inputs[0]
    return [] if op.attributes.get("axis", -1) in (-1, len(x.shape) - 1) else [x.bytes, x.bytes]
