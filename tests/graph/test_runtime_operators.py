"""ONNX Runtime's own operators, against what it really makes."""

import numpy as np
import onnx
import pytest

from calc.graph import load
from tests.graph.graphs import measured_shapes, proto, sized

pytestmark = pytest.mark.frameworks

onnxruntime = pytest.importorskip("onnxruntime")

CACHE = "float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value"
LENGTHS = """
    zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  across = Constant<value_ints = [1]>()
    sums = ReduceSum<keepdims = 0>(attention_mask, across)  last = Sub(sums, one)  lengths = Cast<to = 6>(last)
    extents = Shape(attention_mask)  length = Gather(extents, one)  total = Cast<to = 6>(length)
"""
GRAPHS = {
    "grouped attention, packed": (
        f"""g (float[batch, seq, 128] x, int64[batch, total] attention_mask, {CACHE}) => (y, present_key) {{ {LENGTHS}
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                x, "", "", past_key, past_value, lengths, total) }}""",
        {},
    ),
    "grouped attention": (
        f"""g (float[batch, seq, 64] x, int64[batch, total] attention_mask, {CACHE}) => (y, present_key) {{ {LENGTHS}
            k = MatMul(x, w)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                x, k, k, past_key, past_value, lengths, total) }}""",
        {"w": (64, 32)},
    ),
    "multi-head attention": (
        f"""g (float[batch, seq, 32] x, {CACHE}) => (y, present_key) {{
            y, present_key, present_value = com.microsoft.MultiHeadAttention<num_heads = 2>(
                x, x, x, "", "", "", past_key, past_value) }}""",
        {},
    ),
    "rotary embedding and norms": (
        """g (float[batch, seq, 32] x, int64[batch, seq] position_ids) => (y) {
            turned = com.microsoft.RotaryEmbedding(x, position_ids, table, table)
            normed, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(turned, x, w)
            y = SimplifiedLayerNormalization(total, w) }""",
        {"table": (64, 8), "w": (32,)},
    ),
    "four-bit weights": (
        """g (int64[batch, seq] ids) => (y) {
            x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, table_scales)
            y = com.microsoft.MatMulNBits<K = 64, N = 24, bits = 4, block_size = 32>(x, w, scales) }""",
        {
            "table": np.ones((10, 32), np.uint8),
            "table_scales": (10, 2),
            "w": np.ones((24, 2, 16), np.uint8),
            "scales": (48,),
        },
    ),
    "transposing product": (
        """g (float[seq, batch, 4, 8] x) => (y) {
            y = com.microsoft.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x) }""",
        {},
    ),
}


def assert_all_exact_and_right(model_proto, **settings):
    graph = sized(load(model_proto.SerializeToString()), **settings)
    measured = measured_shapes(model_proto, graph)
    assert {name: graph.tensors[name].shape for name in measured} == measured
    assert all(tensor.exact for tensor in graph.tensors.values())


@pytest.mark.parametrize("name", GRAPHS)
def test_shapes_match_a_real_run(name):
    text, weights = GRAPHS[name]
    sizes = {"sequence": 1, "context": 7} if "past_key" in text else {"sequence": 5}
    assert_all_exact_and_right(proto(text, **weights), batch=3, **sizes)


def test_a_model_saved_after_every_optimisation(tmp_path):
    original = proto(
        """g (float[batch, 3, h, w] x) => (float[batch, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first)  b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv(c, second)  e = GlobalAveragePool(d)  f = Flatten(e)  g = Gemm(f, head)  y = Relu(g) }""",
        first=(32, 3, 3, 3),
        second=(16, 32, 1, 1),
        head=(16, 5),
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    onnxruntime.InferenceSession(original.SerializeToString(), options, providers=["CPUExecutionProvider"])
    optimised = onnx.load(options.optimized_model_filepath)
    assert any(node.domain for node in optimised.graph.node)
    assert_all_exact_and_right(optimised, batch=2, image=(12, 20))
