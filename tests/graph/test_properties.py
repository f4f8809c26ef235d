"""Seeded property tests of the reader and the walk."""

import random
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from calc.core.errors import Error
from calc.graph import load
from calc.runtimes.registry import at_sizes
from calc.scenario import Scenario
from calc.sources.onnx.limits import LARGEST_READ_TENSOR
from calc.sources.onnx.reading.wire_format import parse_without_weights
from tests.graph.graphs import proto
from tests.graph.test_control_flow import BRANCHING, FUNCTIONS, LOOPING, SCANNING
from tests.graph.test_runtime_operators import GRAPHS

pytestmark = pytest.mark.frameworks

PAYLOADS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")
CLASSIFIER = """g (float[1, 3, 8, 8] x) => (y) <int64[3] target = {1, 4, -1}, int64[1] one = {1}, float[4] by = {1, 1, 2, 2}> {
    a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  b = Resize(a, "", by)  c = MaxPool<kernel_shape = [2, 2]>(b)
    d = Reshape(c, target)  e = Transpose<perm = [0, 2, 1]>(d)  f, g = Split<axis = 2, num_outputs = 2>(e)
    extents = Shape(f)  h = Expand(g, extents)  i = ConvTranspose(c, w)  j = DepthToSpace<blocksize = 2>(c)
    k = Einsum<equation = "abc,adc->abd">(f, g)  l = Gather(extents, one)  m, n = TopK<axis = 1>(h, l)
    o = NonZero(m)  p = Slice(k, one, l, one)  y = ReduceMean(p, one) }"""  # noqa: E501


@st.composite
def stored_tensors(draw):
    dtype = np.dtype(draw(st.sampled_from(["float32", "float16", "float64", "int64", "int8", "uint64", "bool"])))
    extents = draw(st.lists(st.sampled_from([0, 1, 3, 70, 130]), max_size=2))
    array = (np.arange(np.prod(extents, dtype=int)) * 37).astype(np.uint8).astype(dtype).reshape(extents)
    raw = draw(st.booleans())
    return helper.make_tensor(
        "t", helper.np_dtype_to_tensor_dtype(dtype), extents, array.tobytes() if raw else array, raw
    )


def placed(tensors):
    """A model with the tensors everywhere that one can be."""
    constants = [helper.make_node("Constant", [], ["c"], value=tensor) for tensor in tensors]
    inner = helper.make_graph(constants, "inner", [], [], tensors)
    node = helper.make_node("Any", [], ["y"], one=inner, several=[inner], tensors=tensors, doc_string="d" * 20_000)
    sparse = [helper.make_sparse_tensor(tensors[0], tensors[-1], [9])]
    graph = helper.make_graph([node], "main", [], [], tensors, sparse_initializer=sparse)
    return helper.make_model(graph, functions=[helper.make_function("custom", "f", [], [], constants, [])])


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from messages_in(inner)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(stored_tensors(), min_size=1, max_size=3))
def test_the_reader_agrees_with_onnx_but_for_large_payloads(tensors):
    content = placed(tensors).SerializeToString()
    ours, theirs = parse_without_weights(content), onnx.load_from_string(content)
    pairs = zip(
        *([each for each in messages_in(m) if isinstance(each, onnx.TensorProto)] for m in (ours, theirs)), strict=True
    )
    for kept, whole in pairs:
        assert kept.ByteSize() < LARGEST_READ_TENSOR + 100
        if whole.ByteSize() > LARGEST_READ_TENSOR:
            for entry in kept.external_data:
                assert content.startswith(
                    whole.raw_data or onnx.numpy_helper.to_array(whole).tobytes(), int(entry.value)
                )
            for field in (*PAYLOADS, "external_data"):
                kept.ClearField(field)
                whole.ClearField(field)
    assert ours == theirs


def sound_models():
    yield proto(CLASSIFIER, w=(4, 3, 3, 3))
    yield from map(proto, (BRANCHING, FUNCTIONS, LOOPING, SCANNING))
    yield from (proto(text, **weights) for text, weights in GRAPHS.values())


def with_bytes_changed(model, chance):
    content = bytearray(model.SerializeToString())
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(content))
        content[at : at + chance.choice([1, 1, 1, 1, 0, 4])] = [
            chance.choice([0, 1, 2, 127, 255, chance.randrange(256)])
        ]
    return bytes(content)


def with_fields_changed(model, chance):
    """Most changed bytes just break the framing. These files parse, so they reach the later stages."""
    changed = onnx.load_from_string(model.SerializeToString())
    fields = [(message, field) for message in messages_in(changed) for field, _ in message.ListFields()]
    words = [getattr(message, field.name) for message, field in fields if field.name in ("name", "op_type")]
    words += [name for node in changed.graph.node for name in node.output] + [
        "",
        "Loop",
        "Pad",
        "Tile",
        "Range",
        "LSTM",
    ]
    for message, field in chance.sample(fields, chance.randint(1, 3)):
        number = chance.choice([-2, -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**62])
        value = chance.choice(words) if field.type == field.TYPE_STRING else number
        with suppress(TypeError, ValueError, IndexError, AttributeError):  # not a value that the field can hold
            if field.is_repeated:
                listed = getattr(message, field.name)
                at = chance.randrange(len(listed))
                chance.choice([lambda: listed.pop(at), lambda: listed.__setitem__(at, value)])()  # noqa: B023
            else:
                setattr(message, field.name, value)
    return changed.SerializeToString()


def reads(content):
    try:
        loaded = load(content)
    except Error:
        return False
    for settings_ in ({}, {"batch": 3}, {"image": (10, 12)}, {"sequence": 9}):
        try:
            graph = at_sizes(loaded, Scenario(**settings_))
        except Error as error:
            assert str(error).endswith(".")
            continue
        assert all(name in graph.tensors for node in graph.nodes for name in node.inputs + node.outputs if name)
        assert all(tensor.bytes >= 0 for tensor in graph.tensors.values())
        assert all(graph.declared(name) is not None for name in graph.tensors)
    return True


def test_a_mutated_file_reads_or_raises_our_error():
    chance = random.Random(0)
    mutations = (with_bytes_changed, with_fields_changed)
    outcomes = [reads(mutate(model, chance)) for model in sound_models() for mutate in mutations for _ in range(25)]
    assert 50 < sum(outcomes) < len(outcomes) - 50
