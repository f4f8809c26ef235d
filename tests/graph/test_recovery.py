"""What the passes read from each exporter's files, and what they say about it."""

from collections import Counter
from functools import cache, partial

import onnx
import pytest
import torch
from torch import nn

import calc
from calc.graph import example
from calc.runtimes.registry import at_sizes
from calc.sources.onnx.recovery.scopes import scope_of
from tests.graph.graphs import proto
from tests.pytorch_sim.export import export, without_weights
from tests.pytorch_sim.models import ConvNet, Decoder

pytestmark = pytest.mark.frameworks

EXPORTERS = ["script", "dynamo"]
Untied, Eager = partial(Decoder, tied=False), partial(Decoder, fused=False)


@cache
def exported(build, exporter="script", opset=None):
    model = build()
    return export(model, model.examples, exporter, opset=opset)


def network_of(content, **settings):
    scenario = calc.Scenario(**{"mode": "train"} | settings)
    return (content if isinstance(content, calc.Model) else calc.load(content)).network(scenario).architecture


def kinds(network):
    return Counter(layer.kind for layer in network.layers)


def note_on(network, setting):
    (note,) = (note for note in network.notes if note.setting == setting)
    return note


def parameters(content, **settings):
    rows = calc.estimate(calc.load(content), calc.Scenario(**settings)).weights
    return sum(row.parameters for row in rows if row.trainable)


def stripped(content):
    """As an obfuscator leaves it: numbers for names, and no producer."""
    model = onnx.load_from_string(content)
    model.producer_name, numbers = "", {"": ""}
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = numbers.setdefault(value.name, str(len(numbers)))
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [numbers.setdefault(name, str(len(numbers))) for name in names]
    return model.SerializeToString()


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("build", [ConvNet, Decoder])
def test_the_parameters_are_the_models(build, exporter):
    assert parameters(exported(build, exporter)) == sum(each.numel() for each in build().parameters())


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_folded_batchnorm_is_restored_on_evidence_and_can_be_overruled(exporter):
    network = network_of(exported(ConvNet, exporter))
    assert kinds(network)["BatchNormalization"] == 9
    assert not note_on(network, "batchnorm").guess
    assert not kinds(network_of(exported(ConvNet, exporter), batchnorm=False))["BatchNormalization"]


def test_without_names_batchnorm_is_a_guess():
    network = network_of(stripped(exported(ConvNet)))
    assert kinds(network)["BatchNormalization"] == 9
    assert note_on(network, "batchnorm").guess


def test_a_convolution_with_its_own_bias_gets_batchnorm_only_when_asked():
    assert not kinds(network_of(example("vgg16")))["BatchNormalization"]
    assert kinds(network_of(example("vgg16"), batchnorm=True))["BatchNormalization"] == 13


@pytest.mark.parametrize(
    ("producer", "bias", "restored"),
    [
        ("tf2onnx", "model/conv1_bn/FusedBatchNormV3_bias_fused_bn", True),
        ("tf2onnx", "model/conv1/BiasAdd/ReadVariableOp:0", False),
        ("PaddlePaddle", "batch_norm_0.b_0", True),
        ("PaddlePaddle", "conv2d_0.b_0", False),
    ],
)
def test_other_exporters_names_are_evidence(producer, bias, restored):
    text = f'g (float[1,3,16,16] x) => (float y) {{ c = Conv(x, kernel, "{bias}") y = Relu(c) }}'
    model = proto(text, **{"kernel": (8, 3, 3, 3), bias: (8,)})
    model.producer_name = producer
    assert kinds(network_of(model.SerializeToString()))["BatchNormalization"] == restored


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_fused_attention_is_recognised(exporter):
    found = kinds(network_of(exported(Decoder, exporter)))
    assert (found["Attention"], found["Softmax"]) == (4, 0)


def test_eager_attention_stays_as_written():
    network = network_of(exported(Eager))
    assert (kinds(network)["Attention"], kinds(network)["Softmax"]) == (0, 4)
    assert "step by step" in note_on(network, "attention").text


