"""The result as a whole: its parts, its verdict, its tables, and the options that the test double can't run."""

import json
from functools import cache
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import calc
from calc.core.units import GIB, MIB
from calc.graph import example, mlp
from calc.network.draft import Draft
from calc.runtimes.pytorch.rules.registry import RULES
from calc.scenario import CHOICES
from calc.traces.events import Moment, Part, Phase, decode, encode
from tests.graph import graphs
from tests.traces import traced

example = cache(example)
CUBLAS = 8_519_680


def estimate(name, **fields):
    return calc.estimate(example(name), calc.Scenario(**fields))


def maybe(*values):
    return some.sampled_from([None, None, *values])


training = some.fixed_dictionaries(
    {
        "mode": some.just("train"),
        "optimizer": maybe(*CHOICES["optimizer"]),
        "accumulate": maybe(2, 7),
        "checkpointing": maybe("blocks"),
        "ema": maybe(True),
        "validation_batch": maybe(1, 9),
        "strategy": maybe(*CHOICES["strategy"]),
        "loss": maybe(*CHOICES["loss"]),
        "dropout": maybe(True, False),
    }
)
inference = some.fixed_dictionaries({"forget_no_grad": maybe(True), "strategy": maybe("split", "data-parallel")})
either = some.fixed_dictionaries(
    {
        "batch": some.integers(1, 40),
        "precision": maybe(*CHOICES["precision"]),
        "gpu": maybe("t4", "gtx-1060", "h200"),
        "allocator": maybe("pytorch-expandable"),
        "attention": maybe(*CHOICES["attention"]),
    }
)
scenarios = some.builds(
    lambda mode, rest: calc.Scenario(**mode, **rest, gpus=3 if mode["strategy"] else 1), training | inference, either
)
models = some.sampled_from(["resnet18", "mobilenet", "gpt2"])
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@seeded
@given(models, scenarios)
def test_the_parts_add_up_to_the_peak(name, scenario):
    result = calc.estimate(example(name), scenario)
    assert sum(result.parts.values()) == result.process_bytes == max(result.gpu_bytes)
    assert sum(result.parts[part] for part in Part) == result.allocated_bytes
    assert min(result.parts.values()) >= 0
    assert result.allocated_bytes <= result.reserved_bytes <= result.process_bytes
    assert result.low_bytes <= result.process_bytes <= result.high_bytes
    assert max(sum(point.parts.values()) for point in result.timeline) == result.allocated_bytes
    assert all(row.live_bytes > 0 for row in result.activations)


@seeded
@given(models, scenarios)
def test_every_allocation_is_freed_or_accounted_for(name, scenario):
    """After the first steps nothing more stays: only weights, inputs, optimizer state, buckets and workspaces do."""
    for events in traced(example(name), scenario, workspace=lambda convolution: 4096)[1]:
        live = {}
        for buffer, allocates, moment in events:
            assert (buffer in live) != allocates
            if allocates:
                live[buffer] = moment
            else:
                del live[buffer]
        for buffer, moment in live.items():
            is_bucket = buffer.part == Part.GRADIENTS and scenario.strategy in ("ddp", "zero1")
            assert moment.step < 3
            assert moment.step == 0 or buffer.part == Part.OPTIMIZER or buffer.size == CUBLAS or is_bucket


@pytest.mark.parametrize("job", [{}, {"accumulate": 4}, {"gpus": 2}, {"validation_batch": 8}])
def test_the_tables_of_a_network_small_enough_to_work_out_by_hand(job):
    result = calc.estimate(mlp([1024, 256, 128]), calc.Scenario(mode="train", batch=64, optimizer="sgd", **job))
    assert [row.parameters for row in result.weights] == [1024 * 256, 256, 256 * 128, 128]
    rows = [(row.kind, row.shape, row.output_bytes, row.saved_bytes) for row in result.activations]
    assert rows == [
        ("Linear", (64, 256), 65536, 262144),  # its input
        ("Relu", (64, 256), 65536, 65536),  # its output, which the next layer keeps too
        ("Linear", (64, 128), 32768, 0),
    ]


