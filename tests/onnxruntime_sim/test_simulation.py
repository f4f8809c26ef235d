"""What the simulation reports, with no test double."""

import pytest

import calc
from calc.graph import example
from calc.runtimes.onnxruntime.tracing import only_runs_here
from calc.runtimes.registry import at_sizes
from tests.onnxruntime_sim import graphs
from tests.traces import traced

LINEAR = ("float[batch, 64] x", "a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2)", {"w1": (64, 256), "w2": (256, 128)})


@pytest.fixture
def load(tmp_path):
    return lambda *description, **more: calc.load(graphs.save(tmp_path / "model.onnx", *description, **more))


def estimate(model, **settings):
    return calc.estimate(model, calc.Scenario(allocator="onnxruntime-exact", calibration="none", **settings))


def test_rows(load):
    found = estimate(load(*LINEAR), batch=8)
    assert [(row.name, row.layer, row.bytes) for row in found.weights] == [("w1", "a", 65536), ("w2", "y", 131072)]
    assert [(row.name, row.kind, row.shape, row.output_bytes) for row in found.activations] == [
        ("a", "MatMul", (8, 256), 8192),
        ("b", "Relu", (8, 256), 0),
        ("y", "MatMul", (8, 128), 4096),
    ]


def test_a_fused_kernel_is_one_row(load):
    found = estimate(load(graphs.FIXED_TOKENS, *graphs.FEED_FORWARD))
    assert [row.kind for row in found.activations][:3] == ["LayerNormalization", "Gemm", "Gelu"]
    assert found.activations[1].shape == (8, 128, 256)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_converted_model_takes_half(load, precision):
    model = load(*LINEAR)
    assert 2 * estimate(model, batch=8, precision=precision).reserved_bytes == estimate(model, batch=8).reserved_bytes


def test_cut(load):
    model = load(*LINEAR)
    found = estimate(model, cut="b")
    assert ([row.name for row in found.activations], found.parts["weights"]) == (["a", "b"], 65536)
    with pytest.raises(calc.Error, match="no layer or module 'head'"):
        estimate(model, cut="head")


def test_the_cache_is_a_part_of_its_own(load):
    inputs = "float[batch, 4, sequence, 16] x, float[batch, 4, past, 16] past_key"
    model = load(inputs, "present_key = Concat<axis=2>(past_key, x) y = Neg(present_key)", outputs="y, present_key")
    found = estimate(model, shapes={"x": (2, 4, 1, 16), "past_key": (2, 4, 99, 16)})
    assert found.parts["kv_cache"] == 2 * 4 * (99 + 100) * 16 * 4


def test_an_unknown_operator_is_marked_as_a_guess(load):
    found = estimate(load(graphs.TOKENS, "a = custom.Mystery(x) y = Neg(a)"))
    assert any(note.guess and "needs inside Mystery" in note.text for note in found.notes)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Neg(x)", False),
        ("y = com.microsoft.QuickGelu(x)", True),
        ("y, scale, zero = DynamicQuantizeLinear(x)", True),
    ],
)
def test_only_runs_here(load, body, expected):
    assert only_runs_here(at_sizes(load(graphs.TOKENS, body), calc.Scenario())) == expected


@pytest.mark.parametrize("inputs", [graphs.TOKENS, "float[1, 128, 64] x"])
def test_an_answer_does_not_depend_on_earlier_questions(load, inputs):
    asked_before, fresh = load(inputs, *graphs.FEED_FORWARD), load(inputs, *graphs.FEED_FORWARD)
    for settings in ({"batch": 1}, {"batch": 64, "precision": "fp16"}, {"batch": 64, "cut": "gelu"}):
        estimate(asked_before, **settings)
    assert estimate(asked_before, batch=64).to_json() == estimate(fresh, batch=64).to_json()


def test_where_the_pattern_does_not_fit_the_job_runs_without_it(load):
    model = load(graphs.TOKENS, *graphs.FEED_FORWARD)
    roomy = estimate(model, batch=64).reserved_bytes
    tight = estimate(model, batch=64, budget=roomy - 1)
    assert tight.fits
    assert tight.reserved_bytes < roomy


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_only_the_weights_outlive_a_run(name):
    scenario = calc.Scenario(allocator="onnxruntime")
    trace, [events] = traced(example(name), scenario, workspace=lambda convolution: 1000)
    live = set()
    for buffer, allocates, _ in events:
        assert allocates != (buffer in live)
        live ^= {buffer}
    assert {buffer.part for buffer in live} == {"weights"}
    assert sum(buffer.size for buffer in live) == pytest.approx(sum(row.bytes for row in trace.weights()), abs=256)
