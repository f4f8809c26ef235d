"""Against what a real H200 did (data/measured/h200)."""

from dataclasses import replace
from statistics import median

import pytest

import calc
from calc.core.assumptions import Assumptions
from calc.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from calc.core.units import MIB
from calc.devices import Convolution, Correction, correction_for, find_card
from calc.devices.defaults import MEASURED, shipped
from calc.devices.kernels.experts import ExpertCopies
from calc.devices.kernels.recurrence import Recurrence
from calc.devices.kernels.workspace import ARCHITECTURES, nearest_architecture, shipped_rules
from calc.devices.profiles.measured_spaces import MeasuredRecurrences, MeasuredWorkspaces
from calc.devices.profiles.profile import parse_profiles
from calc.devices.profiles.store import save
from calc.engine.evaluation import workspace_sizes
from calc.runtimes.pytorch.autograd import Accumulator, run_backward
from calc.runtimes.pytorch.process import Process
from calc.runtimes.pytorch.rules.attention import attend
from calc.runtimes.pytorch.tensor import empty
from calc.traces.events import Cublas
from data.scripts import h200
from data.scripts.derive_defaults import first_failure, left_out, outcome, under_cap


def jobs_of(*models, table="jobs.csv"):
    return [job for job in h200.jobs(table) if job.name in models]


def share_right(rules_for):
    """Of the tensors' bytes in each job, the share in calls whose workspace is within a tenth of them."""
    shares = []
    for model, calls in list(h200.convolutions())[::4]:
        sizes, rules = {call: sum(call.tensor_bytes) for call in calls}, rules_for(model)
        right = (size for call, size in sizes.items() if abs(rules(call) - calls[call]) < size / 10)
        shares.append(sum(right) / sum(sizes.values()))
    return sum(shares) / len(shares)


def test_the_rules_give_the_workspaces_of_models_that_they_have_not_seen():
    assert share_right(h200.rules_without) > 0.85 > 0.65 > share_right(lambda _: lambda call: 0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_on_every_architecture_half_precision_is_copied_to_channels_last(architecture):
    call = Convolution("forward", (64, 128, 56, 56), (128, 128, 3, 3), (64, 128, 56, 56), 1, (1, 1), (1, 1), 2)
    rules, tensors = shipped_rules(architecture), sum(call.tensor_bytes)
    assert rules(call) == pytest.approx(tensors, rel=0.05)
    assert rules(call._replace(channels_last=True)) < tensors / 20
    assert rules(call._replace(weight=(128, 128, 1, 1))) < tensors / 20


def test_other_cards_take_the_nearest_architecture_as_a_guess():
    nearest = [nearest_architecture(each) for each in ((6, 1), (8, 7), (10, 3), (13, 0))]
    assert nearest == [(7, 5), (8, 6), (10, 0), (12, 0)]

    def guesses(model, gpu):
        notes = calc.estimate(calc.load(model), calc.Scenario(gpu=gpu)).notes
        return [note.guess for note in notes if "cuDNN 9.19" in note.text]

    assert [guesses("resnet18", gpu) for gpu in ("p100", "t4", "h200")] == [[True], [False], []]
    assert guesses("bert", "p100") == []


def test_recurrent_spaces_are_those_of_every_measured_layer():
    for row in h200.lines("recurrent.jsonl"):
        values = row["steps"] * row["batch"] * row["hidden"] * row["directions"]
        sizes = (row[name] for name in ("steps", "inputs", "hidden", "layers", "directions"))
        call = Recurrence("inference", row["kind"], values, 4 if row["precision"] == "fp32" else 2, *sizes)
        spaces = ["forward", "reserve"] if row["training"] else ["inference"]
        measured = [size for size in row["forward"] if size > 0][-len(spaces) :]
        assert [call._replace(space=each).bytes_on(MEASURED) for each in spaces] == pytest.approx(measured, rel=0.04)


def test_probes_scale_the_recurrent_formulas_only_where_they_differ():
    probes = parse_profiles(h200.released_profiles())[0].recurrences
    doubled = [each.model_copy(update={"space_bytes": {"reserve": 2 * each.space_bytes["reserve"]}}) for each in probes]
    call = Recurrence("reserve", "GRU", 300 * 64 * 400, 4, 300, 80, 400, 3)
    assert MeasuredRecurrences(probes, MEASURED)(call) == call.bytes_on(MEASURED)
    assert MeasuredRecurrences(doubled, MEASURED)(call) == pytest.approx(2 * call.bytes_on(MEASURED), rel=0.01)


def peak(requests):
    level = 0
    return max(level := level + size for size in requests)


def attention_requests(row):
    """Those of the forward pass and of the backward pass, made as tests/tools/measure_kernels.py makes them."""
    process = Process(hardware=MEASURED, assumptions=Assumptions(False), torch_version=(2, 11))
    dtype = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}[row["precision"]]
    batch, heads, tokens, keys, width = (row[name] for name in ("batch", "heads", "tokens", "keys", "width"))
    shapes = (
        (tokens, heads, width),
        (keys, row["kv_heads"], width),
        (keys, row["kv_heads"], row["value_width"] or width),
    )
    operands = [empty(process, (batch, *shape), dtype).permute((0, 2, 1, 3)) for shape in shapes]
    mask_shape = (1, heads, tokens, keys) if row["mask"] == "learnt" else (batch, 1, tokens, keys)
    mask = row["mask"] and empty(process, mask_shape, BOOL if row["mask"] == "bool" else dtype)
    process.grad_enabled = row["training"]
    _leaves = [Accumulator(each) for each in (*operands, *[mask] * (row["mask"] == "learnt")) if row["training"]]
    size_of, log, buffers = (
        workspace_sizes(find_card("h200"), Correction("")),
        process.logs[0],
        process.buffers,
    )

    def since(start):
        numbers = [(max(event, ~event), 1 if event >= 0 else -1) for event in log[start::2]]
        known = {number: size_of(workspace) for number, workspace in buffers.workspaces.items()}
        kept = {number for number, workspace in buffers.workspaces.items() if isinstance(workspace, Cublas)}
        return [sign * known.get(number, buffers.sizes[number]) for number, sign in numbers if number not in kept]

    start = len(log)
    output = attend(*operands, mask, bool(row["dropout"]), row["causal"])
    forward, start = since(start), len(log)
    if not row["training"]:
        return {"forward": forward}
    run_backward(output)
    return {"forward": forward, "backward": since(start)[1:]}  # the first is the output's gradient


