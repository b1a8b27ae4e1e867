"""A live comparison for measurements that cost seconds each and can differ one way only.

Equal classes and a known direction give a verdict from 16 samples, half of what
`sidelight.stats.interleave` needs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from sidelight.stats import Comparison, MinEffect, Plan
from sidelight.stats.rank_sum import rank_sum_p, subset_sums

BLOCK = 16
"""Each run of this many samples holds half of each class, shuffled."""

_HALF = BLOCK // 2
_POWER = 0.9
_REPLICATES = 400


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Comparison):
    """Whether the second class is the larger."""

    resolution: float = 0.0
    """The step between possible values, below which no shift can show."""

    @cached_property
    def tests(self) -> dict[str, float]:
        blocks = zip(self.values.reshape(-1, BLOCK), self.is_b.reshape(-1, BLOCK), strict=True)
        return {"shift": min(1.0, rank_sum_p(blocks) * self.looks)}

    @cached_property
    def detectable(self) -> float:
        """The shift that passes the test in nine of ten resamples of this run's own noise."""
        count = self.samples // BLOCK
        wins = subset_sums(range(BLOCK), _HALF)[_HALF * (_HALF - 1) // 2 :]
        at_most = np.cumsum(reduce(np.convolve, [wins] * count))
        losses = int(np.searchsorted(at_most, self.alpha / self.looks, side="right")) - 1
        if losses < 0:
            return math.inf
        noise = np.concatenate([self.a - np.median(self.a), self.b - np.median(self.b)])
        rng, shape = np.random.default_rng(0), (2, _REPLICATES, count, _HALF)
        # A resample never passes the extremes seen; the smoothing stands in for the unseen tails.
        smoothing = 2.5 * np.median(np.abs(noise)) * self.samples**-0.2
        a, b = rng.choice(noise, shape) + rng.normal(0, smoothing, shape)
        leads = np.sort((a[..., :, None] - b[..., None, :]).reshape(_REPLICATES, -1))
        return max(float(np.quantile(leads[:, -1 - losses], _POWER)), self.resolution)


def contrast(
    a: Callable[[], float],
    b: Callable[[], float],
    *,
    plan: Plan,
    max_samples: int = 64,
    resolution: float = 1e-6,
    rng: np.random.Generator | None = None,
) -> Contrast:
    """Measure in random order until `b` is shown larger, or any gap that matters is ruled out.

    The looks double, are fixed beforehand and share alpha, so stopping at any of them is valid.
    """
    if max_samples < BLOCK:
        raise ValueError(f"a contrast needs at least {BLOCK} samples")
    rng = rng or plan.rng("contrast")
    looks = [BLOCK << step for step in range((max_samples // BLOCK).bit_length())]
    min_effect = plan.min_effect or MinEffect(0.1, relative=True)
    values: list[float] = []
    labels: list[bool] = []
    for look in looks:
        while len(values) < look:
            for is_b in (rng.permutation(BLOCK) < _HALF).tolist():
                values.append((a, b)[is_b]())
                labels.append(is_b)
        found = Contrast(
            np.array(values, np.float64),
            np.array(labels),
            plan.alpha,
            min_effect,
            looks=len(looks),
            resolution=resolution,
        )
        if found.verdict == "leak" or (found.verdict == "clear" and not _suspicious(found)):
            break
    return found


def _suspicious(found: Contrast) -> bool:
    """A near miss earns the next look, even where it is smaller than the minimum effect."""
    return found.p_value / found.looks < 0.02
