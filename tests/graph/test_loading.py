"""Reading files: weights stay unread, and a wrong file gets a sentence."""

import io
import json
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from calc.core.errors import Error
from calc.graph import load
from calc.sources.onnx import limits
from calc.sources.onnx.reading import validation
from tests.graph.graphs import model, proto, shape, sized

LINEAR = "g (float[n, 100] x) => (y) { y = MatMul(x, w) }"
RESHAPE = "g (float[2, 6] x) => (y) { y = Reshape(x, target) }"


def zipped(member):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(member, "content")
    return content.getvalue()


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WRONG_FILES = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n",
    "HTML": b"\xef\xbb\xbf\n<!DOCTYPE html><html><body>404</body></html>",
    "PyTorch checkpoint, not": zipped("archive/data.pkl"),
    "another pickle": pickle.dumps({"w": 1}),
    "zip archive": zipped("model.onnx"),
    "safetensors": struct.pack("<Q", len(HEADER)) + HEADER + bytes(4),
    "no language model": b"GGUF\x03\0\0\0" + bytes(100),
    "no model_type": b'{"architectures": []}',
    "not an ONNX model": b"Entry not found",
}


@pytest.mark.parametrize("expected", WRONG_FILES)
def test_a_wrong_file_is_named_for_what_it_is(expected, tmp_path):
    path = tmp_path / "mödel one.ONNX"
    path.write_bytes(WRONG_FILES[expected])
    for source in (path, WRONG_FILES[expected]):
        with pytest.raises(Error, match=expected):
            load(source)


def test_safetensors_whose_header_length_starts_like_onnx():
    header = HEADER.ljust(0x108)
    with pytest.raises(Error, match="safetensors"):
        load(struct.pack("<Q", len(header)) + header + bytes(4))


@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx_data"])
def test_the_external_data_instead_of_the_model(name):
    with pytest.raises(Error, match="external weights"):
        load(np.random.default_rng(0).normal(size=999).astype(np.float32).tobytes(), name)


def test_every_truncation_is_called_one():
    content = proto(LINEAR, w=(100, 2)).SerializeToString()
    graph_ends = content.rindex(b"y") + 1
    for length in range(1, graph_ends + 3):
        with pytest.raises(Error, match="truncated"):
            load(content[:length])


