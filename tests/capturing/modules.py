"""Small modules as people write them. Each does something that an export loses."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


class Features(nn.Module):
    """It keeps every stage's output in a list."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True))
            for inputs in (3, 32, 32, 32)
        )
        self.head = nn.Linear(128, 10)

    def forward(self, images):
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return self.head(torch.cat([each.mean((2, 3)) for each in features[1:]], 1))


class TimeSteps(nn.Module):
    def __init__(self, cell=nn.GRUCell):
        super().__init__()
        self.cell, self.head = cell(64, 512), nn.Linear(512, 64)

    def forward(self, signal):
        state, outputs = None, []
        for step in range(signal.shape[1]):
            state = self.cell(signal[:, step], state)
            outputs.append(self.head(state[0] if isinstance(state, tuple) else state))
        return (torch.stack(outputs, 1) - signal).square().mean()


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.hidden = nn.Linear(64, 512), nn.Linear(512, 512)

    def forward(self, signal):
        state = signal.new_zeros(len(signal), 512)
        outputs = signal.new_zeros(*signal.shape[:2], 512)
        for step, x in enumerate(signal.unbind(1)):
            state = torch.tanh(self.input(x) + self.hidden(state))
            outputs[:, step] = state
        return outputs.mean()


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.users, self.items = nn.Embedding(20000, 128), mlp(128, 1024, 128), mlp(300, 1024, 128)

    def forward(self, history, item, clicked):
        scores = (self.users(self.table(history).mean(1)) * self.items(item)).sum(1)
        return {"clicks": functional.binary_cross_entropy_with_logits(scores, clicked), "size": scores.abs().mean()}


class UnusedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(256, 2048, 1024), nn.Linear(1024, 10)
        self.never_called, self.thrown_away = nn.Linear(1024, 8000), mlp(1024, 4096, 100)

    def forward(self, x):
        x = self.body(x)
        _unused = self.thrown_away(x)
        return self.head(x)


class FrozenTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(30000, 256).requires_grad_(False), mlp(256, 1024, 5)

    def forward(self, ids):
        return self.body(functional.dropout(self.table(ids), 0.1, self.training)).mean(1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(8000, 256), mlp(256, 512, 256), nn.Linear(256, 8000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return functional.cross_entropy(self.head(self.body(self.table(ids))).flatten(0, 1), ids.flatten())


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(context, grad):
        (x,) = context.saved_tensors
        gate = torch.sigmoid(x)
        return grad * (gate * (1 + x * (1 - gate)))


class CustomFunction(nn.Module):
    activation = Swish.apply

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(256, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 10)])

    def forward(self, x):
        for layer in self.layers:
            x = self.activation(layer(x))
        return x


class Contrastive(nn.Module):
    """SimCLR's loss, which grows with the square of the batch."""

    def __init__(self):
        super().__init__()
        self.encoder = mlp(256, 512, 128)

    def forward(self, first, second):
        z = functional.normalize(torch.cat([self.encoder(first), self.encoder(second)]), dim=1)
        own = torch.eye(len(z), dtype=torch.bool, device=z.device)
        similarity = (z @ z.T / 0.1).masked_fill(own, -1e4)
        return functional.cross_entropy(similarity, torch.arange(len(z), device=z.device).roll(len(first)))


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = mlp(256, 4096, 4096, 1000), mlp(256, 1024, 1000)

    def forward(self, x):
        with torch.no_grad():
            wanted = self.teacher(x).softmax(1)
        logits = self.student(x)
        with torch.autocast(x.device.type, enabled=False):
            return functional.kl_div(logits.float().log_softmax(1), wanted.float(), reduction="batchmean")


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(256, 2048, 256) for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


class PerSample(nn.Module):
    """As detectors do, it takes a list of targets and loops over the samples."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 80, 3, padding=1)

    def forward(self, images, targets):
        losses = []
        for scores, target in zip(self.head(images), targets, strict=True):
            losses.append((scores.sigmoid() - target["weights"][:, None, None]).square().sum())
        return sum(losses)


class Listed(nn.Module):
    """It takes its images as a list, as torchvision's detectors do."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, images):
        return self.head(torch.stack([(each - 0.5) / 0.2 for each in images])).square().mean()


class Encoder(nn.Module):
    """In inference PyTorch runs these layers by fused paths."""

    def __init__(self, causal=False):
        super().__init__()
        self.causal, self.layers = (
            causal,
            nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, batch_first=True), 2),
        )

    def forward(self, x):
        mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if self.causal else None
        return self.layers(x, mask, is_causal=False).mean(1)


class PaddedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, key_padding_mask=x[..., 0] > 0)[0].mean(1)


