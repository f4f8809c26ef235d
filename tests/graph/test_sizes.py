"""The size controls: which axes they reach, their defaults, and refusals."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calc.core.errors import Error
from calc.graph import example, gallery, gallery_names, load, mlp
from calc.network.model import sizes
from calc.network.shapes import CannotRun, Sizes
from calc.scenario import Scenario
from tests.graph.graphs import model, shape, sized

IMAGE, TEXT = {"batch": 5, "image": (30, 40)}, {"batch": 5, "sequence": 7}
DECODING = {**TEXT, "context": 100}
LAYOUTS = {
    "channels first": ("float[a, 3, b1, c1] x", IMAGE, [(5, 3, 30, 40)]),
    "channels last": ("uint8[unk__1, unk__2, unk__3, 3] x", IMAGE, [(5, 30, 40, 3)]),
    "nameless": ("float[?, 3, -1, ?] x", IMAGE, [(5, 3, 30, 40)]),
    "free channels": ("float[batch_size, num_channels, height, width] x", IMAGE, [(5, 3, 30, 40)]),
    "one image": ("float[3, s0, s1] x", {"image": (30, 40)}, [(3, 30, 40)]),
    "video": ("float[n, 3, 16, s0, s1] x", IMAGE | {"image": (16, 30, 40)}, [(5, 3, 16, 30, 40)]),
    "image and size": ("float[1, 3, 8, 8] x, int64[1, 2] size", IMAGE, [(5, 3, 30, 40), (5, 2)]),
    "text": ("int64[s1, s2] x, int64[s3, s4] mask", TEXT, [(5, 7), (5, 7)]),
    "fixed text": ("int64[1, 9] x, int64[1, 9] mask, float[3] scales", TEXT, [(5, 7), (5, 7), (3,)]),
    "named time first": ("float[time, batch, 9] x", TEXT, [(7, 5, 9)]),
    "waveform": ("float[?, ?] x", TEXT, [(5, 7)]),
    "spectrogram": ("float[?, 80, ?] x", TEXT, [(5, 80, 7)]),
    "text and image": ("int64[a, b1] x, float[c, 3, d, e] pixels", IMAGE | TEXT, [(5, 7), (5, 3, 30, 40)]),
    "decoder": (
        "int64[s1, s2] x, int64[s1, s3] attention_mask, float[s1, 2, s4, 8] past_key_values_0",
        DECODING,
        [(5, 7), (5, 107), (5, 2, 100, 8)],
    ),
    "decoder with one name for all lengths": (
        "int64[batch, seq] x, int64[batch, seq] attention_mask, float[2, batch, 4, seq, 8] past_0",
        DECODING,
        [(5, 7), (5, 107), (2, 5, 4, 100, 8)],
    ),
    "decoder with a square mask": (
        "int64[a, b1] x, float[a, 1, c, d] mask, float[a, 2, e, 8] past",
        DECODING,
        [(5, 7), (5, 1, 7, 107), (5, 2, 100, 8)],
    ),
    "state": ("float[?, ?] x, float[2, ?, 16] state, int64 rate", TEXT, [(5, 7), (2, 5, 16), ()]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_controls_reach_the_right_axes(name):
    inputs, settings, expected = LAYOUTS[name]
    graph = sized(model(f"g ({inputs}) => (y) {{ y = Identity(x) }}"), **settings)
    assert [graph.tensors[each].shape for each in graph.inputs] == expected
    assert graph.sizes == Sizes(**settings)


def test_height_and_width_leave_a_clip_its_frames():
    graph = sized(model("g (float[n, 3, 16, s0, s1] x) => (y) { y = Identity(x) }"), **IMAGE)
    assert graph.tensors["y"].shape == (5, 3, 16, 30, 40)


@pytest.mark.parametrize("axes", ["a, b1", "20, 1"])
def test_a_recurrent_layer_is_time_major(axes):
    loaded = model(f"g (float[{axes}, 3] x) => (y) {{ y = GRU<hidden_size = 2>(x, w, r) }}", w=(1, 6, 3), r=(1, 6, 2))
    assert shape(loaded, **TEXT) == (7, 1, 5, 2)


def test_a_cache_is_found_without_names():
    loaded = model(
        """g (float[a, 2, b1, 8] x, float[a, 2, c, 8] arg1) => (y, out1) {
            out1 = Concat<axis = 2>(arg1, x)  y = ReduceSum(out1) }"""
    )
    graph = sized(loaded, context=100, shapes={"x": (5, 2, 7, 8)})
    assert (graph.cache_inputs, graph.cache_outputs) == ({"arg1"}, {"out1"})
    assert graph.tensors["out1"].shape == (5, 2, 107, 8)


def test_one_inputs_shape_sets_the_others_and_a_control_wins():
    loaded = model("g (int64[n, t] x, int64[n, t] mask) => (y) { y = Mul(x, mask) }")
    assert shape(loaded, shapes={"mask": (2, 9)}) == (2, 9)
    graph = sized(loaded, shapes={"mask": (2, 9)}, batch=4)
    assert graph.tensors["y"].shape == (4, 9)
    assert [note.text for note in graph.notes] == ["The shapes that were given are used at batch 4."]


def test_defaults_are_reported():
    graph = sized(model("g (float[n, 3, h, w] x) => (y) { y = Relu(x) }"))
    assert graph.sizes == Sizes(batch=1, image=(224, 224))
    assert [note.setting for note in graph.notes] == ["batch", "image"]
    assert "image 224×224" in graph.notes[1].text


def test_defaults_are_sizes_that_run():
    speech = model(
        """g (float[batch, feature_size, frames] x, int64[batch, tokens] ids) => (y) {
            a = Conv<strides = [2]>(x, w)  y = Add(a, positions) }""",
        w=(2, 80, 1),
        positions=(2, 1500),
    )
    assert shape(speech, "x", sequence=9) == (1, 80, 3000)
    patches = model("g (float[n, 3, h, w] x) => (y) { y = Add(x, positions) }", positions=(384, 384))
    assert sizes(patches).image == (384, 384)


@pytest.mark.parametrize("control", [{"image": 64}, {"sequence": 8}, {"context": 8}])
def test_a_control_that_the_model_lacks(control):
    with pytest.raises(Error, match=rf"{next(iter(control))} doesn't apply.*batch×10.*set batch or shapes") as raised:
        sized(mlp([10, 2]), **control)
    assert not isinstance(raised.value, CannotRun)


def test_a_refusal_names_the_node_both_shapes_and_the_nearest_sizes():
    detector = model(
        """g (float[n, 3, h, w] x) => (y) {
            small = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)  large = Resize(small, "", by)
            [merge] y = Add(x, large) }""",
        by=np.array([1, 1, 32, 32], np.float32),
    )
    with pytest.raises(CannotRun) as raised:
        sized(detector, image=(540, 950))
    assert str(raised.value) == (
        "model.onnx can't run at batch 1, image 540×950: the node 'merge' (Add) can't combine 1×3×540×950 with "
        "1×3×512×928. The nearest sizes that work are image 512×928 and image 544×960."
    )
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize(("name", "longest"), [("bert", 512), ("gpt2", 1024)])
def test_a_sequence_beyond_the_table_of_positions(name, longest):
    loaded = example(name)
    assert sized(loaded, sequence=longest).sizes.sequence == longest
    for sequence in (longest + 1, 30_000):
        with pytest.raises(CannotRun, match=f"nearest size that works is sequence {longest:,}"):
            sized(loaded, sequence=sequence)


def test_a_size_beyond_any_tensor():
    with pytest.raises(CannotRun, match="larger than any tensor"):
        sized(example("resnet18"), batch=2**31 - 1, image=2**31 - 1)


def test_threads_share_a_model():
    loaded = example("bert")
    with ThreadPoolExecutor(4) as threads:
        graphs = list(threads.map(lambda batch: sized(loaded, batch=batch), range(1, 21)))
    assert [graph.tensors["logits"].shape for graph in graphs] == [(batch, 2) for batch in range(1, 21)]
    assert len({tuple(graph.nodes) for graph in graphs}) == 1


@pytest.mark.parametrize("title", [title for title, path in gallery().items() if path.suffix == ".onnx"])
def test_the_gallery_is_exact_at_any_batch(title):
    graph = sized(load(gallery()[title]), batch=100_000)
    assert graph.tensors["logits"].shape[0] == 100_000
    assert all(tensor.exact for tensor in graph.tensors.values())
    assert not any("stack_trace" in key for node in graph.nodes for key in node.metadata)


def test_the_gallery_by_name():
    assert gallery_names()[0] == "resnet50"
    assert [example(name).name for name in ("ResNet 50", "vit", "smollm2")] == [
        "ResNet-50",
        "ViT-B/16",
        "SmolLM2 135M (Llama)",
    ]
    with pytest.raises(Error, match="could be resnet50 or resnet18"):
        example("resnet")
    with pytest.raises(Error, match="Did you mean vgg16"):
        example("vg16")


@pytest.mark.parametrize(
    "typed",
    [
        (6400, 100, 1500), "6400, 100, 1500", "6400,100,1500", "6400 100 1500", "6400-100-1500", "6400 - 100 - 1500",
        "6400 -> 100 -> 1500", "6400→100→1500", "6400x100×1500", "[6400, 100, 1500]",
        "6,400, 100, 1,500", "6400\r\n100\r\n1500",
    ],
)  # fmt: skip
def test_typed_layer_widths(typed):
    graph = sized(mlp(typed), batch=3)
    architecture = mlp(typed).network(Scenario()).architecture
    assert [layer.kind for layer in architecture.layers] == ["Linear", "Relu", "Linear"]
    assert [weight.shape for weight in architecture.state_dict.values()] == [(100, 6400), (100,), (1500, 100), (1500,)]
    assert graph.tensors[graph.outputs[0]].shape == (3, 1500)


@pytest.mark.parametrize("typed", ["", "100", "10, many", "10, 0", "10, -5", "1.5, 2", "10, 99999999999", [10, -5]])
def test_widths_that_make_no_network(typed):
    with pytest.raises(Error, match="width"):
        mlp(typed)


def test_a_decoders_length_can_be_given_apart_from_the_encoders():
    pair = model("""g (int64[batch, source] input_ids, int64[batch, target] decoder_input_ids) => (y) {
        y = Concat<axis = 1>(input_ids, decoder_input_ids) }""")
    assert shape(pair, batch=4, sequence=512, shapes={"decoder_input_ids": (8, 32)}) == (4, 544)


def test_a_volume_gets_a_usual_depth():
    volume = model("g (float[batch, 1, depth, height, width] x) => (y) { y = Relu(x) }")
    assert shape(volume, image=(64, 64)) == (1, 1, 32, 64, 64)
