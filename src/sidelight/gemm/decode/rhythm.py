"""Mends a call's steps by their rhythm. Each function is given which steps are blocks."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

Flags = NDArray[np.bool_]
_BRIEFEST_BLOCK = 0.2  # of the usual: the last blocks of m and of k are each at least half as large
_UNEVEN = 2
"""The first strips of a panel run cold, and its last are narrower."""


def strays(block: Flags) -> Flags:
    """Runs of strips, deep among blocks, that are too short to be a panel's, as the first is."""
    edges = runs(~block)
    panel, found = edges[0, 1], np.zeros_like(block)
    for first, end in edges[1:].tolist():
        among_blocks = block[max(0, first - 2) : first].all() and block[end : end + 2].all()
        found[first:end] = panel >= 4 and end - first <= min(panel / 2, 8) and among_blocks
    return found


def lasting(times: NDArray[np.int64], block: Flags, timed: Flags) -> Flags:
    """Not the blocks that are over, or that come, too soon. Such a step is another's false hit."""
    waits = np.diff(times)
    if block[:-1].sum() < 4:
        return np.ones_like(block)
    brief = np.append(timed[1:] & (waits < _BRIEFEST_BLOCK * np.median(waits[block[:-1]])), False)
    lone_strip = ~block & np.append(True, block[:-1]) & np.append(block[1:], True)
    return np.asarray(~(block & (brief | np.append(False, (brief & lone_strip)[:-1]))))


def beats(times: NDArray[np.int64], block: Flags, whole: Flags) -> NDArray[np.int64]:
    """How many steps each stands for: none between two beats, and two if it took twice as long.

    A step that is `whole` was seen both to pack and to multiply, and is never taken for false.
    """
    counts = np.ones(len(times), np.int64)
    for first, end in runs(~block).tolist():
        waits = np.diff(times[first:end])
        if len(waits) < 2 * _UNEVEN + 1:
            continue
        taken = (waits / np.maximum(1, median_filter(waits, 9, mode="mirror"))).tolist()
        for at in range(1, len(waits) - _UNEVEN + 1):
            if (
                counts[first + at - 1]
                and not whole[first + at]
                and sum(taken[at - 1 : at + 1]) < 1.3
            ):
                counts[first + at] = 0
            elif at >= _UNEVEN and 1.8 < taken[at] < 2.25:
                counts[first + at] = 2
    return counts


def runs(flags: Flags) -> NDArray[np.intp]:
    """The start and end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
