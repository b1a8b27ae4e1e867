"""What the GEMM demo traces in its test, in place of a language model."""

from torch import nn


def perceptron():
    layers = nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 768)
    return nn.Sequential(nn.Embedding(2, 512), *layers)
