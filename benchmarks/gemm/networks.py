"""Networks to audit, as factories: `vgg16`, and `random_N` for any seed N.

They are written as a user would write them, and share no code with the inference.
"""

import random
from functools import partial

import torch
from torch import nn


def vgg16() -> nn.Module:
    layers, channels = [], 3
    for filters, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.ReLU(inplace=True)]
            channels = filters
        layers.append(nn.MaxPool2d(2))
    dense = [nn.Linear(25088, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *dense, nn.Linear(4096, 1000))


class Residual(nn.Module):
    def __init__(self, path, shortcut, shortcut_first):
        super().__init__()
        self.path, self.shortcut, self.shortcut_first = path, shortcut, shortcut_first

    def forward(self, x):
        if self.shortcut_first:
            return torch.relu(self.shortcut(x) + self.path(x))
        return torch.relu(self.path(x) + self.shortcut(x))


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Block(nn.Module):
    def __init__(self, width, heads, hidden, gated, fused, eager):
        super().__init__()
        self.heads, self.eager = heads, eager
        sizes = [3 * width] if fused else [width] * 3
        self.qkv = nn.ModuleList(nn.Linear(width, size) for size in sizes)
        self.up = nn.ModuleList(nn.Linear(width, hidden) for _ in range(1 + gated))
        self.out, self.down = nn.Linear(width, width), nn.Linear(hidden, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, x):
        normal = self.norms[0](x)
        parts = torch.cat([layer(normal) for layer in self.qkv], -1).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.eager:
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        else:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = [layer(self.norms[1](x)) for layer in self.up]
        gate = hidden[1] if len(hidden) > 1 else 1
        return x + self.down(nn.functional.gelu(hidden[0]) * gate)


def _transformer(rng):
    heads = rng.randint(2, 8)
    width, hidden = 64 * heads * rng.choice([1, 1, 2]), 64 * rng.randint(4, 32)
    style = [rng.random() < 0.5 for _ in range(3)]
    blocks = [Block(width, heads, hidden, *style) for _ in range(rng.randint(2, 5))]
    model = nn.Sequential(nn.Embedding(1000, width), *blocks, nn.Linear(width, 1000))
    return model, torch.randint(1000, (1, rng.choice([64, 96, 128])))


def _mlp(rng):
    widths = [784, *(64 * rng.randint(2, 32) for _ in range(rng.randint(2, 5)))]
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), nn.ReLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10)), torch.randn(64, 784)


def _convnet(kind, rng):
    norm, pooling, first = (rng.random() < 0.5 for _ in range(3))
    span, side = rng.choice([2, 3]), rng.choice([32, 48, 64, 96])
    example = torch.randn(1, 3, side, side)

    def conv(channels, filters, size, stride=1, activate=True):
        layers = [nn.Conv2d(channels, filters, size, stride, size // 2, bias=not norm)]
        return nn.Sequential(*layers, *[nn.BatchNorm2d(filters)] * norm, *[nn.ReLU()] * activate)

    def filters():
        return 32 * rng.randint(1, 8)

    def size():
        return rng.choice([1, 3, 3, 3, 5])

    channels, stride = filters(), rng.choice([1, 2])
    layers, side = [conv(3, channels, rng.choice([3, 5, 7]), stride)], side // stride
    for index in range(rng.randint(3, 6)):
        shrink = index > 0 and side >= 12 and rng.random() < 0.6
        side //= 1 + shrink
        branching = kind == "branching" and (index == 1 or rng.random() < 0.6)
        stride = 2 if shrink and not pooling and kind != "branching" else 1
        layers += [nn.MaxPool2d(2)] * (shrink and stride == 1)
        if kind == "residual":
            widths = [channels, *(filters() for _ in range(span))]
            widths[-1] = channels if rng.random() < 0.6 else widths[-1]
            where = rng.randrange(span)
            path = [
                conv(widths[i], widths[i + 1], size(), stride if i == where else 1, i < span - 1)
                for i in range(span)
            ]
            same = stride == 1 and widths[-1] == channels
            shortcut = nn.Identity() if same else conv(channels, widths[-1], 1, stride, False)
            layers.append(Residual(nn.Sequential(*path), shortcut, first))
            channels = widths[-1]
        elif branching:
            branches, ends = [], [filters() for _ in range(rng.randint(2, 3))]
            for end in ends:
                middle = filters()
                deep = nn.Sequential(conv(channels, middle, 1), conv(middle, end, size()))
                branches.append(deep if rng.random() < 0.5 else conv(channels, end, size()))
            layers.append(Branches(branches))
            channels = sum(ends)
        else:
            layers.append(conv(channels, channels := filters(), size(), stride))
    flat = side <= 8 and rng.random() < 0.5
    features = channels * side * side if flat else channels
    layers += [*[nn.AdaptiveAvgPool2d(1)] * (not flat), nn.Flatten()]
    for _ in range(rng.randint(0, 2)):
        layers += [nn.Linear(features, features := 64 * rng.randint(2, 24)), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(features, rng.choice([10, 100, 1000]))), example


KINDS = ("plain", "residual", "branching", "transformer", "mlp")


def generate(seed: int):
    kind, rng = KINDS[seed % len(KINDS)], random.Random(seed)
    if kind in ("transformer", "mlp"):
        return _transformer(rng) if kind == "transformer" else _mlp(rng)
    return _convnet(kind, rng)


def __getattr__(name: str):
    if not name.startswith("random_"):
        raise AttributeError(name)
    return partial(generate, int(name.removeprefix("random_")))
