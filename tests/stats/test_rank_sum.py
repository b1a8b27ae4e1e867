import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sidelight.stats import MinEffect, Plan
from sidelight.stats.live import is_larger
from sidelight.stats.rank_sum import rank_sum

BLOCKS = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=6)


def by_enumeration(blocks):
    ranked = [(stats.rankdata(values), marked) for values, marked in blocks]
    observed = sum(ranks[marked].sum() for ranks, marked in ranked)
    sums = [map(sum, itertools.combinations(ranks, marked.sum())) for ranks, marked in ranked]
    return np.mean([sum(parts) >= observed for parts in itertools.product(*sums)])


@settings(max_examples=50)
@given(st.lists(BLOCKS, min_size=1, max_size=2))
def test_the_p_value_is_the_share_of_all_shuffles(rows):
    blocks = [tuple(map(np.array, zip(*block, strict=True))) for block in rows]
    mirrored = [(-values, marked) for values, marked in blocks]
    assert rank_sum(blocks) == pytest.approx((by_enumeration(blocks), by_enumeration(mirrored)))


def run(rng, shift, plan):
    """Skewed noise on a level that drifts."""
    steps = itertools.count()

    def noise():
        return rng.lognormal(0, 0.5) + next(steps) / 100

    return is_larger(lambda is_b: noise() + shift * is_b, plan=plan, max_samples=64, rng=rng)


def test_stopping_early_keeps_the_false_alarm_rate():
    rng, plan = np.random.default_rng(0), Plan(0.05, min_effect=MinEffect(1e-9))
    assert sum(run(rng, 0, plan).verdict == "leak" for _ in range(150)) <= 12


def test_a_shift_of_the_stated_detectable_size_is_usually_found():
    rng, plan = np.random.default_rng(0), Plan(0.001, min_effect=MinEffect(1e-9))
    found = [run(rng, run(rng, 0, plan).detectable, plan).verdict == "leak" for _ in range(40)]
    assert np.mean(found) >= 0.8