def test_a_job_can_fit_in_less_than_it_would_reserve_if_free_to():
    job = {"mode": "train", "batch": 32, "calibration": "none"}
    free = estimate("resnet18", **job)
    squeezed = estimate("resnet18", **job, budget=free.reserved_bytes - 2 * MIB)
    assert squeezed.fits
    assert squeezed.reserved_bytes < free.reserved_bytes
    assert not estimate("resnet18", **job, budget=free.allocated_bytes - 2 * MIB).fits


def test_the_verdict_follows_the_range():
    free = estimate("resnet50", mode="train", batch=32)
    assert (free.fits, free.verdict) == (None, None)
    job = {"mode": "train", "batch": 32, "precision": "fp32"}
    budgets = range(free.high_bytes, free.allocated_bytes - 64 * MIB, -64 * MIB)
    found = [estimate("resnet50", **job, budget=budget) for budget in budgets]
    assert (found[0].verdict, found[-1].verdict) == ("fits", "does not fit")
    assert "tight" in {each.verdict for each in found}
    for each in found:
        assert (each.verdict == "fits") == (each.fits and each.high_bytes <= each.capacity_bytes)
    # A full card gives up its cache and its workspaces, so it needs less than the top of a roomy card's range.
    assert found[1].verdict == "fits"


def test_memory_that_others_hold_comes_off_the_card():
    alone, shared = (estimate("resnet50", mode="train", batch=64, gpu="t4", occupied=held) for held in (0, 10 * GIB))
    assert alone.capacity_bytes - shared.capacity_bytes == 10 * GIB
    assert (alone.fits, shared.fits) == (True, False)
    assert not estimate("resnet18", gpu="t4", occupied=20 * GIB).fits


def test_two_models_in_one_process_share_the_context_and_the_cache():
    jobs = [(example(name), calc.Scenario(batch=16)) for name in ("resnet18", "mobilenet")]
    both, apart = calc.estimate_together(jobs), [calc.estimate(*job) for job in jobs]
    assert both.parts["weights"] == pytest.approx(sum(each.parts["weights"] for each in apart), rel=0.02)
    assert max(each.process_bytes for each in apart) < both.process_bytes < sum(each.process_bytes for each in apart)
    assert len(both.activations) == sum(len(each.activations) for each in apart)


def test_the_first_gpu_is_fuller_under_data_parallel():
    first, others = estimate("gpt2", mode="train", batch=4, strategy="data-parallel", gpus=2).gpu_bytes
    assert first > 1.5 * others


def test_a_split_is_balanced_and_loses_no_weights():
    job = {"mode": "train", "batch": 8, "sequence": 256, "calibration": "none"}
    whole, split = estimate("bert", **job), estimate("bert", **job, strategy="split", gpus=3)
    assert len(split.gpu_bytes) == 3
    assert max(split.gpu_bytes) < 0.45 * whole.process_bytes < sum(split.gpu_bytes)
    assert sorted(row.bytes for row in split.weights) == sorted(row.bytes for row in whole.weights)


@pytest.mark.parametrize(("width", "bytes_each"), [("int8", 1 + 4 / 768), ("int4", 0.5 + 4 / 64)])
def test_quantised_weights_have_their_stored_size(width, bytes_each):
    result = estimate("bert", quantize=width, precision="fp16")
    square = next(row for row in result.weights if row.shape == (768, 768))
    assert (square.dtype, square.bytes) == (width, pytest.approx(768 * 768 * bytes_each))
    assert any(width in note.text and note.guess == (width == "int8") for note in result.notes)


def test_eight_bit_adam_keeps_two_bytes_a_parameter():
    result = estimate("bert", mode="train", optimizer="adam-8bit")
    parameters = sum(row.parameters for row in result.weights if row.trainable)
    assert result.timeline[-1].parts["optimizer"] == pytest.approx(2.04 * parameters, rel=0.02)


def test_a_kept_cache_is_its_own_part():
    result = estimate("smollm2", batch=4, sequence=512, precision="fp16", kv_cache=True)
    layers, key_heads, width = 30, 3, 64
    assert result.parts["kv_cache"] == pytest.approx(2 * layers * prod((4, key_heads, 512, width)) * 2, rel=0.02)


@pytest.mark.frameworks
def test_recurrent_layers_keep_their_gates_and_are_marked_as_approximate():
    import torch
    from torch import nn

    from tests.pytorch_sim.export import export

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 5)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model = calc.load(export(Tagger(), (torch.zeros(1, 50, 32),)))
    result = calc.estimate(model, calc.Scenario(mode="train", batch=16))
    (lstm,) = (row for row in result.activations if row.kind == "LSTM")
    assert lstm.saved_bytes >= 50 * 16 * 64 * 4 * 6
    assert any(note.guess and "LSTM layers" in note.text for note in result.notes)


