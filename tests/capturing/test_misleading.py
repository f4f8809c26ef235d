"""Modules whose capture would not be the job that their user runs."""

from pathlib import Path

import pytest
import torch
from torch import nn

import calc
from calc import Error, Scenario
from calc.cli import main

pytestmark = pytest.mark.frameworks

SCRIPT = """
import argparse, torch
argparse.ArgumentParser().parse_args()

class Lit(torch.nn.Linear):
    def training_step(self, batch): ...

def plain():
    return torch.nn.Linear(4, 4)

def lit():
    return Lit(4, 4)
"""


class Stage(nn.Module):
    """As diffusers writes a block: the switch is the stage's, and the checkpoints are its layers'."""

    def __init__(self):
        super().__init__()
        self.resnets = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))])
        self.attentions = nn.ModuleList([nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))])
        self.gradient_checkpointing = False

    def forward(self, x):
        for layer in (*self.resnets, *self.attentions):
            x = self._gradient_checkpointing_func(layer, x) if self.gradient_checkpointing else layer(x)
        return x


def test_checkpointing_takes_the_blocks_that_the_library_marks(tmp_path):
    module = nn.Sequential(Stage(), Stage(), Stage())
    calc.capture(module, torch.ones(2, 8)).save(tmp_path / "stages.onnx")
    result = calc.estimate(calc.load(tmp_path / "stages.onnx"), Scenario(mode="train", checkpointing="blocks"))
    assert "Checkpointing covers 6 blocks, from 0.resnets.0 to 2.attentions.0." in [note.text for note in result.notes]
    assert not module[0].gradient_checkpointing and not hasattr(module[0], "_gradient_checkpointing_func")


def test_a_train_method_that_trains_is_never_called():
    class Yolo(nn.Linear):
        def train(self, trainer=None, **options):
            raise AssertionError("a training run started")

    with pytest.raises(Error, match=r"Yolo\.train does more.*vramplan run"):
        calc.capture(nn.Sequential(Yolo(4, 4)), torch.ones(2, 4))


def test_a_tower_that_never_ran_is_named():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.ModuleDict({"text": nn.Linear(8, 8), "vision": nn.Sequential(nn.Linear(8, 8))})

        def forward(self, x):
            return self.model["text"](x)

    with pytest.warns(UserWarning, match="model.vision never ran"):
        model = calc.capture(Both(), torch.ones(2, 8))
    assert any(note.guess and "model.vision never ran" in note.text for note in calc.estimate(model).notes)


def test_the_command_keeps_its_arguments_to_itself_and_fails_without_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["vramplan", "capture", "--shape", "2x4"])
    Path("train.py").write_text(SCRIPT)
    assert main(["capture", "train.py:plain", "--shape", "2x4", "-o", "plain.onnx"]) == 0
    capsys.readouterr()
    assert main(["capture", "train.py:lit", "--shape", "2x4", "-o", "lit.onnx"]) == 1
    printed = capsys.readouterr()
    assert "--mode train" not in printed.out and "vramplan run" in printed.err
    with pytest.raises(Error, match=r"training_step.*vramplan run"):
        calc.estimate(calc.load("lit.onnx"), Scenario(mode="train"))


def test_two_models_that_train_are_refused():
    with pytest.raises(Error, match="vramplan run"):
        calc.estimate_together([(calc.load("8,8"), Scenario(mode="train"))] * 2)
