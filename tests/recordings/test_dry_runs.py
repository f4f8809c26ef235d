"""Dry runs of whole scripts, against the same scripts in real PyTorch on the test double."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

import calc
from calc import Scenario, advice
from calc.sources.recordings.dry_run import ScriptFailed
from tests import drycuda

pytestmark = pytest.mark.frameworks

IDIOMS = Path(__file__).with_name("idioms.py")
T4, BARE_A100 = Scenario(gpu="t4"), Scenario(gpu="a100-40gb", calibration="none")


def dry_run(name, scenario=T4, batch="16"):
    return advice.run_script([sys.executable, str(IDIOMS), name, batch], scenario)


def line_of(mark):
    return 1 + next(at for at, line in enumerate(IDIOMS.read_text().splitlines()) if line.endswith(mark))


def real_peak(name):
    import torch

    from tests.recordings import idioms

    if name == "generating":  # the double computes nothing, so generate might never see that it is done
        from transformers import GenerationMixin

        steps = iter([True, True, True, False])
        GenerationMixin._has_unfinished_sequences = lambda *_, **__: next(steps)
    getattr(idioms, name)(16)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    "name", ["encoder", "autoencoder", "checkpointed", "generating", "evaluated_encoder", "ranking"]
)
def test_the_peak_is_pytorchs(name):
    result = calc.estimate(dry_run(name, BARE_A100).model, BARE_A100)
    assert result.allocated_bytes == pytest.approx(
        drycuda.call(real_peak, name, cards=["a100"], env={"USE_HUB_KERNELS": 0}), rel=0.02
    )


def test_a_recurrent_layer_keeps_cudnns_reserve():
    result = calc.estimate(dry_run("recurrent").model, T4)
    of_gates = 2 * 16 * 200 * 256 * 4 * 4
    assert sum(each.bytes for each in result.holders if each.part == "activations") > of_gates + 16 * 200 * 4000 * 4


def test_a_long_run_is_cut_short_but_reaches_its_optimizer():
    result = calc.estimate(dry_run("accumulating").model, T4)
    assert result.parts["optimizer"] >= 2 * 2048 * 2048 * 4
    assert any("was stopped" in note.text and "no evaluation" in note.text for note in result.notes)


def test_older_habits_run():
    assert calc.estimate(dry_run("older_habits").model, T4).scenario.tf32


def test_an_evaluation_is_reached_behind_any_sampler_and_read_whole_if_the_script_needs_that():
    assert calc.estimate(dry_run("own_sampler").model, T4).allocated_bytes >= 2 * 6000 * 4096 * 4


def test_a_script_that_runs_out_of_batches_gets_more():
    assert any("after 20 optimizer steps" in x.text for x in calc.estimate(dry_run("counted_steps").model, T4).notes)


def test_a_leak_is_named_by_its_line_and_never_fits():
    result = calc.estimate(dry_run("leaking", batch="1024").model, T4)
    assert f"Memory leaks: idioms.py:{line_of('# the leak')} keeps 4.00 MiB more with each step." in [
        note.text.replace("tests/recordings/", "") for note in result.notes
    ]
    assert result.verdict == "tight"


def test_values_let_the_script_go_on_and_a_guessed_size_widens_the_range():
    result = calc.estimate(dry_run("reading_values").model, T4)
    (guess,) = (note for note in result.notes if "made up" in note.text)
    assert guess.guess and f"idioms.py:{line_of('# by made-up values')}." in guess.text
    assert result.high_bytes - result.parts["context"] >= 3 * 1000 * 4096 * 4 > result.allocated_bytes - 2**24


def test_the_largest_batch_follows_a_square_and_is_confirmed(tmp_path):
    place = Scenario(budget="2GiB")
    model, limit = dry_run("contrastive", place, "{batch}")
    assert limit.recommended < limit.largest == model.last.batch
    model.save(tmp_path / "run")
    opened = calc.load(tmp_path / "run")
    assert [calc.estimate(opened, replace(place, batch=limit.largest + more)).fits for more in (0, 1000)] == [
        True,
        False,
    ]
    assert calc.estimate(opened, replace(place, batch=5000)).parts["activations"] >= 5000 * 5000 * 4


def test_the_largest_batch_of_a_loop_over_samples_comes_from_its_peaks():
    model, limit = dry_run("sample_by_sample", Scenario(budget="3GiB"), "{batch}")
    assert not model.growing
    assert 0.9 * 3 * 2**30 < calc.estimate(model, Scenario(budget="3GiB")).process_bytes <= 3 * 2**30
    assert limit.largest == model.last.batch


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("torch.distributed.init_process_group('nccl')", "torch.distributed"),
        ("torch.eye(2).to_sparse().cuda()", "sparse tensors"),
        (
            "torch.library.define('mine::op', '(Tensor x) -> Tensor'); torch.ops.mine.op(torch.ones(2).cuda())",
            "mine::op",
        ),
    ],
)
def test_what_cant_be_followed_is_named(code, named):
    with pytest.raises(ScriptFailed, match=named):
        advice.run_script([sys.executable, "-c", f"import torch; {code}"], T4)


def test_another_framework_beside_pytorch_is_never_counted_as_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("both.py").write_text("import onnxruntime, torch\nx = torch.ones(8, device='cuda')")
    result = calc.estimate(advice.run_script([sys.executable, "both.py"], T4).model, T4)
    assert result.verdict == "tight" and any(note.guess and "onnxruntime" in note.text for note in result.notes)


def test_a_checkpoint_is_read_back_and_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("best.pt").write_text("mine")
    code = """import torch, safetensors.torch as safe
model = torch.nn.Linear(4096, 4096).cuda()
torch.save(model.state_dict(), "best.pt")
loaded = torch.load("best.pt", map_location="cuda")
safe.save_file(model.state_dict(), "weights.safetensors")
assert loaded["weight"].is_cuda and safe.load_file("weights.safetensors")["weight"].shape == (4096, 4096)
"""
    result = calc.estimate(advice.run_script([sys.executable, "-c", code], T4).model, T4)
    assert result.allocated_bytes >= 2 * 4096 * 4096 * 4
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"best.pt": b"mine"}


SWITCHED = """
import sys, torch
from torch import nn
model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.GELU()))).cuda()
torch.compile(dynamic=True)(nn.functional.relu)  # as libraries do when they are imported
if sys.argv[1] == "on":
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    model = torch.compile(model)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(32768, 2048, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_a_dry_run_takes_its_switches_from_the_script(tmp_path):
    (script := tmp_path / "train.py").write_text(SWITCHED)
    job = Scenario(gpu="a100-40gb")
    off, on = (
        calc.estimate(advice.run_script([sys.executable, str(script), each], job).model, job) for each in ("off", "on")
    )
    assert (off.scenario.compile, off.scenario.tf32, off.scenario.cudnn_benchmark) == (None, False, False)
    assert (on.scenario.compile, on.scenario.tf32, on.scenario.cudnn_benchmark) == ("default", True, True)
    assert on.allocated_bytes < 0.85 * off.allocated_bytes and on.high_bytes >= off.process_bytes
    assert on.step_seconds < off.step_seconds / 3
    assert {"compile", "cudnn_benchmark"} <= {note.setting for note in on.notes}
