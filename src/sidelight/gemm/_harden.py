"""Where a model that release 0.1.0 hardened and pickled looks for its classes."""

from sidelight.gemm.hardening.wrapper import Hardening, _TiledForward

__all__ = ["Hardening", "_TiledForward"]
