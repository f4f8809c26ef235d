"""A fully connected network, typed as its layer widths."""

import re
from collections.abc import Sequence
from functools import cached_property

from onnx import TensorProto, helper

from calc.core.dtypes import FLOAT32
from calc.core.errors import Error
from calc.core.thousands import ungroup_extents
from calc.network.builder import Builder, BuiltModel
from calc.network.model import Model
from calc.network.shapes import Sizes
from calc.scenario import LARGEST_EXTENT
from calc.sources.onnx.model import OnnxModel
from calc.sources.onnx.reading.builder import build
from calc.sources.onnx.reading.stored_tensors import Store

_MOST_WIDTHS = 1000
_OPSET = 17
_OPERATORS = {"Linear": "Gemm", "Relu": "Relu"}


def mlp(widths: str | Sequence[int]) -> Model:
    """Fully connected layers with a ReLU between each two, from widths such as `6400, 100, 1500` or `784-256-10`."""
    return Perceptron(_widths(widths))


class Perceptron(BuiltModel):
    def __init__(self, widths: Sequence[int]) -> None:
        net = Builder()
        x = net.input("input", ("batch", widths[0]), FLOAT32)
        for number, width in enumerate(widths[1:], 1):
            if number > 1:
                with net.module(f"relu{number - 1}"):
                    x = net.call("Relu", x, named=f"relu{number - 1}")
            x = net.linear(f"fc{number}", x, width, bias=True, named=f"fc{number}")
        net.outputs = (x,)
        for layer in net.layers:  # as in its export, so that both frameworks' tables agree
            layer.name = f"/{layer.module}/{_OPERATORS[layer.kind]}"
        super().__init__(f"MLP {'-'.join(map(str, widths))}", net, Sizes(batch=1))

    @cached_property
    def exported(self) -> OnnxModel:
        """ONNX Runtime optimises a graph, so it needs the one that an exporter would write."""
        net, nodes = self._net, []
        for layer in net.layers:
            nodes.append(helper.make_node(_OPERATORS[layer.kind], layer.inputs, layer.outputs, layer.name))
            if layer.kind == "Linear":
                nodes[-1].attribute.append(helper.make_attribute("transB", 1))
        weights = [
            TensorProto(name=name, dims=each.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
            for name, each in net.state_dict.items()
        ]
        first, last = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ("batch", net.width(name)))
            for name in ("input", *net.outputs)
        )
        graph = helper.make_graph(nodes, "mlp", [first], [last], weights)
        proto = helper.make_model(graph, producer_name="pytorch", opset_imports=[helper.make_opsetid("", _OPSET)])
        return OnnxModel(self.name, proto, build(proto, Store(b"", None)), _OPSET)


def _widths(widths: str | Sequence[int]) -> list[int]:
    text = widths if isinstance(widths, str) else ";".join(map(str, widths))
    text = ungroup_extents(text.strip().strip("[]()\ufeff").lower())
    words = re.split(r"[\s,;x×*→>]+", re.sub(r"[-–]+(?!\d)|(?<=\d)[-–]", " ", text).strip(" ,;"))  # a dash, or a minus
    if not 2 <= len(words) <= _MOST_WIDTHS or not all(re.fullmatch(r"[0-9]{1,10}", word) for word in words):
        raise Error(f"{widths!r} is not a list of layer widths. Give two or more whole numbers, like 6400, 100, 1500.")
    sizes = [int(word) for word in words]
    if not all(1 <= size <= LARGEST_EXTENT for size in sizes):
        raise Error(f"Each layer's width must be from 1 to {LARGEST_EXTENT:,}. Correct {widths!r}.")
    return sizes
