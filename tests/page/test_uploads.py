import gc
import pickle
import tomllib
import weakref

import pytest

import calc
from calc.ui import models
from calc.ui.display import plain
from calc.ui.page import VIEWS
from tests.advice.graphs import with_layer_named
from tests.graph.graphs import proto
from tests.page.driving import APP, RECORDING, TINY, Page, as_read, expected, reference


def test_an_upload_is_answered_under_the_settings_that_were_there():
    page = Page(**TINY, batch=5, gpu="l4").upload("MODÈLE 1.ONNX", reference("encoder"))
    assert page.verdict == expected(calc.load(reference("encoder")), batch=5, gpu="l4")
    assert page.command.startswith("vramplan estimate 'MODÈLE 1.ONNX' ")


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"", "is empty"),
        (reference("encoder")[:9000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        (pickle.dumps({"weight": 1}), "pickle"),
    ],
    ids=["empty", "truncated", "pointer", "html", "pickle"],
)
def test_a_bad_file_gets_one_sentence_and_the_last_good_one_stays(content, told):
    page = Page(**TINY).upload("good.onnx", reference("mlp"))
    before = page.verdict, page.url
    (error,) = page.upload("bad.onnx", content).errors
    assert told in error
    assert (page.verdict, page.url) == before
    assert not page.upload("better.onnx", reference("unet")).errors


def test_files_of_one_name_are_kept_apart():
    page = Page(**TINY).upload("model.onnx", reference("mlp"))
    key, first = page.url["model"], page.verdict
    assert page.upload("model.onnx", reference("unet")).verdict != first
    assert page.app.get_by_key("model").options[:2] == ["model.onnx (upload 2)", "model.onnx (upload)"]
    assert page.set("model", key).verdict == first


def test_another_visitor_is_not_shown_an_upload():
    Page(**TINY).upload("private.onnx", reference("mlp"))
    assert not any("private" in option for option in Page(**TINY).app.get_by_key("model").options)


def test_a_link_to_a_file_that_is_gone_waits_for_it_with_its_settings():
    page = Page(model="upload-0123", batch=9, loss="none")
    assert "Upload it again" in page.errors[0]
    page.upload("mlp.onnx", reference("mlp"))
    assert page.verdict == expected(calc.load(reference("mlp")), batch=9, loss="none")


def test_only_the_latest_uploads_are_kept(monkeypatch):
    monkeypatch.setattr(models, "MOST_UPLOADS", 2)
    monkeypatch.setattr(models, "_recent", {})
    page = Page(**TINY, view="diagnose")
    for number in range(3):
        page.upload(f"{number}.onnx", reference("mlp"))
    for kept in (models._recent, page.app.session_state["uploads"]):
        assert [model.name for model in kept.values()] == ["1.onnx", "2.onnx"]


def test_no_cached_answer_keeps_a_model_alive():
    page = Page(model="widths", widths="31, 32, 33", view="remedies").view("cards").view("scaling")
    model = weakref.ref(models.find("widths", page.url))
    for width in range(8):
        page.set("widths", f"34, {35 + width}")
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("view", [view for view in VIEWS if view != "fits"])
def test_a_recording_has_every_view_and_no_mode_to_choose(view):
    page = Page(**TINY, view=view, tool="dataset", samples="3M").upload("run.vramplan", RECORDING.read_bytes())
    assert page.verdict and not page.errors and not page.has("mode")
    assert "**run.vramplan** · training" in page.text


def test_a_snapshot_has_sizes_and_no_parameters():
    block = {"size": 1 << 24, "requested_size": 1 << 24, "state": "active_allocated"}
    segment = {"device": 0, "address": 1 << 40, "total_size": 1 << 24, "stream": 0, "blocks": [block]}
    page = Page(**TINY).upload("snapshot.pickle", pickle.dumps({"segments": [segment], "device_traces": [[]]}))
    assert page.figures["Allocated"] == "16.0 MiB" and "Parameters" not in page.figures
    assert not any({"Shape", "Parameters"} & {*table} for table in page.view("layers").tables)
    assert "record it with {batch}" in page.view("map").text


def test_a_file_made_for_serving_opens_in_inference():
    served = proto("g (float[b, 8] x) => (float[b, 8] y) { y = com.microsoft.BiasGelu(x, bias) }", bias=(8,))
    page = Page(**TINY).upload("served.onnx", served.SerializeToString())
    assert page.app.get_by_key("mode").value == "infer"
    assert "onnxruntime" in page.text


@pytest.mark.parametrize("view", ["overview", "layers", "scaling"])
def test_a_model_with_no_sizes_and_no_weights_still_gets_an_answer(view):
    bare = proto("g (float[3] x) => (float[3] y) { y = Relu(x) }")
    assert Page(**TINY, view=view).upload("bare.onnx", bare.SerializeToString()).verdict


def test_a_name_in_a_table_is_as_in_the_file():
    name = "=SUM(A1) **bold** <b>\x1b"
    page = Page(**TINY, view="layers").upload("odd.onnx", with_layer_named(name))
    assert all("=SUM(A1) **bold** <b>\\x1b" in table["Name"][0] for table in page.tables)


@pytest.mark.parametrize(
    "word", ["![x](y)", "<b>", "a@b.c", "http://x.y", "www.x.y", ":red[x]", "$x$", "a*b*", "->", "#"]
)
def test_a_word_that_could_be_markup_is_set_as_code(word):
    assert plain(f"at {word} here") == f"at ` {word} ` here"


def test_an_ordinary_sentence_stays_as_it_is():
    sentence = "It fits: layer4.2/relu_1 needs 1.5 GiB (10%), and it's 224×224."
    assert as_read(plain(sentence)) == sentence
    assert "`" not in plain(sentence)


def test_the_server_is_private_and_takes_2_gib():
    config = tomllib.loads((APP.parent / ".streamlit" / "config.toml").read_text(encoding="utf-8"))
    assert (config["server"]["address"], config["server"]["maxUploadSize"]) == ("127.0.0.1", 2048)
    assert config["browser"]["gatherUsageStats"] is False