class Reducing(nn.Module):
    """Its loss is a kernel with temporaries as large as its input."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.body = loss, mlp(2048, 64, 2048)

    def forward(self, x):
        return self.loss(self.body(x), x)


def times_running_count(scores, x):
    """The sum copies its input, whose type is as wide as the result's but another."""
    counts = x.int().cumsum(1, dtype=torch.float32)[:, -1].clone()
    return scores.mean() * counts.mean()


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.refine = nn.Linear(16, 1), mlp(16, 512, 4)

    def forward(self, points):
        chosen = points[self.score(points).squeeze(-1) > 0]
        return self.refine(chosen).sum()


def floats(*shape):
    return lambda batch, device: torch.zeros(batch, *shape, device=device)


def ids(*shape):
    return lambda batch, device: torch.zeros(batch, *shape, dtype=torch.long, device=device)


def targets(batch, device):
    return [{"weights": torch.zeros(80, device=device)} for _ in range(batch)]


def image_list(batch, device):
    return [torch.zeros(3, 128, 128, device=device) for _ in range(batch)]


# name: the module, what makes each input, and the batch that is estimated
class EveryKind(nn.Module):
    """Makes each kind of step that a capture can hold, from images of 2×4×8×8 and tokens of 2×6."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.MaxPool2d(2)),
            *(nn.ConvTranspose2d(4, 8, 2, 2), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.PixelShuffle(2)),
            *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.ELU(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.Softplus()),
            *(nn.Sigmoid(), nn.Tanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(1)),
        )
        self.tokens = nn.Sequential(
            *(nn.Embedding(9, 16), nn.LayerNorm(16), nn.RMSNorm(16), nn.Dropout(), nn.GLU(), nn.Linear(8, 8)),
            *(nn.Softmax(-1), nn.LogSoftmax(-1)),
        )
        self.bag, self.gru, self.cell = nn.EmbeddingBag(9, 8), nn.GRU(8, 8, batch_first=True), nn.LSTMCell(8, 8)
        self.attention, self.matrix = nn.MultiheadAttention(8, 2, batch_first=True), nn.Parameter(torch.ones(8, 8))

    def forward(self, images, tokens):
        x = self.gru(self.tokens(tokens))[0]
        x = self.attention(x, x, x, key_padding_mask=tokens < 0, need_weights=False)[0]
        x = functional.linear(torch.baddbmm(x, x @ x.mT, x), self.matrix * 2).roll(1, 1).clone()
        x[:, 0] = self.cell(self.bag(tokens))[0]
        x = torch.cat(x.split(4, -1), -1) - torch.stack(x.unbind(-1), -1).detach()
        with torch.autocast("cuda"):
            x = (x @ self.matrix).cumsum(-1) + torch.mv(self.matrix, self.matrix[0])
        return (-x[:, 1:].double()).exp().mean() / self.images(images).expand(-1, -1, 2, 2).sum()


CASES = {
    "features": (Features, [floats(3, 64, 64)], 48),
    "gru-cell": (TimeSteps, [floats(20, 64)], 512),
    "lstm-cell": (lambda: TimeSteps(nn.LSTMCell), [floats(20, 64)], 512),
    "own-cell": (OwnCell, [floats(20, 64)], 512),
    "two-towers": (TwoTowers, [ids(50), floats(300), floats()], 4096),
    "unused-heads": (UnusedHeads, [floats(256)], 2048),
    "frozen-table": (FrozenTable, [ids(100)], 128),
    "tied": (Tied, [ids(100)], 32),
    "custom-function": (CustomFunction, [floats(256)], 4096),
    "contrastive": (Contrastive, [floats(256), floats(256)], 2048),
    "distilled": (Distilled, [floats(256)], 4096),
    "checkpointed": (Checkpointed, [floats(256)], 4096),
    "per-sample": (PerSample, [floats(3, 64, 64), targets], 24),
    "encoder": (Encoder, [floats(200, 128)], 32),
    "causal-encoder": (lambda: Encoder(causal=True), [floats(600, 128)], 32),
    "padded-attention": (PaddedAttention, [floats(1200, 128)], 16),
    "mse": (lambda: Reducing(functional.mse_loss), [floats(2048)], 4096),
    "logsumexp": (lambda: Reducing(lambda scores, _: scores.logsumexp(1).mean()), [floats(2048)], 4096),
    "bags": (lambda: nn.Sequential(nn.EmbeddingBag(50000, 256), mlp(256, 1024, 4)), [ids(50)], 8192),
    "rms-norm": (lambda: nn.Sequential(nn.Linear(256, 2048), nn.RMSNorm(2048), mlp(2048, 4)), [floats(256)], 8192),
    "cumsum": (lambda: Reducing(lambda scores, _: scores.cumsum(1).mean()), [floats(2048)], 4096),
    "cumsum-of-ints": (lambda: Reducing(times_running_count), [floats(2048)], 4096),
    "listed": (Listed, [image_list], 48),
}
