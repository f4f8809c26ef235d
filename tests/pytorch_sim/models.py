"""Small models of the common kinds, and the edits that users make to them."""

import peft
import torch
from torch import nn
from torch.nn import functional as F

from tests.pytorch_sim.real import DTYPES

WIDTH, HEADS, TOKENS, VOCABULARY = 256, 4, 128, 8000


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.conv2(out)
        out = self.bn2(out)
        out += x
        return self.relu(out)


class ConvNet(nn.Module):
    examples = (torch.zeros(2, 3, 128, 128),)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 96, 3, 2, 1, bias=False), nn.BatchNorm2d(96), nn.ReLU(inplace=True))
        self.blocks = nn.Sequential(*(Residual(96) for _ in range(4)))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 1000))

    def forward(self, x):
        x = self.stem(x)
        x = self.blocks(x)
        return self.head(x)


class SelfAttention(nn.Module):
    def __init__(self, fused, dropout):
        super().__init__()
        self.fused, self.dropout = fused, dropout
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        query, key, value = (
            linear(x).view(x.shape[0], x.shape[1], HEADS, -1).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        if self.fused:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            weights = (query @ key.transpose(2, 3) / 8).softmax(-1)
            mixed = F.dropout(weights, self.dropout, self.training) @ value
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, fused, dropout):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), SelfAttention(fused, dropout), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.mlp(self.norm2(x)))


class Decoder(nn.Module):
    examples = (torch.zeros(2, TOKENS, dtype=torch.long),)

    def __init__(self, fused=True, dropout=0.1, tied=True):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(fused, dropout) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.drop(self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        x = self.blocks(x)
        x = self.norm(x)
        return self.head(x)


def edited(model, scenario):
    """The model as a user would change it for the scenario's freeze, cut and lora."""
    if scenario.freeze:
        last = model.get_submodule(scenario.freeze)
        frozen = {*last.parameters()}
        for parameter in model.parameters():
            parameter.requires_grad_(False)
            frozen.discard(parameter)
            if not frozen:
                break
    if scenario.cut:
        children = list(model.children())
        model = nn.Sequential(*children[: children.index(model.get_submodule(scenario.cut)) + 1])
    if scenario.lora:
        linears = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
        model.to(DTYPES.get(scenario.precision, torch.float32))
        peft.get_peft_model(model, peft.LoraConfig(r=scenario.lora, target_modules=linears[:-1]))  # in place
        model.to = lambda dtype: model  # a second cast would undo the adapters' float32
    return model
