"""Branches, loops, functions, lists, and sizes that the file leaves open."""

import numpy as np
import pytest

from calc.core.errors import Error
from calc.sources.onnx.shapes.guessing import ASSUMED_LENGTH
from tests.graph.graphs import model, shape, sized

BRANCHING = """g (float[batch, 4] x) => (y) <int64 eight = {8}> {
    size = Size(x)  large = Greater(size, eight)
    y = If<then_branch = t () => (r) { r = Concat<axis = 1>(x, x) }, else_branch = e () => (r) { r = Relu(x) }>(large) }"""  # noqa: E501
LOOPING = """g (float[batch, 4] x) => (y, all) <int64 five = {5}, bool yes = {1}> {
    y, all = Loop<body = b (int64 i, bool c, float[] s) => (d, t, u) {
        d = Identity(c)  t = Add(s, x)  u = Relu(t) }>(five, yes, x) }"""
SCANNING = """g (float[batch, seq, 4] x, float[batch, 4] start) => (y, all) {
    y, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
        body = b (float[] s, float[] row) => (t, u) { t = Add(s, row)  u = Relu(t) }>(start, x) }"""
FUNCTIONS = """g (float[batch, 4] x) => (y) { a = custom.twice<along = 0>(x)  y = custom.twice(a) }
    <domain: "custom", opset_import: ["" : 18]>
    twice <along: int = 1> (a) => (b) { c = Relu(a)  b = Concat<axis: int = @along>(c, c) }"""
ON_DATA = "g (float[2, 4] x, bool c) => (y) {{ y = If<then_branch = t () => (r) {{ r = {} }}, else_branch = e () => (r) {{ r = {} }}>(c) }}"  # noqa: E501


def guesses(graph):
    return [note for note in graph.notes if note.guess]


def test_a_branch_follows_the_sizes():
    loaded = model(BRANCHING)
    assert (shape(loaded, batch=2), shape(loaded, batch=3)) == ((2, 4), (3, 8))
    assert [node.op for node in sized(loaded, batch=3).nodes] == ["Size", "Greater", "Concat", "Identity"]
    assert sized(loaded, batch=3).branches == sized(loaded, batch=99).branches != sized(loaded, batch=1).branches


def test_a_branch_on_data_takes_the_larger():
    graph = sized(model(ON_DATA.format("Relu(x)", "Concat<axis = 0>(x, x)")))
    assert (graph.tensors["y"].shape, graph.tensors["y"].exact) == ((4, 4), False)
    assert "branches on the data" in guesses(graph)[0].text


@pytest.mark.parametrize("other", ["Neg(x)", "MatMul(x, x)"], ids=["agrees", "cannot run"])
def test_a_branch_on_data_is_exact_where_the_other(other):
    assert shape(model(ON_DATA.format(other, "Relu(x)"))) == (2, 4)


def test_a_counted_loop():
    loaded = model(LOOPING)
    assert (shape(loaded, batch=3), shape(loaded, "all", batch=3)) == ((3, 4), (5, 3, 4))
    assert [node.op for node in sized(loaded).nodes] == ["Identity", "Identity", "Add", "Relu", "Loop"]


def test_a_while_loop_over_a_counter_is_counted():
    loaded = model(
        """g (float[batch, seq, 4] x) => (y) <int64 zero = {0}, int64 one = {1}, bool yes = {1}> {
            extents = Shape(x)  length = Gather(extents, one)
            last, y = Loop<body = b (int64 i, bool c, int64 at) => (d, next, row) {
                row = Gather<axis = 1>(x, at)  next = Add(at, one)  d = Less(next, length) }>("", yes, zero) }"""
    )
    assert shape(loaded, batch=2, sequence=37) == (37, 2, 4)
    assert not sized(loaded, sequence=10**9).tensors["y"].exact


def test_a_loop_that_may_stop_early_is_a_guess():
    graph = sized(model(LOOPING.replace("d = Identity(c)", "top = ReduceMax<keepdims = 0>(s)  d = IsNaN(top)")))
    assert graph.tensors["y"].exact
    assert (graph.tensors["all"].shape, graph.tensors["all"].exact) == ((5, 1, 4), False)
    assert "run 5 times" in guesses(graph)[0].text


def test_what_a_loop_carries_may_grow():
    grown = sized(model(LOOPING.replace("Add(s, x)", "Concat<axis = 1>(s, x)"))).tensors["y"]
    assert (grown.shape, grown.exact) == ((1, 24), False)


def test_a_slice_by_the_turn_is_as_in_the_first():
    body = (
        """one = Constant<value_ints = [1]>()  at = Reshape(i, one)  end = Add(at, one)  u = Slice(x, at, end, one)"""
    )
    stacked = sized(model(LOOPING.replace("u = Relu(t)", body))).tensors["all"]
    assert (stacked.shape, stacked.exact) == ((5, 1, 1), False)


