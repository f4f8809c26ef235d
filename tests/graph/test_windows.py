"""Convolutions, pools, slices and resizes with random attributes, against ONNX Runtime."""

import random

import numpy as np
import pytest

from calc.graph import load
from calc.network.shapes import CannotRun
from tests.graph.graphs import measured_shapes, proto, sized

pytestmark = pytest.mark.frameworks

runtime = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")


def window(op, chance):
    kernel, stride, padding = chance.randint(1, 4), chance.randint(1, 3), chance.choice(["", "", "SAME_UPPER", "VALID"])
    attributes = [f"kernel_shape = [{kernel}]", f"strides = [{stride}]"]
    attributes.append(f'auto_pad = "{padding}"' if padding else f"pads = {[chance.randrange(kernel) for _ in 'ab']}")
    if not padding:
        attributes.append(f"dilations = [{chance.randint(1, 2)}]")
    if "Pool" in op:
        return f"{op}<{', '.join(attributes)}, ceil_mode = {chance.randint(0, 1)}>(x)", {}
    return f"{op}<{', '.join(attributes)}>(x, w)", {"w": (2, 2, kernel)}


def cut(_, chance):
    start, end = (chance.choice([-(2**63), -20, -3, -1, 0, 2, 20, 2**63 - 1]) for _ in "ab")
    numbers = {"start": start, "end": end, "axis": 2, "step": chance.choice([-2, -1, 1, 3])}
    return "Slice(x, start, end, axis, step)", {name: np.array([number]) for name, number in numbers.items()}


def scale(_, chance):
    return 'Resize(x, "", by)', {"by": np.array([1, 1, chance.choice([0.7, 1 / 3, 1.1, 2.3, 7 / 3])], np.float32)}


MAKERS = {**dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), window), "Slice": cut, "Resize": scale}


@pytest.mark.parametrize("op", MAKERS)
def test_whatever_runs_has_the_same_shape(op):
    chance, compared = random.Random(0), 0
    for _ in range(80):
        node, weights = MAKERS[op](op, chance)
        inputs = f"g (float[1, 2, {chance.randint(1, 12)}] x) => (y)"
        saved = proto(f"{inputs} {{ y = {node} }}", 19, **weights)
        try:
            only_inputs = sized(load(proto(f"{inputs} {{ y = Identity(x) }}").SerializeToString()))
            measured = measured_shapes(saved, only_inputs)["y"]
        except (runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException):
            continue
        try:
            found = sized(load(saved.SerializeToString())).tensors["y"].shape
        except CannotRun:
            assert 0 in measured, (inputs, node)
        else:
            assert found == measured, (inputs, node, weights)
            compared += 1
    assert compared > 40
