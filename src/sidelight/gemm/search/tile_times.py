"""What a clock shows of identical tiles: places where passes are late, or early, alike.

A layer's end comes at the same tile in every pass, and noise does not. Were no place special, a
pass could be turned round by any number of places. So the chance that all passes are out by some
amount at one place is at most the number of places, times each pass's share of such times.
Work that only just overruns a pause is late in some passes alone, so those are counted too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from sidelight.gemm.decode.products import Product

Times = NDArray[np.float64]
"""Nanoseconds, by pass and place."""

FLOOR_NS = 2000.0
"""Smaller marks are not looked for: this is about a cache observer's time between probes."""
OVERRUN_NS = 50e3
"""A delay that need not come in every pass to be a mark."""


@dataclass(frozen=True)
class Marks:
    count: int
    """The places that stand out by more than chance allows."""
    largest_ns: float
    p_value: float
    detectable_ns: float
    """What would have stood out even at the earliest place; infinite with too few passes."""
    unevenness_ns: float
    """How far the median times of like places lie apart, by chance or not."""


class _Found(NamedTuple):
    delays: Times
    """At each place that stands out, and 0 elsewhere."""
    p_value: float
    detectable_ns: float = 0.0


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
    tests = 3 * len(series)
    late, early = ([_always(s * times, alpha / tests) for times in series] for s in (1, -1))
    often = [_often(times, alpha / tests) for times in series]
    delays = np.max([np.concatenate([f.delays for f in kind]) for kind in (late, early, often)], 0)
    return Marks(
        int(np.count_nonzero(delays)),
        float(delays.max()),
        min(1.0, tests * min(found.p_value for found in late + early + often)),
        # Noise only ever delays. So it can hide an early place from the test, but not from this.
        max(found.detectable_ns for found in late),
        max(float(np.ptp(np.median(times, axis=0))) for times in series),
    )


def _often(excess: Times, alpha: float) -> _Found:
    """The binomial's tail bounds that of passes whose shares differ (Hoeffding, 1956)."""
    (passes, places), late = excess.shape, excess >= OVERRUN_NS
    chances = places * bdtrc(late.sum(axis=0) - 1, passes, late.mean())
    delays = np.zeros(places)
    for place in np.flatnonzero(chances <= alpha):
        delays[place] = np.median(excess[late[:, place], place])
    return _Found(delays, float(chances.min()))


def _always(excess: Times, alpha: float) -> _Found:
    places, ordered, always = excess.shape[1], np.sort(excess), excess.min(axis=0)

    def chance(amounts: Times, planted: int = 0) -> Times:
        beyond = np.array([places - np.searchsorted(own, amounts) for own in ordered])
        return np.asarray(places * ((beyond + planted) / places).prod(axis=0))

    # The chance falls as the amount grows, so trying every amount is still one test.
    amounts = always[always >= FLOOR_NS]
    marked = amounts[chance(amounts) <= alpha]
    tried = np.append(FLOOR_NS, np.unique(ordered[ordered >= FLOOR_NS]) + 1)
    telling = tried[chance(tried, planted=1) <= alpha]
    return _Found(
        np.where(always >= marked.min(initial=math.inf), always, 0),
        float(chance(amounts).min(initial=1)),
        float(telling.min(initial=math.inf) - always.min()),
    )
