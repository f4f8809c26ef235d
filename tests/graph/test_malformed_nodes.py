"""A node that breaks its operator's definition is the file's fault. Any other exception is ours, and surfaces."""

import random
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest

from calc.core.dtypes import BOOL, FLOAT32, INT64
from calc.core.errors import Error
from calc.network.shapes import TensorInfo
from calc.sources.onnx.graph import Node
from calc.sources.onnx.program import Operation
from calc.sources.onnx.resizing.static_batch import Rebatch
from calc.sources.onnx.shapes import constant_folding, loops
from calc.sources.onnx.shapes.inference import infer
from calc.sources.onnx.shapes.rules import RULES, Mismatch, NodeCall, Unknown
from tests.graph.graphs import model, sized
from tests.graph.test_control_flow import LOOPING

OTHER_ATTRIBUTES = (
    "K N auto_pad axes axis bits ceil_mode channels channels_last dilations gather_axis group hidden_size kernel_shape "
    "output_dtype pads scales strides transA transBatchA transBatchB"
)
OLD_ATTRIBUTES = "axes ends k max min pads scales shape split starts value_type"
INTEGERS = (-3, -1, 0, 0, 1, 1, 1, 2, 2, 3, 2**62)
FLOATS = (0.0, 0.5, 1.0, 2.0, -1.0, 1e38, float("inf"), float("nan"))


@cache
def attribute_names(op):
    if "." in op or not onnx.defs.has(op):
        return OTHER_ATTRIBUTES.split()
    return sorted(onnx.defs.get_schema(op).attributes) * 4 + OLD_ATTRIBUTES.split()


def any_tensor(chance, rank):
    rank = chance.choice([0, 1, 1, 2, 3, 4, rank, rank, rank, rank])
    shape = tuple(chance.choices([0, 1, 2, 3], [1, 6, 8, 2], k=rank))
    dtype, pool = chance.choice([(INT64, INTEGERS), (INT64, INTEGERS), (FLOAT32, FLOATS), (BOOL, (0, 1))])
    if chance.random() < 0.1:
        items = tuple(any_tensor(chance, rank) for _ in range(chance.randrange(3)))
        return TensorInfo((1,), dtype, items=items)
    if chance.random() < 0.25:
        return TensorInfo(shape, dtype, largest=chance.choice([None, 1]))
    return TensorInfo(
        shape, dtype, value=np.array(chance.choices(pool, k=int(np.prod(shape))), dtype.name).reshape(shape)
    )


def any_attribute(chance):
    pool = chance.choice([INTEGERS, INTEGERS, INTEGERS, FLOATS, ("SAME_UPPER", "VALID", "not_larger", "")])
    return chance.choice(pool) if chance.random() < 0.5 else tuple(chance.choices(pool, k=chance.randrange(5)))


def any_call(op, chance):
    domain, _, name = op.rpartition(".")
    rank, count = chance.randrange(5), chance.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5, 8])
    inputs = [any_tensor(chance, rank) if chance.random() < 0.95 else None for _ in range(count)]
    attributes = {each: any_attribute(chance) for each in chance.choices(attribute_names(op), k=chance.randrange(4))}
    names = tuple(f"i{position}" if tensor else "" for position, tensor in enumerate(inputs))
    node = Node("n", name, domain, names, ("y", "z")[: chance.choice([1, 1, 1, 2])], attributes, {})
    return NodeCall(node, Operation(onnx.NodeProto(), attributes, 18), inputs)


def test_every_rule_answers_or_refuses_any_node():
    chance, outcomes = random.Random(0), Counter()
    for op in sorted(RULES):
        for _ in range(300):
            try:
                with np.errstate(all="ignore"):
                    infer(any_call(op, chance))
                outcomes["answered"] += 1
            except (Mismatch, Unknown, Error):
                outcomes["refused"] += 1
    assert min(outcomes["answered"], outcomes["refused"]) > outcomes.total() / 5


BODY = "g2 (int64 i, bool c, float[2] a) => (bool d, float[2] b) { d = Identity(c)  b = Relu(a) }"
BRANCH = "g2 () => (float[2] b) { b = Relu(x) }"


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = MaxPool(x)", "needs a list of integers as its attribute 'kernel_shape'"),
        ('y = Concat<axis = "last">(x, x)', "needs an integer as its attribute 'axis', not 'last'"),
        ("y = Range(one, one, zero)", "can't count from 1 to 1 by 0"),
        ("y = GatherND(x, one)", "needs a rank of at least 1 for its input number 2"),
        (f"y = If<then_branch = {BRANCH}>(one)", "lacks its subgraph 'else_branch'"),
        (f"y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(pair)", "needs one element as its condition, not 2"),
        (f'y = Loop<body = {BODY}>(one, "", x, x)', "has a subgraph 'body' with 3 inputs, not 4"),
        (f'y, z = Loop<body = {BODY}>(one, "", x)', "has a subgraph 'body' with 2 outputs, not 3"),
        (f"y, z = Scan<body = {BODY}, num_scan_inputs = 4>(x, x, x)", "can't scan 4 of its 3 inputs"),
    ],
)
def test_the_error_names_what_the_node_breaks(node, cause):
    loaded = model(f"g (float[2] x) => (y) <int64 zero = {{0}}, int64 one = {{1}}, bool[2] pair = {{1, 0}}> {{{node}}}")
    with pytest.raises(Error, match=cause):
        sized(loaded)


RESHAPING = """g (float[1, 4] x) => (y) <int64[2] half = {1, 2}> {
    target = Concat<axis = 0>(half, half)  a = Reshape(x, target)  y = Relu(a) }"""


@pytest.mark.parametrize(
    ("text", "plant"),
    [
        (RESHAPING, lambda patch, bug: patch.setitem(RULES, "Relu", bug)),
        (RESHAPING, lambda patch, bug: patch.setitem(constant_folding._FOLDS, "Concat", bug)),
        (RESHAPING, lambda patch, bug: patch.setattr(Rebatch, "adapt", bug)),
        (LOOPING, lambda patch, bug: patch.setattr(loops, "_is_steady", bug)),
    ],
    ids=["rule", "folding", "resizing", "loop"],
)
def test_a_bug_of_ours_is_not_blamed_on_the_file(monkeypatch, text, plant):
    def bug(*_):
        raise TypeError("ours")

    plant(monkeypatch, bug)
    with pytest.raises(TypeError, match="ours"):
        sized(model(text), **({"batch": 2} if text is RESHAPING else {}))
