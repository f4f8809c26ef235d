"""What capturing promises, apart from the peak itself."""

import copy
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import calc
from calc.cli import main
from calc.graph import example
from calc.graph import mlp as perceptron
from calc.sources.capture.model import MODES
from calc.sources.capture.observing.kernels import LOWERINGS
from calc.sources.capture.observing.operators import _TRANSLATORS
from calc.sources.capture.observing.tensors import dtype_of
from tests.capturing.modules import CASES, EveryKind, Features, FrozenTable, Selecting, Swish, Tied, UnusedHeads, mlp

pytestmark = pytest.mark.frameworks

TRAIN = calc.Scenario(mode="train", batch=64, gpu="a100-80gb", calibration="none")
VERSION_1 = Path(__file__).with_name("capture-v1.onnx")


class Calling(nn.Module):
    """A module whose forward is the function given."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def peak(model, **changes):
    return calc.estimate(model, replace(TRAIN, **changes)).allocated_bytes


def notes(model, guess, **changes):
    return " ".join(note.text for note in calc.estimate(model, replace(TRAIN, **changes)).notes if note.guess == guess)


@pytest.fixture(scope="module")
def features():
    return calc.capture(Features(), torch.rand(2, 3, 32, 32))


def test_the_module_is_left_as_it_was():
    def forward(self, x):
        self.seen.append(x)
        self.cached = self.norm(self.layer(x)) * random.random() + torch.rand(8)
        return self.cached[self.cached > 0].sum()  # it needs values, so one pass really computes

    module = Calling(forward, layer=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), seen=[])
    module.layer.eval()
    module.layer.bias.grad = gradient = torch.ones(8)
    x = torch.rand(4, 8)
    before, weight, state = copy.deepcopy(module.state_dict()), module.layer.weight, torch.get_rng_state()
    python_state, forward_of_function = random.getstate(), Swish.forward
    calc.capture(module, x)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.layer.weight is weight and weight.grad is None and module.layer.bias.grad is gradient
    assert [each.training for each in module.modules()] == [True, False, True]
    assert module.seen == [] and not hasattr(module, "cached")
    assert torch.equal(torch.get_rng_state(), state) and random.getstate() == python_state
    assert Swish.forward is forward_of_function
    module(x).backward()
    assert weight.grad is not None


def test_a_part_that_was_loaded_in_evaluation_mode_trains():
    module, x = nn.Sequential(nn.Linear(8, 4096), nn.Dropout(), nn.Linear(4096, 2)), torch.rand(2, 8)
    whole = peak(calc.capture(module, x))
    module[1].eval()  # as from_pretrained leaves it
    assert peak(calc.capture(module, x)) == whole


def test_the_meta_device_gives_the_same(features):
    with torch.device("meta"):
        assert peak(calc.capture(Features(), torch.empty(2, 3, 32, 32))) == peak(features)


def test_inputs_may_be_named_and_a_batch_may_be_one(features):
    with torch.inference_mode():
        model = calc.capture(Features(), images=torch.rand(1, 3, 32, 32))
    assert calc.sizes(model).batch == 1
    assert peak(model) == peak(features)


def test_other_image_sizes_round_as_the_module_does():
    def forward(self, x):
        x = nn.functional.max_pool2d(self.conv(x), 3, 2, ceil_mode=True)
        tokens = nn.functional.pad(x, (0, -x.shape[3] % 7, 0, -x.shape[2] % 7)).flatten(2)
        return torch.cat([tokens[..., :1], tokens], 2).mT.reshape(-1, 8)

    module = Calling(forward, conv=nn.Conv2d(3, 8, 5, 2))
    model = calc.capture(module, torch.rand(2, 3, 64, 64))
    for image in [(33, 47), (540, 961)]:
        last = calc.tensors(model, calc.Scenario(batch=3, image=image))["/reshape"]
        assert last.exact and last.shape == module(torch.rand(3, 3, *image)).shape


def test_a_size_that_the_module_refuses_is_refused():
    model = calc.capture(nn.Sequential(nn.Flatten(), nn.Linear(192, 10)), torch.rand(2, 3, 8, 8))
    assert peak(model, image=(8, 8)) == peak(model)
    with pytest.raises(calc.Error, match="did not run alike at another image size"):
        peak(model, image=(16, 16))


def test_frozen_shared_and_unused_weights():
    def rows(module, example):
        return {row.name: row for row in calc.estimate(calc.capture(module, example), TRAIN).weights}

    ids = torch.zeros(2, 10, dtype=torch.long)
    assert not rows(FrozenTable(), ids)["table.weight"].trainable
    assert "head.weight" not in rows(Tied(), ids)
    assert rows(UnusedHeads(), torch.rand(2, 256))["never_called.weight"].parameters == 8000 * 1024


def test_the_loss_is_the_modules_own_or_else_the_default(features):
    assert "its own loss" in notes(calc.capture(Tied(), torch.zeros(2, 10, dtype=torch.long)), guess=False)
    assert "cross-entropy" in notes(features, guess=True)


def test_an_exports_guesses_name_the_remedy(features):
    assert "calc.capture" in notes(example("resnet18"), guess=False)
    assert "calc.capture" not in notes(example("resnet18"), guess=False, mode="infer")
    assert "calc.capture" not in notes(features, guess=False)


def test_sizes_that_depend_on_values_scale_with_the_batch_as_a_guess():
    module, points = Selecting(), torch.randn(2, 500, 16)
    model, chosen = calc.capture(module, points), int((module.score(points) > 0).sum())
    selected = calc.tensors(model, calc.Scenario(batch=64))["/index"]
    assert selected.shape == (32 * chosen, 16) and not selected.exact
    assert "depend on values" in notes(model, guess=True)


def test_each_sample_keeps_its_own_share_of_a_mask():
    def forward(self, x):
        return sum(self.layer(each[each[:, 0] > 0]).sum() for each in x)

    x = torch.zeros(3, 10, 4)
    x[0, :1] = x[1, :2] = x[2, :7] = 1
    found = calc.tensors(calc.capture(Calling(forward, layer=nn.Linear(4, 4)), x))
    assert [found[name].shape[0] for name in ("/index", "/index.1", "/index.2")] == [1, 2, 7]


@pytest.mark.parametrize("name", ["per-sample", "listed"])
def test_the_examples_batch_does_not_matter_to_a_loop_over_samples(name):
    build, makers, _ = CASES[name]
    small, large = (calc.capture(build(), *(make(batch, "cpu") for make in makers)) for batch in (2, 6))
    for batch in (2, 3, 9):
        assert peak(large, batch=batch) == pytest.approx(peak(small, batch=batch), rel=0.002)


def test_the_batch_of_a_sequence_first_model_is_its_second_axis():
    def model(batch_first):
        return nn.TransformerEncoderLayer(64, 4, batch_first=batch_first)

    first, second = calc.capture(model(True), torch.rand(2, 20, 64)), calc.capture(model(False), torch.rand(20, 2, 64))
    assert calc.sizes(second) == calc.sizes(first)
    assert peak(second, sequence=300) == pytest.approx(peak(first, sequence=300), rel=0.05)
    turned = Calling(lambda self, x: self.layer(x.transpose(0, 1)), layer=model(False))
    assert calc.sizes(calc.capture(turned, torch.rand(2, 20, 64))) == calc.sizes(first)


def test_packed_sequences_follow_the_batch():
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    module = Calling(forward, rnn=nn.LSTM(8, 16, bidirectional=True))
    model = calc.capture(module, torch.rand(2, 10, 8), torch.tensor([7, 10]))
    assert calc.tensors(model, calc.Scenario(batch=64))["rnn/lstm"].shape == (32 * 17, 32)
    assert "Packed sequences" in notes(model, guess=True)


def test_an_input_that_does_not_follow_the_batch_is_a_guess():
    module = Calling(lambda self, x, edges: self.layer(x)[edges[0]], layer=nn.Linear(8, 8))
    model = calc.capture(module, torch.rand(5, 8), torch.zeros(2, 30, dtype=torch.long))
    assert "input_1 is taken" in notes(model, guess=True)
    assert "input_1" not in notes(model, guess=True, batch=5)


def test_calls_that_only_larger_sizes_make_are_a_guess(features):
    def forward(self, x):
        if len(x) > 5:
            x.clone()
        return self.layer(x)

    assert "left out" in notes(calc.capture(Calling(forward, layer=nn.Linear(8, 8)), torch.rand(2, 8)), guess=True)
    assert "left out" not in notes(features, guess=True)


def test_a_compiled_module_is_captured_as_it_was_written(features):
    assert peak(calc.capture(torch.compile(Features()), torch.rand(2, 3, 32, 32))) == peak(features)


def test_the_what_ifs_apply():
    stack = nn.Sequential(*(mlp(256, 1024, 256) for _ in range(6)))
    model, job = calc.capture(stack, torch.rand(2, 50, 256)), {"batch": 256}
    plain = peak(model, **job)
    for change in ({"checkpointing": "blocks"}, {"freeze": "3"}, {"cut": "2"}, {"precision": "bf16"}):
        assert peak(model, **job, **change) < 0.9 * plain, change
    assert peak(model, batch=1, lora=4) < 0.5 * peak(model, batch=1)
    assert peak(model, batch=1, strategy="fsdp", gpus=4) < peak(model, batch=1, strategy="ddp", gpus=4)
    assert peak(model, **job, strategy="split", gpus=2) < plain
    assert peak(model, mode="infer", batch=1, quantize="int8") < peak(model, mode="infer", batch=1)
    most = calc.largest_batch(model, replace(TRAIN, gpu="t4"))
    assert peak(model, batch=most) < 16 * 2**30 < peak(model, batch=2 * most)


def test_a_reentrant_checkpoint_counts():
    def captured(call):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = call(block, x)
            return x

        blocks = nn.ModuleList(mlp(64, 4096, 64) for _ in range(4))
        return calc.capture(Calling(forward, first=nn.Linear(64, 64), blocks=blocks), torch.rand(2, 64))

    plain, reentrant = captured(lambda block, x: block(x)), captured(lambda *a: checkpoint(*a, use_reentrant=True))
    assert peak(reentrant, batch=4096) < 0.5 * peak(plain, batch=4096)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Linear(8, 4), nn.Sequential(nn.Linear(5, 2))), r"in layer 1\.0: RuntimeError"),
        (nn.Sequential(Calling(lambda _, x: x * self_made(x))), "in layer 0: it runs a backward pass"),
        (nn.Sequential(nn.Linear(8, 8, device="meta"), Calling(lambda _, x: x[x > 0])), "in layer 1: it reads values"),
        (Calling(lambda _, x: None), "returns no tensor"),
        (nn.LazyLinear(3), "lazy layers"),
        ("model.pt", "Expected a torch.nn.Module"),
    ],
)
def test_what_cannot_be_followed_gets_one_error(module, message):
    with pytest.raises(calc.Error, match=message):
        calc.capture(module, torch.rand(2, 8))


def self_made(x):
    return torch.autograd.grad(x.sum(), x)[0]


def test_a_mode_that_fails_is_refused_and_the_other_works():
    module = Calling(lambda self, x: self.layer(x[:, :3] if self.training else x), layer=nn.Linear(8, 2))
    with pytest.warns(UserWarning, match="lacks training mode"):
        model = calc.capture(module, torch.rand(2, 8))
    assert peak(model, mode="infer") > 0
    with pytest.raises(calc.Error, match="failed in training mode, in layer layer"):
        peak(model)


def test_the_file_is_small_valid_and_read_without_torch(features, tmp_path):
    path = tmp_path / "mine.onnx"
    features.save(path)
    onnx.checker.check_model(path)
    content = path.read_bytes()
    assert len(content) < 26_000 and b"modules.py" not in content and b"tests" not in content
    code = f"""import sys; sys.modules["torch"] = None; import calc
