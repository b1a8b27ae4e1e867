"""Measuring two classes in random order until the answer is known."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from sidelight.stats.comparison import DEFAULT_MIN_EFFECT, Comparison
from sidelight.stats.plan import Plan
from sidelight.stats.ranks import Labels


def compare_live(
    measure: Callable[[Labels], ArrayLike],
    *,
    plan: Plan,
    first_look: int,
    max_samples: int,
    rng: np.random.Generator | None = None,
) -> Comparison:
    """Call `measure` on batches of labels, for one value a label, until there is a verdict.

    Each label is a fair coin, so at every look all orders of the labels are equally likely and
    the tests are exact. The looks double from `first_look` and are fixed beforehand; each has an
    equal share of alpha, so stopping at any of them keeps the false-alarm rate.
    """
    if first_look < 1 or max_samples < 1:
        raise ValueError("first_look and max_samples must be at least 1")
    rng = rng or plan.rng("labels")
    looks = [min(first_look, max_samples)]
    while looks[-1] < max_samples:
        looks.append(min(2 * looks[-1], max_samples))
    values, is_b = np.empty(0), np.empty(0, dtype=np.bool_)
    for look in looks:
        labels = rng.random(look - len(values)) < 0.5
        measured = np.asarray(measure(labels), dtype=np.float64)
        if measured.shape != labels.shape or not np.isfinite(measured).all():
            raise ValueError("measure must return one finite value for each label")
        values, is_b = np.concatenate([values, measured]), np.concatenate([is_b, labels])
        comparison = Comparison(
            values, is_b, plan.alpha, plan.min_effect or DEFAULT_MIN_EFFECT, looks=len(looks)
        )
        if comparison.verdict != "inconclusive":
            break
    return comparison


def interleave(
    a: Callable[[], float],
    b: Callable[[], float],
    *,
    plan: Plan,
    first_look: int = 32,
    max_samples: int = 256,
    rng: np.random.Generator | None = None,
) -> Comparison:
    """`compare_live` for two functions that each take one measurement."""
    return compare_live(
        lambda labels: [(a, b)[label]() for label in labels.tolist()],
        plan=plan,
        first_look=first_look,
        max_samples=max_samples,
        rng=rng,
    )
