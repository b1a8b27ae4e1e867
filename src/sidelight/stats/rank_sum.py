"""The one-sided rank-sum test within blocks, exact at the few samples that live requests allow."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Block = tuple[NDArray[np.float64], NDArray[np.bool_]]
"""Values, and which of them belong to the class that is expected to be larger."""

_BLOCK_LIMIT = 48
_EXACT_LIMIT = 600


def rank_sum_p(blocks: Iterable[Block]) -> float:
    """How often shuffling the marks within each block ranks the marked values as high."""
    mixed = [(values, marked) for values, marked in blocks if 0 < marked.sum() < len(marked)]
    if sum(len(values) for values, _ in mixed) > _EXACT_LIMIT:
        return _normal_tail(mixed)
    observed, null = 0, np.ones(1)
    for values, marked in mixed:
        parts = -(-len(values) // _BLOCK_LIMIT)
        for part in range(parts):  # strided, so that sorted input keeps both classes in each part
            ranks = (2 * stats.rankdata(values[part::parts])).astype(int)  # ties make halves
            chosen = marked[part::parts]
            lowest = int(np.sort(ranks)[: chosen.sum()].sum())
            observed += int(ranks[chosen].sum()) - lowest
            sums = subset_sums(ranks.tolist(), int(chosen.sum()))
            null = np.convolve(null, np.trim_zeros(sums[lowest:], "b"))
    return min(1.0, float(null[observed:].sum()))


def subset_sums(ranks: Sequence[int], size: int) -> NDArray[np.float64]:
    """The probability of each total, over all subsets of `size` ranks."""
    ways = np.zeros((size + 1, sum(sorted(ranks)[len(ranks) - size :]) + 1))
    ways[0, 0] = 1
    for rank in ranks:
        width = max(0, ways.shape[1] - rank)
        ways[1:, rank:] = ways[1:, rank:] + ways[:-1, :width]
    probabilities: NDArray[np.float64] = ways[size] / ways[size].sum()
    return probabilities


def _normal_tail(blocks: Sequence[Block]) -> float:
    excess = variance = 0.0
    for values, marked in blocks:
        n, m = len(values), int(marked.sum())
        centred = stats.rankdata(values) / (n + 1) - 0.5
        excess += centred[marked].sum()
        variance += m * (n - m) / (n * (n - 1)) * float(centred @ centred)
    return float(special.ndtr(-excess / np.sqrt(variance))) if variance else 1.0
