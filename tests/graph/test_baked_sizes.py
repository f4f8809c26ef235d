"""Sizes that an export baked in. A real export at one size must give the shapes of a real export at another."""

import io
import warnings

import numpy as np
import pytest

from calc.graph import load
from calc.network.shapes import CannotRun
from tests.graph.graphs import model, shape, sized

pytestmark = pytest.mark.frameworks

torch = pytest.importorskip("torch")
nn = torch.nn

COMPUTING = ("Concat", "Conv", "Gemm", "LSTM", "MatMul", "Relu", "Resize", "Softmax", "Transpose")


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run, self.token = run, nn.Parameter(torch.rand(1, 1, 8))
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.run(self, x)


def extents(x):
    """As plain numbers, which the export bakes in."""
    return [int(extent) for extent in x.shape]


def class_token(net, x):
    tokens = torch.cat([net.token.expand(extents(x)[0], -1, -1), x], 1)
    return net.encoder(tokens)[:, 0]


def shuffle(net, x):
    batch, channels, height, width = extents(x)
    shuffled = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)
    return net.conv(shuffled).relu()


def windows(net, x):
    batch, height, width, channels = extents(x)
    parts = x.view(batch, height // 2, 2, width // 2, 2, channels).transpose(2, 3).reshape(-1, 4, channels)
    scores = (parts @ parts.transpose(1, 2)).view(batch, -1, 4, 4) + torch.ones(1, height * width // 4, 4, 4)
    return (scores.view(-1, 4, 4).softmax(-1) @ parts).view(batch, -1).relu()


def last_token(net, x):
    return net.head(x[torch.arange(extents(x)[0]), x.sum(-1).argmax(1)])


def segmenter(net, x):
    features = net.norm(net.conv(x))
    pooled = nn.functional.avg_pool2d(features, extents(features)[2:]).view(extents(x)[0], -1).relu()
    return nn.functional.interpolate(features * pooled[..., None, None], extents(x)[2:], mode="bilinear")


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


NETS = {
    "class token": (lambda: Net(class_token, encoder=encoder()), (5, 8)),
    "channel shuffle": (lambda: Net(shuffle, conv=nn.Conv2d(4, 4, 1)), (4, 6, 6)),
    "windows": (lambda: Net(windows), (4, 6, 3)),
    "recurrent": (lambda: Net(lambda net, x: net.lstm(x)[0].relu(), lstm=nn.LSTM(8, 4, 2, batch_first=True)), (5, 8)),
    "last token": (lambda: Net(last_token, head=nn.Linear(8, 2)), (5, 8)),
    "segmenter": (lambda: Net(segmenter, conv=nn.Conv2d(3, 8, 3, 2), norm=nn.GroupNorm(2, 8)), (3, 12, 12)),
}


def exported(name, *input_shape):
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(NETS[name][0]().eval(), (torch.rand(input_shape),), content, dynamo=False, opset_version=17)
    return load(content.getvalue())


def computed(graph):
    assert all(tensor.exact for tensor in graph.tensors.values())
    names = [node.outputs[0] for node in graph.nodes if node.op in COMPUTING] + list(graph.outputs)
    return [graph.tensors[name].shape for name in names if graph.tensors[name].dtype.floating]


@pytest.mark.parametrize("name", NETS)
def test_a_baked_batch_is_rederived_both_ways(name):
    one, three = (exported(name, batch, *NETS[name][1]) for batch in (1, 3))
    assert computed(sized(one, batch=3)) == computed(sized(three))
    assert computed(sized(three, batch=1)) == computed(sized(one))
    assert computed(sized(three, batch=8)) == computed(sized(one, batch=8))
    assert "exported at batch 1" in sized(one, batch=3).notes[0].text


@pytest.mark.parametrize(("name", "channels"), [("segmenter", 3), ("channel shuffle", 4)])
def test_a_baked_image_size_is_rederived(name, channels):
    small, large = exported(name, 1, channels, 12, 12), exported(name, 2, channels, 20, 34)
    assert computed(sized(small, batch=2, image=(20, 34))) == computed(sized(large))


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("Reshape(x, a)", [[1, 3, 2, 4, -1]]),
        ('Resize(x, "", "", a)', [[1, 3, 20, 20]]),
        ("Slice(x, a, b, c)", [[1], [7], [2]]),
        ("Gather<axis = 2>(x, a)", [[0, 2, 4, 6]]),
    ],
)
def test_a_baked_image_size_is_refused_where_it_would_be_a_guess(node, constants):
    weights = dict(zip("abc", map(np.array, constants), strict=False))
    loaded = model(f"g (float[1, 3, 8, 8] x) => (y) {{ y = {node} }}", **weights)
    with pytest.raises(CannotRun, match=r"baked in.*nearest size that works is image 8×8.*export"):
        sized(loaded, image=16)


def test_a_batch_that_is_declared_free_but_baked_in():
    loaded = model("g (float[n, 2, 3] x) => (y) { y = Reshape(x, target) }", target=np.array([1, 6]))
    assert shape(loaded, batch=4) == (4, 6)
    assert sized(loaded, batch=4).tensors["target"].value.tolist() == [4, 6]


def test_another_reading_is_tried_where_the_likeliest_fails():
    """The leading 1 is not the batch here, which only the Squeeze shows."""
    loaded = model(
        "g (float[1, 6] x) => (y) { a = Reshape(x, target)  y = Squeeze(a, first) }",
        target=np.array([1, 1, 6]),
        first=np.array([0]),
    )
    assert shape(loaded, batch=4) == (4, 6)


@pytest.mark.parametrize("unwrap", ["Squeeze(x, first)", "Gather(x, zero)"])
def test_a_model_for_one_sample_is_scaled_as_a_guess(unwrap):
    loaded = model(
        f"g (float[1, 3, 8, 8] x) => (y) {{ a = {unwrap}  b = Sub(a, mean)  c = Unsqueeze(b, first)  y = Conv(c, w) }}",
        first=np.array([0]),
        zero=np.array(0),
        mean=(3, 1, 1),
        w=(5, 3, 1, 1),
    )
    graph = sized(loaded, batch=4)
    assert (graph.tensors["y"].shape, graph.tensors["y"].exact) == ((4, 5, 8, 8), False)
    assert any(note.guess and "per sample" in note.text for note in graph.notes)
