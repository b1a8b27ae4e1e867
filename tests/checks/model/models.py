"""Factories for the audits in test_audit.py."""

import torch
from torch import nn

from sidelight.gemm import harden

BUDGET = 200


def mlp():
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 100)
    return nn.Sequential(*layers), torch.randn(64, 784)


def convnet():
    layers = nn.Conv2d(3, 64, 5, padding=2), nn.MaxPool2d(2), nn.Conv2d(64, 256, 3, padding=1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    return nn.Sequential(*layers, *head), torch.randn(1, 3, 32, 32)


def hardened_mlp():
    model, example = mlp()
    return harden(model, budget=BUDGET), example


def hardened_convnet():
    model, example = convnet()
    return harden(model, budget=BUDGET), example


def half_hardened():
    model, example = mlp()
    harden(model[0])
    return model, example
