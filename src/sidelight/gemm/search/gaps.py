"""What the gaps between products say about pooling, shortcuts and concatenation."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import lsq_linear

from sidelight.gemm.network import Network
from sidelight.gemm.search.layer_ranges import ProductBounds, surprise

# Nanoseconds for each value read. A framework's real costs are fitted, but none is below what
# a core needs to stream the values, or a missing operation would explain every gap for free.
_LEAST_NS = {"pool": 0.1, "global_pool": 0.02, "add": 0.02, "concat": 0.02}
_GAP_ERROR = 0.3
_KINDS = ("call", "activation", "output", "unfold", "operations", *_LEAST_NS)


def gap_misfit(network: Network, bounds: Sequence[ProductBounds]) -> float:
    """The relative error left when the gaps are fitted to the work that this wiring needs."""
    shapes = network.products()
    if len(shapes) <= len(_KINDS) // 2:
        return 0.0
    work = np.zeros((len(shapes) - 1, len(_KINDS)))
    for row, steps, (m0, n0, _), (m, n, k) in zip(
        work, network.between()[1:], shapes, shapes[1:], strict=False
    ):
        row[:3] = 1, m0 * n0, m * n
        for op, values in steps:
            unfold = op.startswith("unfold")
            row[_KINDS.index("unfold" if unfold else op)] += m * k if unfold else values
            row[_KINDS.index("operations")] += not unfold
    gaps = np.array([max(bound.gap_ns, 1000) for bound in bounds[1:]])
    least = [_LEAST_NS.get(kind, 0.0) for kind in _KINDS]
    fit = lsq_linear(work / gaps[:, None], np.ones(len(gaps)), (least, np.inf), method="bvls")
    return sum(surprise(error / _GAP_ERROR) for error in fit.fun.tolist())