def test_an_operator_without_a_rule_is_counted_and_said():
    model = graphs.model("g (float[4,1024] x) => (float[?,?] y) { y = custom.Mystery(x, w) }", w=(1024,))
    result = calc.estimate(model, calc.Scenario(mode="train"))
    assert [(row.output_bytes, row.exact) for row in result.activations] == [(16384, False)]
    assert any(note.guess and "no rule for Mystery" in note.text for note in result.notes)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mode": "train", "freeze": "layer9"}, "Did you mean layer"),
        ({"mode": "train", "freeze": "fc"}, "Freeze fewer"),
        ({"mode": "train", "lora": 8}, "LoRA adapts"),
        ({"kv_cache": True}, "no attention"),
        ({"strategy": "split", "gpus": 99}, "parts at most"),
        ({"occupied": GIB}, "Name the card"),
    ],
)
def test_an_option_that_the_model_cannot_take_gets_a_sentence(fields, words):
    with pytest.raises(calc.Error, match=words):
        estimate("resnet18", **fields)


def test_the_json_holds_a_scenario_that_gives_the_same_answer():
    result = estimate("resnet18", mode="train", gpu="t4")
    written = json.loads(json.dumps(result.to_json()))
    assert estimate("resnet18", **written["scenario"]).process_bytes == written["process_bytes"]
    assert (written["scenario"]["batch"], written["scenario"]["optimizer"]) == (result.scenario.batch, "adamw")


def test_a_cache_that_goes_in_and_comes_out_is_its_own_part():
    text = """g (float[batch,4,sequence,64] x, float[batch,4,past,64] past_key) => (y, present_key) {
        present_key = Concat<axis = 2>(past_key, x)  y = ReduceMean(present_key) }"""
    result = calc.estimate(graphs.model(text), calc.Scenario(batch=2, sequence=8, context=1016))
    assert result.parts["kv_cache"] == 2 * 4 * (1016 + 1024) * 64 * 4


def test_tensorflows_reserve_comes_off_the_card_and_not_off_a_budget():
    job = {"allocator": "tensorflow", "batch": 256, "calibration": "none"}
    needed = estimate("resnet18", **job).reserved_bytes
    assert estimate("resnet18", **job, gpu="a100-40gb", budget=needed).reserved_bytes == needed
    assert not any(" -" in note.text for note in estimate("resnet18", **job, gpu="t4", occupied=20 * GIB).notes)


def test_a_layer_has_one_name_under_both_frameworks():
    names = [
        [row.name for row in estimate("resnet18", allocator=each).activations] for each in ("pytorch", "onnxruntime")
    ]
    assert "maxpool/max_pool2d" in {*names[0]} & {*names[1]}


def test_an_override_that_changes_nothing_says_so():
    notes = calc.estimate(mlp([64, 32]), calc.Scenario(mode="train", dropout=True)).notes
    assert any(note.setting == "dropout" and "changes nothing" in note.text for note in notes)


@pytest.mark.parametrize("ask", [calc.estimate, calc.tensors, calc.largest_batch])
def test_a_path_or_a_dictionary_in_place_of_an_object_gets_a_sentence(ask):
    with pytest.raises(calc.Error, match="Load the file first"):
        ask("model.onnx", calc.Scenario(gpu="t4"))
    with pytest.raises(calc.Error, match="Build one"):
        ask(example("resnet18"), {"gpu": "t4"})


def test_a_growing_cache_is_held_once_and_is_split_with_its_layers():
    layers = range(4)
    inputs = ", ".join(f"float[batch,4,past,64] past_key_{n}" for n in layers)
    nodes = " ".join(
        f"k{n} = MatMul(x{n}, w{n}) present_key_{n} = Concat<axis = 2>(past_key_{n}, k{n}) x{n + 1} = Relu(k{n})"
        for n in layers
    )
    outputs = ", ".join(f"present_key_{n}" for n in layers)
    text = f"g (float[batch,4,sequence,64] x0, {inputs}) => (x4, {outputs}) {{ {nodes} }}"
    model, one_layer = graphs.model(text, **{f"w{n}": (64, 64) for n in layers}), 64 * MIB
    job = {"batch": 16, "sequence": 1, "context": 4095, "calibration": "none"}
    assert calc.estimate(model, calc.Scenario(**job)).parts["kv_cache"] == pytest.approx(5 * one_layer, rel=0.01)
    assert calc.estimate(model, calc.Scenario(**job, gpus=2)).parts["kv_cache"] == pytest.approx(
        3 * one_layer, rel=0.01
    )


