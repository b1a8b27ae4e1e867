"""The comparison for measurements that cost seconds each and can differ one way only.

Equal classes and a known direction give a verdict from 16 samples, half of what both ways need.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from sidelight.stats.comparison import Comparison
from sidelight.stats.rank_sum import rank_sum, subset_sums
from sidelight.stats.ranks import POWER

BLOCK = 16
"""Each run of this many samples holds half of each class, shuffled."""

NEAR_MISS = 0.02
"""A p-value below this earns the next look."""

_HALF = BLOCK // 2
_REPLICATES = 400
_FLOOR_RUN = 7


@dataclass(frozen=True, eq=False, repr=False)
class OneSided(Comparison):
    """Whether the second class is the larger."""

    resolution: float = 1e-6
    """The step between possible values, below which no shift can show."""
    max_samples: int = 0
    """How far a near miss would be followed."""

    @cached_property
    def tests(self) -> dict[str, float]:
        blocks = zip(self.values.reshape(-1, BLOCK), self.is_b.reshape(-1, BLOCK), strict=True)
        return {"shift": min(1.0, rank_sum(blocks).higher * self.looks)}

    @cached_property
    def detectable(self) -> float:
        """The shift that is found in nine of ten resamples of this run's own noise.

        While four times the samples remain, a near miss is enough: the later looks confirm it.
        """
        level = NEAR_MISS if self.max_samples >= 4 * self.samples else self.alpha / self.looks
        count = self.samples // BLOCK
        wins = subset_sums(tuple(range(BLOCK)), _HALF)
        at_most = np.cumsum(reduce(np.convolve, [wins] * count))
        losses = int(np.searchsorted(at_most, level, side="right")) - 1
        if losses < 0:
            return math.inf
        noise = np.concatenate([self.a - np.median(self.a), self.b - np.median(self.b)])
        rng, shape = np.random.default_rng(0), (2, _REPLICATES, count, _HALF)
        # A resample never passes the extremes seen; the smoothing stands in for the unseen tails.
        smoothing = 2.5 * np.median(np.abs(noise)) * self.samples**-0.2
        a, b = rng.choice(noise, shape) + rng.normal(0, smoothing, shape)
        leads = np.sort((a[..., :, None] - b[..., None, :]).reshape(_REPLICATES, -1))
        return max(float(np.quantile(leads[:, -1 - losses], POWER)), self.resolution)

    @property
    def beyond_floor(self) -> float:
        """A shift that the smallest values rule out, whatever the upper tail is like.

        Were it undone, the seven smallest would all be of one class: a chance below 1 in 128.
        """
        return float(np.sort(self.b)[_FLOOR_RUN - 1] - self.values.min())
