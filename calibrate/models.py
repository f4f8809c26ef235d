"""The reference models, and those that are held out for `calibrate check`.

They have no dropout, and keep in variables only what the simulator expects, so their ONNX graphs tell the whole
story: whatever a measurement adds to the estimate comes from the device. After a change, run
`python -m data.scripts.export_references`.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

CLASSES = 100
VOCABULARY = 4096
HEAD_WIDTH = 64


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.body(x))


class Skip(Residual):
    """A U-Net's level: what comes back from below is joined to what went down."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.width, self.causal = width, causal

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        heads = (batch, tokens, self.width // HEAD_WIDTH, HEAD_WIDTH)
        query, key, value = (each(x).view(heads).transpose(1, 2) for each in (self.query, self.key, self.value))
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        output: Tensor = self.out(mixed.transpose(1, 2).reshape(batch, tokens, self.width))
        return output


class FirstToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


class Patches(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, width, size, stride=size)

    def forward(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.projection(x).flatten(2).transpose(1, 2).contiguous()
        return tokens


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        layers = [*convolution(inputs, narrow, 1), *convolution(narrow, narrow, 3, stride)]
        self.body = nn.Sequential(*layers, *convolution(narrow, outputs, 1)[:-1])
        self.shortcut = nn.Sequential(*(convolution(inputs, outputs, 1, stride)[:-1] if inputs != outputs else []))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.relu(torch.add(self.body(x), self.shortcut(x)))
        return output


class SqueezeExcitation(nn.Module):
    """Its 1×1 convolutions see one pixel, so their weights are their largest tensors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        squeeze, excite = nn.Conv2d(width, width // 4, 1), nn.Conv2d(width // 4, width, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(inplace=True), excite, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return torch.mul(x, self.gate(x))


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.layers(x)[0]
        return output


def convolution(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1, dilation: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


def mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((1024, 2048, 2048, 1024)):
        layers += [nn.Linear(inputs, outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(1024, CLASSES))


def plain_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 48, 96, 192, 384)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *classifier(384))


def residual_cnn() -> nn.Module:
    def bottleneck(width: int, groups: int) -> nn.Module:
        narrow = width // 4
        middle = [*convolution(narrow, narrow, groups=groups), SqueezeExcitation(narrow)]
        return Residual(*convolution(width, narrow, 1), *middle, *convolution(narrow, width, 1))

    layers = convolution(3, 48, 7, stride=2)
    for inputs, outputs in pairwise((48, 192, 384, 768)):
        layers += [*convolution(inputs, outputs, stride=2), bottleneck(outputs, 1), bottleneck(outputs, 3)]
    return nn.Sequential(*layers, *classifier(768))


def depthwise_cnn() -> nn.Module:
    def inverted(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        wide = 4 * inputs
        depthwise = convolution(wide, wide, kernel, stride, groups=wide)
        return [*convolution(inputs, wide, 1), *depthwise, SqueezeExcitation(wide), *convolution(wide, outputs, 1)]

    layers = convolution(3, 24, stride=2)
    for inputs, outputs in pairwise((24, 40, 80, 160)):
        layers += [*inverted(inputs, outputs, 3, 2), Residual(*inverted(outputs, outputs, 7, 1))]
    return nn.Sequential(*layers, *classifier(160))


def unet() -> nn.Module:
    def level(width: int, depth: int) -> list[nn.Module]:
        """Takes and returns `width` channels."""
        if not depth:
            return convolution(width, width, dilation=2)
        down = [nn.MaxPool2d(2), *convolution(width, 2 * width)]
        up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        return [Skip(*down, *level(2 * width, depth - 1), up), *convolution(2 * width, width)]

    return nn.Sequential(*convolution(3, 32), *level(32, 3), nn.Conv2d(32, 8, 1))


def blocks(width: int, depth: int, causal: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [
            Residual(nn.LayerNorm(width), Attention(width, causal)),
            Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
        ]
    return nn.Sequential(*layers)


def transformer(width: int, causal: bool, depth: int = 3, vocabulary: int = VOCABULARY) -> list[nn.Module]:
    body = blocks(width, depth, causal)
    return [nn.Sequential(nn.Embedding(vocabulary, width), body), nn.LayerNorm(width)]


def encoder() -> nn.Module:
    return nn.Sequential(*transformer(512, causal=False), FirstToken(), nn.Linear(512, CLASSES))


def decoder() -> nn.Module:
    return nn.Sequential(*transformer(384, causal=True), nn.Linear(384, VOCABULARY))


def resnet50() -> nn.Module:
    layers, inputs = [*convolution(3, 64, 7, stride=2), nn.MaxPool2d(3, 2, 1)], 64
    for outputs, depth, stride in (256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2):
        layers += [Bottleneck(inputs, outputs, stride), *(Bottleneck(outputs, outputs, 1) for _ in range(depth - 1))]
        inputs = outputs
    return nn.Sequential(*layers, *classifier(2048))


def vgg11() -> nn.Module:
    """With BatchNorm, and a small head."""
    layers: list[nn.Module] = []
    for widths in (3, 64), (64, 128), (128, 256, 256), (256, 512, 512), (512, 512, 512):
        layers += [*(layer for pair in pairwise(widths) for layer in convolution(*pair)), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *classifier(512))


def regnet() -> nn.Module:
    """Grouped convolutions and squeeze-and-excitation, as in RegNetY."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        grouped = [*convolution(outputs, outputs, 3, stride, groups=outputs // 16), SqueezeExcitation(outputs)]
        return [*convolution(inputs, outputs, 1), *grouped, *convolution(outputs, outputs, 1)]

    layers = convolution(3, 32, stride=2)
    for inputs, outputs in pairwise((32, 64, 144, 320, 784)):
        layers += [*block(inputs, outputs, 2), Residual(*block(outputs, outputs, 1))]
    return nn.Sequential(*layers, *classifier(784))


def lstm() -> nn.Module:
    return nn.Sequential(nn.Embedding(VOCABULARY, 320), Recurrent(320), nn.Linear(640, CLASSES))


def vit() -> nn.Module:
    body = nn.Sequential(Patches(640, 16), blocks(640, 6, causal=False))
    return nn.Sequential(body, nn.LayerNorm(640), FirstToken(), nn.Linear(640, CLASSES))


def gpt() -> nn.Module:
    return nn.Sequential(*transformer(448, causal=True, depth=8, vocabulary=16384), nn.Linear(448, 16384))


_FITTED = (mlp, plain_cnn, residual_cnn, depthwise_cnn, unet, encoder, decoder)
_HELD_OUT = (resnet50, vgg11, regnet, vit, gpt, lstm)
BUILDERS = {each.__name__.replace("_", "-"): each for each in (*_FITTED, *_HELD_OUT)}
