"""The real command, torch and pynvml on the test double."""

import subprocess
import sys
from dataclasses import replace
from statistics import median

import pytest

import calc
from calc.core.units import MIB
from calc.devices import LocalCard, find_card
from calc.graph import example
from calibrate.frameworks import FRAMEWORKS
from calibrate.messages import CudaDevice
from calibrate.targets import match_by_name
from tests import drycuda
from tests.calibration import unseen
from tests.calibration.machine import QUICK, Machine

pytestmark = pytest.mark.frameworks


def contexts_mib(profiles):
    return [terms.context_bytes / MIB for profile in profiles.values() for terms in profile.modes.values()]


def assert_unseen_models_are_predicted(machine, monkeypatch, **plants):
    monkeypatch.setenv("VRAMPLAN_HOME", str(machine.home))
    measured = drycuda.call(unseen.measure_unseen, cards=["t4"], **plants)
    errors, covered = {"auto": [], "default": []}, []
    for (name, job), process_bytes in measured.items():
        model = example(name)
        estimates = {each: calc.estimate(model, replace(job, gpu="drycuda T4", calibration=each)) for each in errors}
        for each, estimate in estimates.items():
            errors[each].append(abs(estimate.process_bytes / process_bytes - 1))
        covered.append(process_bytes <= estimates["auto"].high_bytes)
    print({each: f"median {median(found):.1%}, worst {max(found):.1%}" for each, found in errors.items()}, sum(covered))
    assert median(errors["auto"]) < 0.04 < median(errors["default"])
    assert sum(covered) >= 0.85 * len(covered)


def test_a_planted_context_and_workspace_are_recovered_for_every_allocator(tmp_path, monkeypatch):
    plants = {"context_mib": 777, "conv_workspace": 1.5}
    with Machine(tmp_path, **plants) as machine:
        status, out, errors = machine.calibrate("--gpu", "cuda:0", "--quick")

    profiles = machine.profiles()
    assert (status, set(profiles)) == (0, {("drycuda T4", allocator) for allocator in FRAMEWORKS})
    assert contexts_mib(profiles) == pytest.approx([777] * 6, abs=2)
    assert all(profile.used and profile.error_after < 0.02 for profile in profiles.values())
    assert out.count("before calibration") == 4
    native = profiles["drycuda T4", "pytorch"]
    assert "rates are not stored" in errors and not native.timings  # the double computes nothing, and so at no cost
    assert all(native.software[name] for name in ("driver", "cuda", "cudnn", "torch"))
    assert all(run.allocated_bytes <= run.reserved_bytes == run.process_bytes - 777 * MIB for run in native.runs)
    assert_unseen_models_are_predicted(machine, monkeypatch, **plants)
    assert find_card("drycuda T4").usable_bytes == drycuda.usable_mib("t4") * MIB


def test_swapped_cards_in_a_container_with_a_desktop_and_uneven_workspaces(tmp_path, monkeypatch):
    plants = {"context_mib": 777, "varied_workspace": 1}
    container = {"hide_process_memory": 1, "pid_shift": 100_000, "others_mib": 900}
    with Machine(tmp_path, cards=("4090", "t4"), **plants, **container) as machine:
        assert machine.calibrate("--gpu", "cuda:0", *QUICK, CUDA_VISIBLE_DEVICES="1,0")[0] == 0

    assert list(machine.profiles()) == [("drycuda T4", "pytorch")]
    assert contexts_mib(machine.profiles()) == pytest.approx([777] * 2, abs=2)
    assert {run.source for run in machine.profiles()["drycuda T4", "pytorch"].runs} == {"device difference"}
    assert_unseen_models_are_predicted(machine, monkeypatch, **plants)


def test_every_card_is_measured_at_its_own_scale_whatever_the_shell_has_set(tmp_path):
    with Machine(tmp_path, cards=("tiny", "a100"), context_mib=777, conv_workspace=2, pid_shift=1) as machine:
        status, _, errors = machine.calibrate("--gpu", "all", *QUICK, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")

    assert (status, "left out" in errors) == (0, False), errors
    assert contexts_mib(machine.profiles()) == pytest.approx([777] * 4, abs=2)
    for profile in machine.profiles().values():
        assert profile.error_after < 0.01
        assert 0.25 < max(run.reserved_bytes for run in profile.runs) / profile.device.usable_bytes < 0.55


@pytest.mark.parametrize(
    ("arguments", "visible", "remedy"),
    [(["--gpu", "cuda:1"], "0", "choose cuda:0 (drycuda T4), all or cpu"), (["--daemon"], "", "CUDA_VISIBLE_DEVICES")],
)
def test_without_that_gpu_there_is_one_sentence(tmp_path, arguments, visible, remedy):
    with Machine(tmp_path) as machine:
        status, out, errors = machine.calibrate(*arguments, CUDA_VISIBLE_DEVICES=visible)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert remedy in errors


@pytest.mark.parametrize(
    ("sabotage", "arguments", "remedy"),
    [
        ("sys.modules['torch'] = None", [], "pip install torch"),
        ("import pynvml; pynvml.CDLL = lambda name: open('/')", [], "nvidia-smi"),
        ("pass", ["--allocator", "pytorch-expandible"], "Did you mean pytorch-expandable?"),
    ],
    ids=["torch", "a driver", "that allocator"],
)
def test_without_what_it_needs_there_is_one_sentence(sabotage, arguments, remedy):
    script = f"import sys; {sabotage}; from calibrate.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "--gpu", "cuda:0", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert remedy in done.stderr


@pytest.mark.parametrize(
    ("visible", "names", "uuids"),
    [(None, "BAA", ["GPU-1", "GPU-0", "GPU-2"]), ("2,0", "AA", ["GPU-2", "GPU-0"]), ("GPU-2", "A", ["GPU-2"])],
)
def test_a_torch_that_tells_no_uuid_is_matched_by_name(visible, names, uuids):
    cards = [LocalCard(f"GPU-{at}", name, 1, 1, 0, 0, False, ()) for at, name in enumerate("ABA")]
    assert match_by_name([CudaDevice(name, None, 1, (8, 0), 1, None) for name in names], cards, visible) == uuids
