"""Sizes belong to their model."""

import shlex

import calc
from calc.cli import main
from tests.advice.graphs import needs_multiples_of_32, with_layer_named
from tests.graph.graphs import proto
from tests.page.driving import TINY, Page, expected, reference

LARGE = "batch 16, image 1472×2560"


def detector_then_another(name="second.onnx", **settings):
    page = Page(**TINY, view="calibration", **settings).upload("model.onnx", needs_multiples_of_32())
    detector = page.set("batch", 16).set("image", "1472x2560").url["model"]
    return page, detector, page.verdict, page.upload(name, reference("mlp")).url["model"]


def test_a_model_is_also_loaded_at_the_sizes_that_it_was_given():
    page, detector, alone, _ = detector_then_another(mode="infer", budget="1.5GB")
    assert alone.startswith("It does not fit")
    assert page.verdict.startswith("It fits")
    assert page.set("beside", [detector]).verdict.startswith("It does not fit")
    assert f"**model.onnx** · inference, {LARGE}" in page.text
    assert Page(**page.url).verdict == page.verdict


def test_it_is_counted_as_it_was_last_shown_defaults_included():
    page = Page(model="resnet18", view="calibration").set("model", "widths").set("beside", ["resnet18"])
    assert "**ResNet-18** · inference, batch 64, image 224×224" in page.text  # only one of them can train


def test_the_model_that_the_page_opened_on_has_no_sizes_of_the_users():
    page = Page(view="calibration").set("model", "widths").set("beside", ["resnet50"])
    assert "**ResNet-50** · inference, batch 1, image 224×224" in page.text


def test_sizes_given_beside_another_outlast_being_taken_out():
    page, detector, _, _ = detector_then_another()
    page.set("beside", [detector]).set(f"{detector}.image", "64x96").set("beside", [])
    assert detector not in str(page.url)
    assert "batch 16, image 64×96" in page.set("model", detector).text


def test_a_new_upload_takes_no_image_from_the_last_and_the_last_keeps_its_own():
    page = Page(model="resnet18", image="100x100", batch=3).upload("detector.onnx", needs_multiples_of_32())
    assert page.verdict == expected(calc.load(needs_multiples_of_32()), batch=3)
    assert page.set("batch", 5).set("model", "resnet18").verdict == expected("resnet18", image=100, batch=3)


def test_nor_a_batch_that_it_cannot_run_at():
    one_only = proto("g (float[b, 8] x) => (y) { y = Concat<axis = 1>(x, w) }", w=(1, 8)).SerializeToString()
    assert Page(**TINY, batch=3).upload("one.onnx", one_only).verdict


def test_choosing_the_also_loaded_model_makes_the_two_change_places():
    page, detector, _, second = detector_then_another(mode="infer")
    page.set("batch", 7).set("beside", [detector]).set(f"{detector}.precision", "fp16")
    before = page.verdict
    page.set("model", detector)
    assert (page.url["model"], page.url["beside"]) == (detector, second)
    assert f"**model.onnx** · inference, {LARGE}, precision fp16" in page.text
    assert "**second.onnx** · inference, batch 7\n" in page.text
    assert page.set("model", second).verdict == before


def test_typed_widths_can_change_places_too():
    page = Page(**TINY, beside="resnet18", view="calibration").set("model", "resnet18")
    assert "**ResNet-18** · inference, batch 1" in page.text
    assert "**MLP 8-4** · training, batch 64" in page.set("widths", "8, 4").text


def test_a_link_waits_for_a_file_that_was_also_loaded():
    page = Page(**TINY, **{"beside": "upload-0123", "upload-0123.batch": 9}).upload("mlp.onnx", reference("mlp"))
    assert page.url["model"] == "widths"
    assert "**mlp.onnx** · inference, batch 9" in page.text


def test_the_headline_shows_the_shape_that_ran():
    page = Page(**TINY, shapes="input=5x512", batch=9)
    assert "batch 9, input 9×512" in page.text
    assert "· inference, batch 9, input 9×512" in page.set("model", "resnet18").set("beside", ["widths"]).text


def test_the_command_tells_two_uploads_of_one_name_apart(tmp_path, monkeypatch, capsys):
    page, detector, _, _ = detector_then_another("model.onnx")
    words = shlex.split(page.set("beside", [detector]).command)
    assert words[2:4] == ["upload-2/model.onnx", "upload-1/model.onnx"]
    assert f"**upload-1/model.onnx** · inference, {LARGE}" in page.text
    monkeypatch.chdir(tmp_path)
    for path, content in zip(words[2:4], (reference("mlp"), needs_multiples_of_32()), strict=True):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_bytes(content)
    main(words[1:])
    assert page.verdict in " ".join(capsys.readouterr().out.split())


def test_and_an_upload_from_the_gallery_model_of_its_name():
    page = Page(**TINY, beside="resnet18").upload("resnet18", with_layer_named("w"))
    assert page.command.startswith("vramplan estimate upload-1/resnet18 resnet18 ")


QLORA = {"model": "llama3_2_1b", "lora": "16", "quantize": "int4-double", "view": "calibration"}


def test_adapters_and_quantised_weights_stay_with_their_model():
    page = Page(**QLORA, lora_targets="q_proj")
    before = page.verdict
    assert page.set("model", "resnet18").verdict == expected("resnet18")
    assert page.set("mode", "infer").set("model", "llama3_2_1b").verdict == before
    assert page.upload("encoder.onnx", reference("encoder")).verdict == expected(calc.load(reference("encoder")))


def test_a_language_model_that_is_new_here_takes_over_the_task_of_the_last():
    url = Page(**QLORA, lora_targets="q_proj").set("model", "qwen3_0_6b").url
    assert url == QLORA | {"model": "qwen3_0_6b"}


def test_two_models_that_change_places_keep_their_weights_types():
    page = Page(**QLORA, beside="bert_base")
    before = page.verdict
    lines = [line for line in page.set("model", "bert_base").text.splitlines() if "** · " in line]
    assert ["quantize int4-double" in line for line in lines] == [False, True]
    assert page.set("model", "llama3_2_1b").verdict == before
