"""Small models whose exports hide something that decides the peak."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d, nms


class ConvBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1, norm=nn.BatchNorm2d, activation=nn.SiLU):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.act = activation(inplace=True)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Shortcut(nn.Module):
    def __init__(self, width, **options):
        super().__init__()
        self.first, self.second = ConvBlock(width, width, **options), ConvBlock(width, width, **options)

    def forward(self, x):
        return x + self.second(self.first(x))


def backbone(**options):
    stem = [ConvBlock(3, 32, 2, **options), ConvBlock(32, 64, 2, **options), Shortcut(64, **options)]
    later = [layer for _ in range(2) for layer in (ConvBlock(64, 64, 2, **options), Shortcut(64, **options))]
    return nn.Sequential(*stem, *later)


def classifier(**options):
    return nn.Sequential(backbone(**options), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def fused(model):
    """As deployment code leaves it."""
    for block in [each for each in model.eval().modules() if isinstance(each, ConvBlock)]:
        block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), nn.Identity()
    return model


class Detector(nn.Module):
    """One head over two levels. In training it returns the scores, and otherwise the boxes that pass NMS."""

    def __init__(self, frozen_stages=3):
        super().__init__()
        self.backbone = backbone(norm=FrozenBatchNorm2d, activation=nn.ReLU)
        self.backbone[:frozen_stages].requires_grad_(False)
        self.scores, self.boxes = nn.Conv2d(64, 80, 3, padding=1), nn.Conv2d(64, 4, 3, padding=1)

    def forward(self, x):
        levels = []
        for stage in self.backbone:
            x = stage(x)
            levels = [*levels, x][-3:]
        scores, boxes = (
            torch.cat([head(level).flatten(2) for level in levels[::2]], 2) for head in (self.scores, self.boxes)
        )
        if self.training:
            return scores
        best, boxes = scores[0].sigmoid().amax(0), boxes[0].t()
        passed = best > 0.3
        return boxes[passed][nms(boxes[passed], best[passed], 0.5)]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.recur, self.head = nn.Linear(32, 384), nn.Linear(384, 384), nn.Linear(384, 10)

    def forward(self, x):
        state = self.read(x[:, 0])
        for step in range(1, x.size(1)):
            state = torch.sigmoid(self.read(x[:, step])) * torch.tanh(self.recur(state))
        return self.head(state)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(3, 24, 1), nn.Conv2d(24, 24, 1), nn.Conv2d(24, 3, 1)

    def forward(self, x):
        x = F.leaky_relu(self.first(x))
        x = F.leaky_relu(self.second(x))
        return self.last(x)


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.head = nn.ModuleList(nn.Linear(256, 256) for _ in range(4)), nn.Linear(256, 1024)

    def forward(self, x):
        answers = [expert(x) for expert in self.experts]
        return self.head(torch.stack(answers, 1))


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.matrix = nn.Parameter(torch.ones(1, 2048)), nn.Parameter(torch.ones(2048, 4096))

    def forward(self, x):
        return (x + self.offset) @ self.matrix


class Attends(nn.Module):
    def __init__(self, width, groups=1):
        super().__init__()
        self.width, self.groups = width, groups
        self.query = nn.Linear(64, 4 * width)
        self.key, self.value = (nn.Linear(64, 4 // groups * width) for _ in range(2))

    def forward(self, x):
        query, key, value = (
            linear(x).unflatten(2, (-1, self.width)).transpose(1, 2) for linear in (self.query, self.key, self.value)
        )
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.groups > 1)


def segmenter(convolution, classes):
    return nn.Sequential(convolution(1, 8, 3, padding=1), nn.ReLU(inplace=True), convolution(8, classes, 1))


def activations(kind):
    return nn.Sequential(
        *(layer for widths in pairwise((3, 64, 4, 64, 4)) for layer in (nn.Conv2d(*widths, 1), kind()))
    )