@pytest.mark.parametrize("content", [partial(exported, Decoder, opset=14), lambda: stripped(exported(Decoder))])
def test_spelt_out_kernels_are_one_layer_each(content):
    found = kinds(network_of(content()))
    assert (found["LayerNormalization"], found["Gelu"], found["Linear"], found["Attention"]) == (9, 4, 25, 4)


def test_what_the_model_spells_out_itself_runs_step_by_step():
    assert not kinds(network_of(example("gpt2")))["Gelu"]
    assert kinds(network_of(example("gpt2")))["Tanh"] == 12


@pytest.mark.parametrize(("build", "tied"), [(Decoder, True), (Untied, False)])
def test_sampled_bytes_settle_whether_embeddings_are_tied(build, tied):
    note = note_on(network_of(exported(build)), "tied_embeddings")
    assert ("shares" in note.text, note.guess) == (tied, False)


def test_without_the_bytes_tying_is_a_guess_and_the_range_covers_the_other_case():
    job = calc.Scenario(mode="train", batch=1)
    guessed, known = (calc.estimate(calc.load(form(exported(Decoder))), job) for form in (without_weights, bytes))
    untied = calc.estimate(calc.load(exported(Untied)), job)
    assert any(note.guess and note.setting == "tied_embeddings" for note in guessed.notes)
    assert guessed.process_bytes == known.process_bytes
    assert guessed.high_bytes - known.high_bytes == pytest.approx(
        untied.allocated_bytes - known.allocated_bytes, rel=0.1
    )


def test_a_masked_language_model_is_taken_to_tie_however_small_its_table():
    head = [nn.Linear(512, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 100)]
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 512), nn.Linear(512, 512), *head)
    model[-1].weight = model[0].weight
    content = without_weights(export(model, (torch.zeros(2, 8, dtype=torch.long),)))
    assert parameters(content) == sum(each.numel() for each in model.parameters())


def test_a_buffer_is_not_a_parameter_whatever_its_name():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.angles = nn.Linear(64, 64), nn.Module()
            self.angles.table = nn.Buffer(torch.rand(256, 128))

        def forward(self, x):
            sine, cosine = self.angles.table.chunk(2, -1)
            return self.linear(x) * sine + x * cosine

    assert parameters(export(Rotary(), (torch.zeros(2, 256, 64),), "dynamo")) == 64 * 64 + 64


def test_a_module_that_runs_twice_has_one_set_of_weights():
    linear = nn.Linear(64, 64)
    content = export(nn.Sequential(linear, nn.Tanh(), linear), (torch.zeros(2, 8, 64),))
    assert parameters(content) == 64 * 64 + 64


@pytest.mark.parametrize(("name", "dropouts"), [("bert", 25), ("gpt2", 25), ("vit", 0), ("smollm2", 0), ("vgg16", 2)])
def test_dropout_is_guessed_from_the_kind_of_model(name, dropouts):
    network = network_of(example(name))
    assert kinds(network)["Dropout"] == dropouts
    assert note_on(network, "dropout").guess
    assert ("dropout" in network.assumptions) == (not dropouts)
    assert not kinds(network_of(example(name), mode="infer"))["Dropout"]


@pytest.mark.parametrize(("name", "blocks"), [("resnet50", 16), ("bert", 12), ("gpt2", 12), ("convnext", 18)])
def test_repeated_blocks_are_the_models_own(name, blocks):
    assert len(network_of(example(name)).blocks) == blocks


def test_blocks_are_found_without_names():
    blocks = network_of(stripped(exported(ConvNet))).blocks
    assert len(blocks) > 1
    assert all(block.module.startswith("segment") for block in blocks)


def test_scopes_come_from_the_older_exporters_names():
    nodes = at_sizes(calc.load(exported(ConvNet)), calc.Scenario()).nodes
    assert ("blocks", "blocks.2", "blocks.2.conv1") in map(scope_of, nodes)


def test_nn_transformer_trains_with_its_default_dropout():
    content = export(nn.Sequential(nn.TransformerEncoderLayer(64, 4, 128)), (torch.zeros(2, 16, 64),))
    assert kinds(network_of(content))["Dropout"] >= 3
