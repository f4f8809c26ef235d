"""A graph with a few nodes garbled is estimated or refused, and never crashes the simulation."""

import contextlib
import random

import onnx
import pytest
from onnx import helper

import calc
from calc.traces.events import Part
from tests.onnxruntime_sim import graphs

ATTRIBUTES = ("axis", "axes", "perm", "pads", "mode", "num_heads", "strides", "group", "split", "transA")


def garble(model, chance):
    nodes = model.graph.node
    node = chance.choice(nodes)
    earlier = ["", "x", *(tensor.name for tensor in model.graph.initializer), nodes[0].output[0]]
    match chance.randrange(6):
        case 0:
            node.op_type = chance.choice(nodes).op_type
        case 1:
            node.domain = chance.choice(["", "com.microsoft", "custom"])
        case 2:
            del node.input[chance.randrange(len(node.input) + 1) :]
        case 3:
            node.input.insert(chance.randrange(len(node.input) + 1), chance.choice(earlier))
        case 4:
            node.attribute.append(helper.make_attribute(chance.choice(ATTRIBUTES), chance.choice([9, -1, [7, 0], "a"])))
        case 5:
            model.graph.output.add(name=node.output[0])


@pytest.mark.parametrize("name", graphs.HABITS)
def test_garbled(tmp_path, name):
    path, chance = graphs.save(tmp_path / "model.onnx", *graphs.HABITS[name]), random.Random(name)
    results = []
    for _ in range(20):
        model = onnx.load(path)
        for _ in range(chance.randint(1, 3)):
            garble(model, chance)
        with contextlib.suppress(calc.Error):
            results.append(calc.estimate(calc.load(model.SerializeToString()), calc.Scenario(allocator="onnxruntime")))
    assert results, "every graph was refused before it reached the simulation"
    for found in results:
        assert found.reserved_bytes >= found.allocated_bytes == sum(found.parts[part] for part in Part)