print(calc.estimate(calc.load({str(path)!r}), calc.Scenario(**{TRAIN.settings()})).allocated_bytes)"""
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) == peak(features)


def test_a_file_of_version_1_still_opens(features):
    """It is `Features` at 2×3×32×32. Never write it again."""
    assert peak(calc.load(VERSION_1), image=(50, 70)) == peak(features, image=(50, 70))


def test_the_stored_fixtures_are_what_a_capture_gives_today():
    fresh = calc.capture(EveryKind(), torch.rand(2, 4, 8, 8), torch.ones(2, 6, dtype=torch.long))
    stored = calc.load(VERSION_1.with_name("every-kind-v1.onnx"))
    assert [peak(stored, mode=mode) for mode in MODES] == [peak(fresh, mode=mode) for mode in MODES]


def test_every_type_of_torch_is_known_by_its_name():
    for each in {each for each in vars(torch).values() if isinstance(each, torch.dtype)}:
        assert dtype_of(each)[1:] == (each.itemsize * 8, each.is_floating_point or each.is_complex), each


def test_every_operator_with_a_rule_is_still_in_torch():
    assert not [name for name in (*_TRANSLATORS, *LOWERINGS) if not hasattr(torch.ops.aten, name)]


def test_checkpoints_that_torch_has_renamed_are_refused(monkeypatch):
    monkeypatch.setattr("calc.sources.capture.observing.interception._CHECKPOINTS", ("gone",))
    module = Calling(lambda self, x: checkpoint(self.block, x, use_reentrant=False), block=mlp(8, 8, 8))
    with pytest.raises(calc.Error, match=r"checkpoints of PyTorch .* can't be followed"):
        calc.capture(module, torch.rand(2, 8))
    assert peak(calc.capture(module.block, torch.rand(2, 8))) > 0


def test_only_a_capture_can_be_saved(tmp_path):
    with pytest.raises(calc.Error, match=r"Only a model from calc\.capture"):
        perceptron("4, 2").save(tmp_path / "mlp.onnx")


def test_the_command(features, tmp_path, capsys):
    path = str(tmp_path / "mine.onnx")
    for _ in range(2):  # it replaces its own file
        assert main(["capture", "tests.capturing.modules:Features", "--shape", "2x3x32x32", "--meta", "-o", path]) == 0
    assert "images (batch×3×height×width)" in capsys.readouterr().out
    assert peak(calc.load(path)) == peak(features)
    assert main(["plan", path, "--mode", "train", "--batch", "4096", "--image", "512", "--gpu", "t4", "--quick"]) == 1
    assert main(["layers", path, "--mode", "train"]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tests.capturing.modules:Featurs", "--shape", "2x3"], "Did you mean Features?"),
        (["tests.capturing.modules:Features"], "Give an example of each input"),
        (["tests.capturing.modules:Features", "--shape", "2x3:long_int"], "not one of PyTorch's types"),
        (["no_such_package:build", "--shape", "2x3"], "ModuleNotFoundError"),
        (["model.py", "--shape", "2x3"], "like model.py:build"),
    ],
)
def test_the_command_names_the_mistake(words, message, tmp_path, capsys):
    assert main(["capture", *words, "-o", str(tmp_path / "mine.onnx")]) == 2
    assert message in capsys.readouterr().err


def test_the_command_never_replaces_an_export(tmp_path, capsys):
    path = tmp_path / "export.onnx"
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "export", [x], [y])
    path.write_bytes(content := onnx.helper.make_model(graph).SerializeToString())
    assert main(["capture", "tests.capturing.modules:Features", "--shape", "2x3x8x8", "-o", str(path)]) == 2
    assert "may hold weights" in capsys.readouterr().err and path.read_bytes() == content


def test_the_command_builds_experts_in_float32_and_says_what_it_ignores(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(architectures=["MixtralForCausalLM"], num_hidden_layers=1)
    config.quantization_config = {"quant_method": "awq"}
    config.save_pretrained(tmp_path)
    assert main(["capture", str(tmp_path), "-o", str(tmp_path / "experts.onnx")]) == 0
    assert "captured unquantised" in capsys.readouterr().err
    assert peak(calc.load(tmp_path / "experts.onnx"), batch=1) > 16 * 8 * 3 * 4096 * 14336


def test_the_command_builds_a_model_of_transformers_from_its_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 2, "vocab_size": 32000}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    assert main(["capture", str(tmp_path), "-o", str(tmp_path / "llama.onnx")]) == 0
    model = calc.load(tmp_path / "llama.onnx")
    rows = calc.estimate(model, replace(TRAIN, batch=1, sequence=2048)).weights
    assert sum(row.parameters for row in rows) == 2 * 32000 * 4096 + 2 * 4096 * (4 * 4096 + 3 * 11008 + 2) + 4096
    assert {row.dtype for row in rows if row.parameters} == {"bfloat16"}
    assert "its own loss" in notes(model, guess=False)
