"""Sequential testing: measures two classes in random order until there is a verdict."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from sidelight.stats.comparison import DEFAULT_MIN_EFFECT, Comparison, Extended
from sidelight.stats.one_sided import BLOCK, NEAR_MISS
from sidelight.stats.plan import Plan
from sidelight.stats.ranks import Labels

T = TypeVar("T")

_RARE_PATHS_MET = 64


def looks_up_to(first: int, most: int) -> list[int]:
    """Return the sample sizes of the interim analyses, which double from `first` up to `most`.

    They are fixed in advance and share alpha equally, so stopping at any of them preserves the
    false-alarm rate.
    """
    looks = [min(first, most)]
    while looks[-1] < most:
        looks.append(min(2 * looks[-1], most))
    return looks


def growing(
    measure: Callable[[Labels], Sequence[T]], draw: Callable[[int], Labels], looks: Sequence[int]
) -> Iterator[tuple[list[T], Labels]]:
    """Take measurements, and yield all observations and labels so far at each size in `looks`."""
    taken: list[T] = []
    is_b = np.empty(0, dtype=np.bool_)
    for look in looks:
        labels = draw(look - len(taken))
        taken, is_b = [*taken, *measure(labels)], np.concatenate([is_b, labels])
        yield taken, is_b


def in_blocks(
    take: Callable[[bool], T], looks: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[list[T], Labels]]:
    """Yield all measurements so far at each sample size, taken in shuffled, balanced blocks."""
    return growing(
        lambda labels: [take(label) for label in labels.tolist()],
        lambda count: np.concatenate(
            [rng.permutation(BLOCK) < BLOCK // 2 for _ in range(count // BLOCK)]
        ),
        looks,
    )


def is_settled(found: Comparison) -> bool:
    """Return whether sampling can stop: the verdict is a leak, or clear with no borderline p-value.

    A borderline p-value keeps sampling going even if the effect is below the minimum.
    """
    return found.verdict == "leak" or (
        found.verdict == "clear" and found.p_value >= min(1.0, NEAR_MISS * found.looks)
    )


def compare_live(
    measure: Callable[[Labels], ArrayLike],
    *,
    plan: Plan,
    first_look: int,
    max_samples: int,
    rng: np.random.Generator | None = None,
) -> Comparison:
    """Measure two classes in batches until there is a verdict or `max_samples` is reached.

    `measure` takes a batch of labels and returns one value for each. Each label is a fair coin, so
    all orders of the labels are equally likely and the tests are exact. The data are tested after
    `first_look` samples, and again each time that number doubles.
    """
    if first_look < 1 or max_samples < 1:
        raise ValueError("first_look and max_samples must be at least 1")
    for found in _at_each_look(measure, plan, looks_up_to(first_look, max_samples), rng):
        if is_settled(found):
            break
    return found


def compare_until_rare(
    measure: Callable[[Labels], ArrayLike],
    *,
    plan: Plan,
    first_look: int,
    max_samples: int,
    rarest: float,
    seconds: float | None = None,
    rng: np.random.Generator | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Comparison:
    """Run `compare_live`, and continue after a `clear` verdict to look for rare slow paths.

    Sampling goes on until a slow path in a share `rarest` of the calls would have been detected. If
    the outliers look suspicious, it takes up to four times `max_samples`.

    If `seconds` is given, it gives up on `rarest` when that time runs out, or when many such paths
    would have occurred and only the machine's own outliers could be hiding them.
    """
    looks = [*looks_up_to(first_look, max_samples), 2 * max_samples, 4 * max_samples]
    began, settled = clock(), None
    taken = _at_each_look(measure, plan, looks, rng)
    for whole, following in zip(taken, [*looks[1:], math.inf], strict=True):
        found = Extended.of(settled, whole) if settled else whole
        spent = found.samples >= max_samples
        if found.verdict == "leak" or (spent and found.verdict == "inconclusive"):
            break
        if settled or spent or is_settled(found):
            settled = settled or found
            late = seconds is not None and (
                (clock() - began) * following / found.samples > seconds
                or found.samples * rarest >= _RARE_PATHS_MET
            )
            if not found.outliers.suspect and (spent or late or found.rarest <= rarest):
                break
    return found


def _at_each_look(
    measure: Callable[[Labels], ArrayLike],
    plan: Plan,
    looks: Sequence[int],
    rng: np.random.Generator | None,
) -> Iterator[Comparison]:
    def checked(labels: Labels) -> Sequence[float]:
        measured = np.asarray(measure(labels), dtype=np.float64)
        if measured.shape != labels.shape or not np.isfinite(measured).all():
            raise ValueError("measure must return one finite value for each label")
        return list(measured.tolist())

    coin, least = rng or plan.rng("labels"), plan.min_effect or DEFAULT_MIN_EFFECT
    for values, is_b in growing(checked, lambda count: coin.random(count) < 0.5, looks):
        yield Comparison(np.array(values), is_b, plan.alpha, least, looks=len(looks))


def interleave(
    a: Callable[[], float],
    b: Callable[[], float],
    *,
    plan: Plan,
    first_look: int = 32,
    max_samples: int = 256,
    rng: np.random.Generator | None = None,
) -> Comparison:
    """Compare `a` and `b`, which each take one measurement, by calling them in random order."""
    return compare_live(
        lambda labels: [(a, b)[label]() for label in labels.tolist()],
        plan=plan,
        first_look=first_look,
        max_samples=max_samples,
        rng=rng,
    )