def test_cudnns_attention_takes_what_it_took_on_the_card():
    rows = [row for row in h200.lines("attention.jsonl") if row["kernel"] == "cudnn_attention"]
    assert len(rows) > 100
    for row in rows:
        for name, requests in attention_requests(row).items():
            assert peak(requests) == pytest.approx(peak(row[name]), rel=0.002, abs=100), (name, row)


@pytest.mark.parametrize("model", ["resnet18", "dla", "bert_base", "bilstm_tagger", "lstm_language_model"])
def test_whole_jobs_with_the_model_left_out(model):
    outcomes = [outcome(job, left_out(job, shipped())) for job in jobs_of(model)]
    assert median(abs(each.error("allocated_bytes")) for each in outcomes) < 0.01
    assert median(abs(each.error("reserved_bytes")) for each in outcomes) < 0.04
    for each in (each for each in outcomes if "process_bytes" in each.job.measured):
        measured = each.job.measured
        context = measured["process_bytes"] - measured["reserved_bytes"]
        assert each.estimate.parts["context"] == pytest.approx(context, abs=10 * MIB)
        assert measured["process_bytes"] <= each.estimate.high_bytes


@pytest.mark.parametrize("job", jobs_of("vgg16", "resnet18", table="limits.csv"), ids=lambda job: job.name)
def test_a_full_card_fits_until_near_the_real_limit_and_never_beyond(job):
    at = under_cap(job, left_out(job, shipped()))
    assert at(first_failure(job)).verdict != "fits"
    roomy = at(int(0.7 * job.measured["largest_batch"]))
    assert roomy.verdict == "fits" and roomy.high_bytes <= roomy.capacity_bytes


@pytest.mark.parametrize(("tokens", "copied_mib"), [(16, 704), (4800, 0)])
def test_experts_are_copied_for_a_few_tokens_only(tokens, copied_mib):
    """Qwen1.5-MoE's first projection on the card, while it decoded 16 requests and while it read their prompts."""
    copies = ExpertCopies(11 * MIB, 33 * MIB // 2, BFLOAT16, tokens, 4, 60)
    card = find_card("h200")
    assert workspace_sizes(card, correction_for(calc.Scenario(), card))(copies) == copied_mib * MIB


def test_the_released_profile_is_mended_from_its_probes(tmp_path, monkeypatch):
    """Its own rules gave such models up to 17 times their memory."""
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    save(parse_profiles(h200.released_profiles())[0])
    assert "calibrated" in correction_for(calc.Scenario(), find_card("h200")).description
    for job in jobs_of("regnet_y", "mobilenet_v3", "squeezenet1_1"):
        found = calc.estimate(job.model, replace(job.scenario, calibration="auto"))
        assert found.allocated_bytes == pytest.approx(job.measured["allocated_bytes"], rel=0.15)


def test_probes_improve_rules_that_are_wrong_for_the_card_and_leave_right_ones_alone():
    probes = parse_profiles(h200.released_profiles())[0].convolutions

    def before_and_after(rules):
        corrected = MeasuredWorkspaces(probes, rules)
        return share_right(lambda _: rules), share_right(lambda _: corrected)

    before, after = before_and_after(shipped_rules((7, 5)))
    assert after > before + 0.02
    before, after = before_and_after(shipped_rules((9, 0)))
    assert after > before - 0.01
