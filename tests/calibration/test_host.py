"""Real measurements of this machine's memory, cut down to the models that are quickest on a CPU."""

import pytest

import calc
from calc.core.units import GIB, MIB
from calc.devices import stored
from calibrate import plan
from calibrate.cli import app
from calibrate.frameworks import FRAMEWORKS, Framework
from calibrate.graphs import graph_path
from calibrate.references import REFERENCES

pytestmark = pytest.mark.frameworks


def test_host_memory_is_calibrated_and_then_used(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path))
    monkeypatch.setattr(plan, "REFERENCES", ("mlp", "depthwise-cnn", "unet", "residual-cnn"))
    monkeypatch.setitem(FRAMEWORKS, "pytorch", Framework("pytorch", "torch", ("infer",), ("fp32",)))

    app(["--gpu", "cpu", "--quick"], standalone_mode=False)

    (profile,) = stored().profiles
    assert profile.used
    assert all(run.source == "resident memory" and 150 * MIB < run.process_bytes < 2 * GIB for run in profile.runs)
    for run in profile.runs:
        estimate = calc.estimate(
            calc.load(graph_path(run.model)),
            calc.Scenario(gpu="cpu", batch=run.batch, image=REFERENCES[run.model].image),
        )
        assert "calibrated" in estimate.correction
        assert estimate.low_bytes <= run.process_bytes <= estimate.high_bytes
        assert estimate.step_seconds > 0 and "measured" in estimate.time_notes[0].text
