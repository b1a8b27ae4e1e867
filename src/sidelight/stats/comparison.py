"""The verdict on two classes of measurements."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from sidelight.stats import ranks
from sidelight.stats.plan import MinEffect
from sidelight.stats.ranks import Labels, Values

DEFAULT_MIN_EFFECT = MinEffect(0.1, relative=True)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Two classes of measurements, and what follows from them. Made by `compare`."""

    values: Values
    is_b: Labels
    alpha: float
    min_effect: MinEffect
    in_order: bool = True
    """Whether `values` stand in the order of measurement, so that drift can be removed."""
    looks: int = 1
    """How many times the data could have been tested while they grew."""

    @property
    def a(self) -> Values:
        return self.values[~self.is_b]

    @property
    def b(self) -> Values:
        return self.values[self.is_b]

    @property
    def samples(self) -> int:
        return len(self.values)

    @cached_property
    def _views(self) -> dict[str, Values]:
        if self.is_b.all() or not self.is_b.any():
            return {}
        if self.in_order and self.samples >= 2 * ranks.DRIFT_WINDOW:
            return {"": self.values, " without drift": ranks.without_drift(self.values)}
        return {"": self.values}

    @cached_property
    def tests(self) -> dict[str, float]:
        """Each test's p-value, corrected for all the tests and all the looks."""
        return {
            test + view: min(1.0, p * len(self._views) * self.looks)
            for view, values in self._views.items()
            for test, p in ranks.p_values(values, self.is_b).items()
        }

    @property
    def p_value(self) -> float:
        return min(self.tests.values(), default=1.0)

    @cached_property
    def effect(self) -> float:
        """How much larger the second class is: the median of all differences b - a."""
        return ranks.shift(self.a, self.b) if self._views else 0.0

    @cached_property
    def detectable(self) -> float:
        """The smallest shift that this run would have found at 90% power; infinite if none."""
        steps = np.diff(np.unique(self.values))
        if not self._views or not len(steps):
            return math.inf
        alpha = self.alpha / len(self._views) / self.looks
        shifts = (ranks.detectable_shift(view, self.is_b, alpha) for view in self._views.values())
        # A coarse clock hides anything below its tick.
        return max(min(shifts), float(steps.min()))

    @property
    def verdict(self) -> Literal["leak", "clear", "inconclusive"]:
        if self.p_value <= self.alpha:
            return "leak"
        enough = self.detectable <= self.min_effect.at(float(np.median(self.values)))
        return "clear" if enough else "inconclusive"

    def raw(self, a: str = "a", b: str = "b") -> dict[str, Any]:
        """The samples in order, as a result stores them."""
        return {
            "classes": [a, b],
            "labels": self.is_b.astype(int).tolist(),
            "values": self.values.tolist(),
        }

    def __repr__(self) -> str:
        return (
            f"Comparison({self.verdict}, p_value={self.p_value:.2g}, effect={self.effect:.3g}, "
            f"detectable={self.detectable:.3g}, samples={self.samples})"
        )


def compare(
    a: ArrayLike,
    b: ArrayLike,
    *,
    alpha: float = 0.001,
    min_effect: float | MinEffect | None = None,
    order: ArrayLike | None = None,
) -> Comparison:
    """Test whether `a` and `b` differ in level, spread, tails or modes.

    `min_effect` is the shift that the data must be able to show for the verdict `clear`; it is
    10% of the median by default. `order`, if given, has one entry for each measurement as it was
    taken, true where it belongs to `b`; with it, slow drift costs no power.
    """
    first, second = np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64)
    if first.ndim != 1 or second.ndim != 1 or not len(first) or not len(second):
        raise ValueError("each class must be a flat sequence of at least one measurement")
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise ValueError("measurements must be finite")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}")
    total = len(first) + len(second)
    is_b = np.arange(total) >= len(first) if order is None else np.asarray(order, dtype=np.bool_)
    if is_b.shape != (total,) or is_b.sum() != len(second):
        raise ValueError("order must have one entry a measurement, true for each of b's")
    values = np.empty(total)
    values[~is_b], values[is_b] = first, second
    if not isinstance(min_effect, MinEffect):
        min_effect = DEFAULT_MIN_EFFECT if min_effect is None else MinEffect(min_effect)
    return Comparison(values, is_b, alpha, min_effect, in_order=order is not None)
