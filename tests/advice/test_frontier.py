import pytest

import calc
from calc import advice, graph


@pytest.mark.parametrize(("name", "setting", "own"), [("resnet18", "image", (224, 224)), ("gpt2", "sequence", 128)])
def test_each_edge_has_its_verdicts_and_ends_near_the_true_one(name, setting, own):
    model, job = graph.example(name), {"mode": "train", "gpu": "t4", "batch": 8}
    edges = advice.frontier(model, calc.Scenario(**job), setting)
    assert own in [edge.size for edge in edges]
    assert len(edges) >= 5
    for edge in edges[::2]:
        assert 0 < edge.roomy_batch <= edge.largest_batch
        for batch in (edge.roomy_batch, edge.largest_batch, edge.largest_batch * 11 // 10 + 1):
            result = calc.estimate(model, calc.Scenario(**job | {"batch": batch, setting: edge.size}))
            assert result.verdict == edge.verdict_at(batch), edge


def test_under_an_arena_that_doubles_each_power_of_two_has_its_own_verdict():
    model, job = graph.example("resnet50"), {"allocator": "onnxruntime", "gpu": "t4"}
    edges = advice.frontier(model, calc.Scenario(**job), "image")
    assert {"fits", "tight"} <= {verdict for edge in edges for verdict in edge.exceptions.values()}
    for edge in edges:
        for batch in (1 << power for power in range(edge.largest_batch.bit_length() + 2)):
            result = calc.estimate(model, calc.Scenario(**job, batch=batch, image=edge.size))
            assert result.verdict == edge.verdict_at(batch), (edge, batch)
