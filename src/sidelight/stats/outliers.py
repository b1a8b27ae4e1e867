"""Rare paths: whether the values that lie far from the rest belong mostly to one class.

Read the labels from the most extreme value inwards. If the class has no effect, they are draws
without replacement. The odds of any other account against that one form a martingale, so they ever
reach x with a chance of at most 1/x (Ville), and the best stopping place can be chosen for free.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from sidelight.stats.ranks import OUTLIER_WEIGHT, POWER, Labels, Values

_FAR_OUT = 3  # interquartile ranges, as Tukey has it
_LOPSIDED = 1.5
"""One class's rate of outliers over the other's. Any two inputs differ a little in their noise."""
_SUSPECT_ODDS = 50
_SUSPECT_CHANCE = 1 / 32


@dataclass(frozen=True)
class Outliers:
    """The most lopsided group of extreme values, on one side of the median."""

    count: int = 0
    in_b: int = 0
    mostly_b: bool = False
    """Whether the second class has more than its share of them."""
    distance: float = 0.0
    """From the median of all values to theirs; negative below it."""
    log_odds: float = 0.0
    suspect: bool = False
    """Too lopsided to pass over, even where they are too few to prove anything."""

    @property
    def p_value(self) -> float:
        """For both sides, and divided by the test's weight."""
        return min(1.0, 2 * math.exp(-self.log_odds) / OUTLIER_WEIGHT)

    @property
    def in_their_class(self) -> int:
        return self.in_b if self.mostly_b else self.count - self.in_b


def fence(values: Values, least: float, slow_path: float) -> float:
    """How far from the median an outlier lies: past the noise, but short of any slow path."""
    low, high = np.quantile(values, [0.25, 0.75])
    return min(max(_FAR_OUT * float(high - low), least), slow_path / 2)


def both_sides(values: Values, is_b: Labels, beyond: float) -> list[Outliers]:
    """Those more than `beyond` above the median, and those as far below it."""
    distances = values - np.median(values)
    return [_side(distances, is_b, beyond, sign) for sign in (1, -1)]


def _side(distances: Values, is_b: Labels, beyond: float, sign: int) -> Outliers:
    far = np.flatnonzero(sign * distances > beyond)
    if not len(far):
        return Outliers()
    far = far[np.argsort(-sign * distances[far])]
    # Equal values have no order, so a group ends only where the value changes.
    counts = 1 + np.flatnonzero(np.diff(distances[far], append=np.inf))
    in_b = np.cumsum(is_b[far])[counts - 1]
    n, n_b = len(is_b), int(is_b.sum())
    odds = _log_odds(counts, in_b, n, n_b)
    best = int(np.argmax(odds))
    count, of_b = int(counts[best]), int(in_b[best])
    one_class = in_b[-1] in (0, len(far))
    unlikely = _log_chance(len(far), in_b[-1], n, n_b) <= math.log(_SUSPECT_CHANCE)
    return Outliers(
        count,
        of_b,
        mostly_b=of_b * n > count * n_b,
        distance=float(np.median(distances[far[:count]])),
        log_odds=max(0.0, float(odds[best])),
        suspect=bool(odds[best] >= math.log(_SUSPECT_ODDS) or (one_class and unlikely)),
    )


def _log_chance(count: ArrayLike, in_b: ArrayLike, n: int, n_b: int) -> Values:
    """Of one order of `count` labels, `in_b` of them the second class's, under shuffling."""
    count, in_b = np.asarray(count), np.asarray(in_b)
    ways = [
        special.gammaln(pool + 1) - special.gammaln(pool - drawn + 1)
        for pool, drawn in ((n_b, in_b), (n - n_b, count - in_b), (n, count))
    ]
    chance: Values = ways[0] + ways[1] - ways[2]
    return chance


def _log_odds(count: ArrayLike, in_b: ArrayLike, n: int, n_b: int) -> Values:
    """The other account is a coin of any bias, under Jeffreys's prior. 0 unless lopsided."""
    count, in_b = np.asarray(count), np.asarray(in_b)
    biased = special.betaln(in_b + 0.5, count - in_b + 0.5) - math.log(math.pi)
    rates = np.array([in_b / n_b, (count - in_b) / (n - n_b)])
    lopsided = rates.max(axis=0) >= _LOPSIDED * rates.min(axis=0)
    return np.where(lopsided, biased - _log_chance(count, in_b, n, n_b), 0.0)


def rarest_share(
    values: Values, is_b: Labels, slow_path: float, beyond: float, alpha: float
) -> float:
    """The least share of either class that is found nine times in ten, if `slow_path` is added
    to it. It must stand out among this run's own outliers. 1 if no share would do."""
    level = max(float(np.quantile(values, 0.05)) + slow_path, float(np.median(values)) + beyond)
    n, noise = len(values), int((values >= level).sum())
    reaching = float(np.mean(values + slow_path >= level))
    shares = []
    for size in (int(is_b.sum()), int((~is_b).sum())):
        # The class is given less than its part of the noise, and then fewer slow paths than due.
        part = size / n
        own = noise * part - special.ndtri(POWER) * math.sqrt(noise * part * (1 - part))
        own = max(own, 0, noise - (n - size))
        taken = np.arange(1, int(size - own) + 1)
        odds = _log_odds(noise + taken, own + taken, n, size)
        enough = taken[odds >= math.log(2 / OUTLIER_WEIGHT / alpha)]
        if not len(enough) or not reaching:
            return 1.0
        shares.append(float(special.gammaincinv(enough[0], POWER)) / reaching / (size - own))
    return min(1.0, max(shares))
