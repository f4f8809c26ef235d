"""A small module for each rule. A learnt scale comes first, so that the layer's input needs a gradient."""

import torch
from torch import nn
from torch.nn import functional as F

IMAGE, TOKENS = (16, 64, 64), (96, 256)


class Formula(nn.Module):
    def __init__(self, function, modules):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.inner)


class Case(nn.Module):
    def __init__(self, shape, function, *modules):
        super().__init__()
        self.shape, self.formula = shape, Formula(function, modules)
        self.scale = nn.Parameter(torch.ones(shape[-1]))

    def forward(self, x):
        return self.formula(x * self.scale)


def on(shape, *modules):
    return Case(shape, lambda x, layers: layers(x), nn.Sequential(*modules))


def heads(x):
    return x.view(x.shape[0], 96, 4, 64).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.query, self.key, self.value, self.out = (nn.Linear(256, 256) for _ in range(4))

    def forward(self, x):
        query, key, value = heads(self.query(x)), heads(self.key(x)), heads(self.value(x))
        return self.out(self.attend(query, key, value).transpose(1, 2).reshape(x.shape))


class RootMeanSquareNorm(nn.Module):
    def forward(self, x):
        dtype, x = x.dtype, x.float()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x.to(dtype)


class HandwrittenLayerNorm(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return (x - mean) / torch.sqrt(variance + 1e-6)


class Lookup(nn.Module):
    shape = (512,)

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 256)

    def forward(self, ids):
        return self.table(ids)


def assigned(x):
    x[:, :4] = x[:, 4:8].tanh()
    return x


def convolutions(activation):
    return on(IMAGE, nn.Conv2d(16, 32, 3, bias=False), nn.BatchNorm2d(32), activation, nn.Conv2d(32, 32, 3))


CASES = {
    "linear": on(TOKENS, nn.Linear(256, 1024)),
    "linear without bias": on(TOKENS, nn.Linear(256, 1024, bias=False)),
    "linear on a transposed input": Case(TOKENS, lambda x, linear: linear(x.transpose(1, 2)), nn.Linear(96, 512)),
    "batched product": Case(TOKENS, lambda x: x.transpose(1, 2) @ x),
    "einsum": Case(TOKENS, lambda x: torch.einsum("bid,bjd->bij", x, x)),
    "convolution": on(IMAGE, nn.Conv2d(16, 32, 3)),
    "depthwise convolution": on(IMAGE, nn.Conv2d(16, 16, 3, groups=16)),
    "transposed convolution": on(IMAGE, nn.ConvTranspose2d(16, 8, 2, 2)),
    "convolution in one dimension": on(TOKENS, nn.Conv1d(96, 128, 3)),
    "convolution in three dimensions": on((4, 16, 32, 32), nn.Conv3d(4, 8, 3)),
    "channels-last convolution": Case((64, 64, 16), lambda x, conv: conv(x.permute(0, 3, 1, 2)), nn.Conv2d(16, 32, 3)),
    "folded batch norm and relu": convolutions(nn.ReLU(inplace=True)),
    "relu6 in place": convolutions(nn.ReLU6(inplace=True)),
    "silu in place": convolutions(nn.SiLU(inplace=True)),
    "hardswish in place": convolutions(nn.Hardswish(inplace=True)),
    "leaky relu in place": convolutions(nn.LeakyReLU(inplace=True)),
    "batch norm": on(IMAGE, nn.BatchNorm2d(16)),
    "layer norm": on(TOKENS, nn.LayerNorm(256)),
    "group norm": on(IMAGE, nn.GroupNorm(4, 16)),
    "instance norm": on(IMAGE, nn.InstanceNorm2d(16, affine=True)),
    "in place after instance norm": on(
        IMAGE, nn.Conv2d(16, 32, 3), nn.InstanceNorm2d(32, affine=True), nn.LeakyReLU(inplace=True), nn.Conv2d(32, 1, 3)
    ),
    "rms norm written out": on(TOKENS, nn.Linear(256, 256), RootMeanSquareNorm()),
    "layer norm written out": on(TOKENS, HandwrittenLayerNorm()),
    "softmax": on(TOKENS, nn.Linear(256, 256), nn.Softmax(-1)),
    "softmax in float32": Case(TOKENS, lambda x: x.softmax(-1, dtype=torch.float32).to(x.dtype).tanh()),
    "log softmax": on(TOKENS, nn.LogSoftmax(-1)),
    "gelu": on(TOKENS, nn.GELU()),
    "tanh gelu": on(TOKENS, nn.GELU("tanh")),
    "mish": on(TOKENS, nn.Mish()),
    "sigmoid and tanh": on(TOKENS, nn.Sigmoid(), nn.Tanh()),
    "elu and softplus": on(TOKENS, nn.ELU(), nn.Softplus()),
    "prelu": on(IMAGE, nn.PReLU(16)),
    "exp and log": Case(TOKENS, lambda x: x.exp().log()),
    "square root": Case(TOKENS, torch.sqrt),
    "sine": Case(TOKENS, torch.sin),
    "power": Case(TOKENS, lambda x: x**3),
    "residual sum": Case(TOKENS, lambda x: x + x.tanh()),
    "difference": Case(TOKENS, lambda x: x - x.tanh()),
    "gate": Case(IMAGE, lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "quotient": Case(TOKENS, lambda x: x / x.sum(-1, keepdim=True)),
    "where": Case(TOKENS, lambda x: torch.where(x > 0, x, x.tanh())),
    "maximum along an axis": Case(TOKENS, lambda x: x.max(1, keepdim=True)[0] + x),
    "max pool": on(IMAGE, nn.MaxPool2d(2)),
    "average pool": on(IMAGE, nn.AvgPool2d(2)),
    "global average pool": on(IMAGE, nn.AdaptiveAvgPool2d(1)),
    "nearest upsampling": on(IMAGE, nn.Upsample(scale_factor=2)),
    "bilinear upsampling": on(IMAGE, nn.Conv2d(16, 16, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
    "pixel shuffle": on(IMAGE, nn.PixelShuffle(2), nn.Tanh()),
    "zero padding": on(IMAGE, nn.ZeroPad2d(2), nn.Tanh()),
    "reflection padding": on(IMAGE, nn.ReflectionPad2d(2), nn.Tanh()),
    "reshape that copies": Case(IMAGE, lambda x: x.permute(0, 2, 1, 3).flatten(1).tanh()),
    "reshape that does not": Case(IMAGE, lambda x: x.flatten(2).transpose(1, 2).tanh()),
    "slice": Case(TOKENS, lambda x: x[:, 1:, :128].tanh()),
    "select": Case(IMAGE, lambda x: x[:, 0].tanh()),
    "split and concatenate": Case(IMAGE, lambda x: torch.cat(x.split(8, 1)[::-1], 1).tanh()),
    "assignment to a slice": Case(IMAGE, assigned),
    "roll": Case(IMAGE, lambda x: x.roll(3, 2).tanh()),
    "embedding": Lookup(),
    "fused attention": on(TOKENS, Attention(F.scaled_dot_product_attention)),
    "causal attention": on(TOKENS, Attention(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))),
    "eager attention": on(TOKENS, Attention(lambda q, k, v: (q @ k.transpose(2, 3) / 8).softmax(-1) @ v)),
}
