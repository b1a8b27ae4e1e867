"""Where a model that release 0.1.0 hardened and pickled looks for its weights' class."""

from sidelight.gemm.hardening.tiled_ops import CutWeights

__all__ = ["CutWeights"]