def test_a_scan():
    assert shape(model(SCANNING), "all", batch=2, sequence=7) == (2, 4, 7)


def test_functions_are_inlined_with_their_attributes():
    loaded = model(FUNCTIONS)
    assert shape(loaded, batch=3) == (6, 8)
    assert [node.op for node in sized(loaded).nodes] == ["Relu", "Concat"] * 2


def test_a_list_of_tensors_has_the_bytes_of_its_items():
    loaded = model(
        "g (float[n, 7] x) => (y) { s = SplitToSequence<axis = 1>(x, three)  y = SequenceAt(s, two) }",
        three=np.array(3),
        two=np.array(2),
    )
    assert shape(loaded, batch=5) == (5, 1)
    assert sized(loaded, batch=5).tensors["s"].bytes == 5 * 7 * 4


def test_the_weights_inside_an_unknown_operator_count():
    text = "g (float[2] x) => (y) { y = custom.Search<decoder = d () => (r) <float[2] w = {1, 2}> { r = Relu(w) }>(x) }"
    assert list(sized(model(text)).weights) == ["w"]


def test_an_unknown_operator_is_a_guess_that_can_be_overruled():
    loaded = model("g (float[n, 4] x) => (y) { a = custom.Mystery(x)  y = MatMul(a, w) }", w=(6, 2))
    graph = sized(loaded, batch=3)
    (note,) = guesses(graph)
    assert note.setting == "shapes"
    assert "custom.Mystery" in note.text and "'a' is taken to be 3×4" in note.text
    assert not graph.tensors["y"].exact and graph.tensors["y"].bytes
    assert shape(loaded, shapes={"a": (9, 6)}) == (9, 2)
    assert not guesses(sized(loaded, shapes={"a": (9, 6)}))
    with pytest.raises(Error, match=r"can't multiply 9×5 by 6×2\. Check the shape given for 'a'"):
        sized(loaded, shapes={"a": (9, 5)})


@pytest.mark.parametrize("batch_axis", ["n", "1"])
def test_an_unknown_operator_takes_what_the_file_declares(batch_axis):
    loaded = model(f"g (float[{batch_axis}, 4] x) => (float16[{batch_axis}, 9] y) {{ y = custom.Mystery(x) }}")
    tensor = sized(loaded, batch=3).tensors["y"]
    assert (tensor.shape, tensor.dtype.name, tensor.exact) == ((3, 9), "float16", False)


def test_a_malformed_node_after_a_guess_is_still_sized():
    loaded = model("g (float[1, 4] x) => (y) { a = custom.Mystery(x)  y = Gather(a) }")
    assert sized(loaded, batch=3).tensors["y"].shape == (3, 4)


def test_sizes_that_depend_on_data_are_bounded():
    graph = sized(
        model(
            """g (float[2, 50, 4] boxes, float[2, 3, 50] scores) => (y, kept) {
                y = NonZero(scores)  kept = NonMaxSuppression(boxes, scores, ten) }""",
            ten=np.array([10]),
        )
    )
    assert [graph.tensors[name].shape for name in graph.outputs] == [(3, 300), (60, 3)]
    assert all("the most it can be" in note.text for note in guesses(graph))
    assert len(guesses(graph)) == 2


def test_a_predicted_length_is_assumed_once_for_all_its_uses():
    loaded = model(
        """g (float[n, 20] durations) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] wide = {80}> {
            total = ReduceSum<keepdims = 0>(durations)  length = Cast<to = 7>(total)
            frames = Range(zero, length, one)  listed = Unsqueeze(length, first)
            extents = Concat<axis = 0>(wide, listed)  y = Expand(frames, extents) }"""  # noqa: E501
    )
    tensor = sized(loaded).tensors["y"]
    assert (tensor.shape, tensor.exact) == ((80, ASSUMED_LENGTH), False)
    assert sized(loaded, shapes={"frames": (ASSUMED_LENGTH,)}).tensors["y"].shape == (80, ASSUMED_LENGTH)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"y": (5, 5)}, "is 1×2 at these sizes"),
        ({"w": (5, 5)}, "is a weight"),
        ({"Input": (1, 4)}, "Did you mean input"),
        ({"input": (4,)}, "declared as n×4"),
    ],
)
def test_shapes_that_cannot_be_given(shapes, expected):
    with pytest.raises(Error, match=expected):
        sized(model("g (float[n, 4] input) => (y) { y = MatMul(input, w) }", w=(4, 2)), shapes=shapes)
