import csv
import io
import json
from dataclasses import replace

import pytest

import calc
from calc import Scenario, advice
from calc.tables import activation_table, deepest, weight_table
from tests.advice.graphs import with_layer_named


@pytest.fixture(scope="module")
def result(resnet):
    return calc.estimate(resnet, Scenario(mode="train", batch=8, gpu="t4"))


def total(table, column):
    return sum(row[column] for row in table.rows)


def test_rolling_up_keeps_the_totals(result):
    for depth in range(1, deepest(result) + 1):
        assert total(weight_table(result, depth), "bytes") == total(weight_table(result), "bytes")
        assert total(activation_table(result, depth), "saved_bytes") == total(activation_table(result), "saved_bytes")
    modules = {row["module"]: row for row in weight_table(result, 1).rows}
    assert modules["fc"]["parameters"] == 513_000
    assert weight_table(result, 1).heaviest(1).rows == [modules["layer4"]]


def test_a_modules_live_bytes_are_its_fullest_layers(result):
    layers = [row["live_bytes"] for row in activation_table(result).rows if row["module"].startswith("layer1")]
    assert next(row for row in activation_table(result, 1).rows if row["module"] == "layer1")["live_bytes"] == max(
        layers
    )


def test_csv_and_json_hold_the_same_rows(result):
    table = activation_table(result)
    from_csv = list(csv.DictReader(io.StringIO(table.to_csv().removeprefix("\ufeff"))))
    from_json = json.loads(json.dumps(table.to_json()))
    assert [int(row["output_bytes"]) for row in from_csv] == [row["output_bytes"] for row in from_json]
    assert (from_csv[0]["shape"], from_json[0]["shape"]) == ("8×64×112×112", [8, 64, 112, 112])


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @SUM(A1)", "' @SUM(A1)"), ("\t-2", "\\t-2"), ('a,"b"\n=c', 'a,"b"\\n=c'), ("é", "é")],
)
def test_a_name_is_no_formula_in_a_spreadsheet(name, cell):
    text = weight_table(calc.estimate(calc.load(with_layer_named(name)))).to_csv()
    assert [row[0] for row in csv.reader(io.StringIO(text))][1:] == [cell]


def test_a_name_is_no_markup_in_the_report():
    name = "<b>|[x](y)|`z`\n# w"
    text = advice.report(["model.onnx"], calc.estimate(calc.load(with_layer_named(name))))
    assert r"\<b\>\|\[x\](y)\|\`z\`\\n\# w" in text
    assert "<b>" not in text


def test_the_report_has_the_verdict_the_command_and_the_remedies(resnet):
    found = advice.plan(resnet, Scenario(batch=4096, gpu="t4"))
    text = advice.report(["resnet18"], found.estimate, found)
    assert "**It does not fit" in text
    assert "vramplan plan resnet18 --batch 4096" in text
    assert found.remedies.ranked[0].code in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gpu": None}, "It needs about"),
        ({}, "It fits: it needs about"),
        ({"occupied": "14.5GiB"}, "It does not fit"),
        ({"budget": "8GiB"}, "the budget is 8.00 GiB"),
        ({"budget": "8GiB", "gpu": "t4"}, "the budget is 8.00 GiB"),
        ({"budget": "16GB", "gpu": "t4"}, "the T4 has 14.6 GiB to use"),
        ({"gpus": 2}, "on the fullest GPU"),
    ],
)
def test_the_verdict_is_one_plain_sentence(resnet, result, changes, words):
    assert words in advice.verdict_sentence(calc.estimate(resnet, replace(result.scenario, **changes)))
