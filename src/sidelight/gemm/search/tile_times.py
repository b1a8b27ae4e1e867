"""What a clock shows of identical tiles: places where every pass is late, or early, alike.

A layer's end comes at the same tile in every pass, and noise does not. Were no place special, a
pass could be turned round by any number of places. So the chance that all passes are out by some
amount at one place is at most the number of places, times each pass's share of such times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidelight.gemm.decode.products import Product

Times = NDArray[np.float64]
"""Nanoseconds, by pass and place."""

FLOOR_NS = 2000.0
"""Smaller marks are not looked for: this is about a cache observer's time between probes."""


@dataclass(frozen=True)
class Marks:
    count: int
    """The places that stand out by more than chance allows."""
    largest_ns: float
    p_value: float
    detectable_ns: float
    """What would have stood out even at the earliest place; infinite with too few passes."""


def find_marks(passes: Sequence[Sequence[Product]], run_tiles: int | None, alpha: float) -> Marks:
    """With `run_tiles`, a pause is expected after each run of that many."""
    starts, ends = np.array([[(p.start, p.end) for p in own] for own in passes], float).T
    gaps, lengths = (starts[1:] - ends[:-1]).T, (ends - starts).T
    kinds = [gaps, lengths]
    if run_tiles:
        # A tile's place in its run is public, and sets both its time and its noise, so each is
        # judged apart. The first run comes before any of the model's work.
        kinds = [gaps[:, run_tiles - 1 :], lengths[:, run_tiles:]]
        kinds = [times[:, place::run_tiles] for times in kinds for place in range(run_tiles)]
    series = [times - np.median(times.min(axis=0)) for times in kinds if times.size]
    late, early = (
        [_marks(s * times, alpha / 2 / len(series)) for times in series] for s in (1, -1)
    )
    return Marks(
        sum(marks.count for marks in late + early),
        max(marks.largest_ns for marks in late + early),
        min(1.0, 2 * len(series) * min(marks.p_value for marks in late + early)),
        # Noise only ever delays. So it can hide an early place from the test, but not from this.
        max(marks.detectable_ns for marks in late),
    )


def _marks(excess: Times, alpha: float) -> Marks:
    places, ordered, always = excess.shape[1], np.sort(excess), excess.min(axis=0)

    def chance(amounts: Times, planted: int = 0) -> Times:
        beyond = np.array([places - np.searchsorted(own, amounts) for own in ordered])
        return np.asarray(places * ((beyond + planted) / places).prod(axis=0))

    # The chance falls as the amount grows, so trying every amount is still one test.
    amounts = always[always >= FLOOR_NS]
    marked = amounts[chance(amounts) <= alpha]
    tried = np.append(FLOOR_NS, np.unique(ordered[ordered >= FLOOR_NS]) + 1)
    telling = tried[chance(tried, planted=1) <= alpha]
    return Marks(
        int(np.sum(amounts >= marked.min())) if len(marked) else 0,
        float(marked.max(initial=0)),
        float(chance(amounts).min(initial=1)),
        float(telling.min(initial=math.inf) - always.min()),
    )