def test_others_hold_part_of_the_card_and_not_of_a_budget():
    assert estimate("resnet18", gpu="t4", budget=8 * GIB, occupied=4 * GIB).capacity_bytes == 8 * GIB
    assert estimate("resnet18", gpu="t4", budget=8 * GIB, occupied=10 * GIB).capacity_bytes < 5 * GIB


@pytest.mark.parametrize("calibration", ["default", "none"])
def test_the_smaller_of_the_card_and_the_budget_counts(calibration):
    job = {"mode": "train", "batch": 190, "calibration": calibration}
    on_card, both = estimate("resnet50", **job, gpu="t4"), estimate("resnet50", **job, gpu="t4", budget=24 * GIB)
    assert (both.capacity_bytes, both.verdict) == (on_card.capacity_bytes, "does not fit")
    assert any(note.setting == "budget" for note in both.notes)
    assert estimate("resnet50", **job, budget=24 * GIB).verdict == "fits"


def test_a_budget_may_stand_for_a_larger_host():
    assert estimate("resnet18", gpu="cpu", budget=2**50).capacity_bytes == 2**50


def test_parameters_are_counted_as_pytorch_counts_them():
    assert sum(row.parameters for row in estimate("resnet18").weights) == 11_689_512


@pytest.mark.parametrize("reader", ["ReduceMean<axes = [-1]>(scalar)", "Slice(scalar, zero, one, zero)"])
def test_an_assumed_shape_that_lacks_the_axis_read_still_gets_an_estimate(reader):
    text = f"""g (float[n] x) => (y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        assumed = custom.Mystery(x)  scalar = ReduceMean<axes = [-1], keepdims = 0>(assumed)  y = {reader} }}"""
    assert calc.estimate(graphs.model(text, opset=13), calc.Scenario(batch=4)).allocated_bytes


def test_an_instance_norm_without_channels_gets_a_sentence():
    model = graphs.model("g (float[n] x) => (y) { y = InstanceNormalization(x, w, w) }", w=(2,))
    with pytest.raises(calc.Error, match="InstanceNormalization"):
        calc.estimate(model)


def test_finding_blocks_looks_at_each_layer_about_once_however_many_tensors_are_live(monkeypatch):
    def looks(branches):
        names = [f"b{each}" for each in range(branches)]
        nodes = "  ".join(f"{name} = MatMul(x, w)  r{name} = Relu({name})" for name in names)
        text = f"g (float[n, 4] x) => (y) {{ {nodes}  y = Concat<axis = 1>(r{', r'.join(names)}) }}"
        seen.clear()
        calc.estimate(graphs.model(text, w=(4, 4)), calc.Scenario(batch=4))
        return len(seen)

    seen, consumers = [], Draft.consumers
    monkeypatch.setattr(Draft, "consumers", lambda draft, name: seen.append(name) or consumers(draft, name))
    assert 0 < looks(300) <= 10 * looks(30)


@pytest.mark.parametrize("bug", [TypeError, IndexError])
def test_a_rules_own_bug_is_not_taken_for_a_missing_rule(bug, monkeypatch):
    def broken(call, x):
        raise bug

    monkeypatch.setitem(RULES, "Relu", broken)
    model = graphs.model("g (float[4,8] x) => (float[?,?] y) { h = custom.Mystery(x) y = Relu(h) }")
    with pytest.raises(bug):
        calc.estimate(model)


def test_a_moment_keeps_a_late_step():
    assert decode(encode(1000, Phase.LOSS, 0), ["head"]) == Moment(1000, Phase.LOSS, "head")


@pytest.mark.parametrize("name", ["resnet50", "ResNet-50", "784,100,10", "qwen3_8b"])
def test_load_takes_the_names_that_the_command_takes(name):
    assert calc.estimate(calc.load(name)).parts["weights"] > 0
