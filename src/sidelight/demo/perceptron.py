"""The network that the short demo traces."""

from torch import nn


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 640))