def test_paths_that_are_not_a_model(tmp_path):
    onnx.save(proto(LINEAR, w=(100, 2)), tmp_path / "resnet.onnx")
    for source, expected in [
        (tmp_path, "is a folder.*resnet.onnx"),
        (tmp_path / "resnt.onnx", "Did you mean resnet.onnx"),
        ("a\0b", "can't be read"),
        (None, "from a path or from bytes"),
    ]:
        with pytest.raises(Error, match=expected):
            load(source)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with pytest.raises(Error, match="pipe"):
        load(tmp_path / "pipe.onnx")


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_an_upload_is_not_copied(kind):
    content = kind(proto(LINEAR, w=(100, 50_000)).SerializeToString())
    tracemalloc.start()
    loaded = load(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 100
    assert shape(loaded, batch=3) == (3, 50_000)


def test_a_file_is_not_held_open(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(proto(LINEAR, w=(100, 500)), path)
    loaded = load(path)
    path.write_bytes(b"")
    assert shape(loaded) == (1, 500)


def saved_with_external_target(folder, location):
    saved = proto(RESHAPE, target=np.array([3, 4]))
    tensor = saved.graph.initializer[0]
    (folder / location).write_bytes(bytes(5) + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    tensor.external_data.add(key="offset", value="5")
    (folder / "model.onnx").write_bytes(saved.SerializeToString())
    return folder / "model.onnx"


def test_small_constants_are_read_from_the_models_folder(tmp_path):
    graph = sized(load(saved_with_external_target(tmp_path, "model.data")))
    assert (graph.tensors["y"].shape, graph.tensors["y"].exact) == ((3, 4), True)
    assert graph.weights["target"].external_offset == 5


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "upload", "absent"])
def test_external_data_is_read_from_nowhere_else(way, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    monkeypatch.chdir(folder)
    if way == "link":
        (folder / "model.data").symlink_to(tmp_path / "outside")
    location = {"parent": "../outside", "absolute": tmp_path / "outside"}.get(way, "model.data")
    path = saved_with_external_target(folder, location)
    if way == "absent":
        (folder / location).unlink()
    graph = sized(load(path.read_bytes() if way == "upload" else path))
    assert graph.tensors["target"].value is None
    assert not graph.tensors["y"].exact
    assert any("external data" in note.text and note.guess for note in graph.notes)


def test_samples_tell_a_transposed_copy_from_another_matrix():
    table, other = np.random.default_rng(0).normal(size=(2, 300, 40)).astype(np.float32)
    weights = sized(
        model(
            "g (int64[n] ids) => (y, z) { e = Gather(table, ids)  y = MatMul(e, tied)  z = MatMul(e, untied) }",
            table=table,
            tied=table.T.copy(),
            untied=other.T.copy(),
        )
    ).weights
    assert weights["table"].sample
    assert weights["tied"].transposed_sample == weights["table"].sample != weights["untied"].transposed_sample


def test_weights_in_each_form():
    graph = sized(
        model(
            """g (float[n, 4] x, float[4, 4] listed, float[4, 2] "fc.weight") => (y) {
                extents = Constant<value_ints = [4, 4]>()  filled = ConstantOfShape(extents)
                a = MatMul(x, listed)  b = MatMul(a, filled)  y = MatMul(b, "fc.weight") }""",
            listed=(4, 4),
        )
    )
    sources = {name: weight.source for name, weight in graph.weights.items()}
    assert sources == {"listed": "initializer", "extents": "constant", "filled": "filled", "fc.weight": "input"}
    assert [name for name, weight in graph.weights.items() if weight.overridable] == ["listed"]
    assert graph.inputs == ("x",)
    assert [node.op for node in graph.nodes] == ["MatMul"] * 3


def test_quantised_weights_have_their_stored_size():
    saved = proto("g (float[n, 101] x) => (y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }", 21, scale=())
    saved.graph.initializer.add(name="q", dims=(101, 3), data_type=onnx.TensorProto.INT4, raw_data=bytes(152))
    found = sized(load(saved.SerializeToString())).tensors
    assert (found["q"].bytes, found["w"].bytes) == (152, 1212)


def test_nodes_out_of_order_are_sorted_and_named_apart():
    graph = sized(model("g (float[2] x) => (y) { y = Relu(b)  b = Relu(a)  a = Relu(x) }"))
    assert [node.outputs for node in graph.nodes] == [("a",), ("b",), ("y",)]
    assert len({node.name for node in graph.nodes}) == 3


def functions(*bodies):
    header = '<domain: "custom", opset_import: ["" : 18, "custom" : 1]>'
    listed = " ".join(f"{header} f{at} (a) => (b) {{ {body} }}" for at, body in enumerate(bodies))
    return f"g (float[2] x) => (y) {{ y = custom.f0(x) }} {listed}"


DOUBLING = [f"c = custom.f{at}(a)  b = custom.f{at}(c)" for at in range(1, 26)]
BROKEN_GRAPHS = {
    "cycle": "g (float[2] x) => (y) { a = Add(x, y)  y = Relu(a) }",
    "'z', which nothing produces": "g (float[2] x) => (y) { y = Add(x, z) }",
    "'y', which nothing produces": "g (float[2] x) => (y) { a = Relu(x) }",
    "defined twice": "g (float[2] x) => (y) { y = Relu(x)  y = Relu(x) }",
    r"impossible shape \[-5": "g (float[-5, 3] x) => (y) { y = Relu(x) }",
    r"impossible shape \[4000000000": "g (float[4000000000, 4000000000] x) => (y) { y = Relu(x) }",
    "calls itself": functions("b = custom.f1(a)", "b = custom.f0(a)"),
    f"over {limits.MOST_NODES:,} nodes": functions(*DOUBLING, "b = Relu(a)"),
    f"over {limits.DEEPEST_NESTING} deep": functions(*(f"b = custom.f{at}(a)" for at in range(1, 999))),
}


@pytest.mark.parametrize("expected", BROKEN_GRAPHS)
def test_a_broken_graph_is_refused_on_loading(expected):
    with pytest.raises(Error, match=expected):
        model(BROKEN_GRAPHS[expected])


def test_too_many_plain_nodes(monkeypatch):
    monkeypatch.setattr(validation, "MOST_NODES", 2)
    with pytest.raises(Error, match="over 2 nodes"):
        model("g (float[2] x) => (y) { a = Relu(x)  b = Relu(a)  y = Relu(b) }")
