import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sidelight.stats import MinEffect, Plan
from sidelight.stats.live import in_blocks, is_settled
from sidelight.stats.one_sided import OneSided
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

    for values, is_b in in_blocks(lambda is_b: noise() + shift * is_b, [16, 32, 64], rng):
        found = OneSided(
            np.array(values), is_b, plan.alpha, plan.min_effect, looks=3, max_samples=64
        )
        if is_settled(found):
            break
    return found


def test_stopping_early_keeps_the_false_alarm_rate():
    rng, plan = np.random.default_rng(0), Plan(0.05, min_effect=MinEffect(1e-9))
    assert sum(run(rng, 0, plan).verdict == "leak" for _ in range(150)) <= 12


def test_a_shift_of_the_stated_detectable_size_is_usually_found():
    rng, plan = np.random.default_rng(0), Plan(0.001, min_effect=MinEffect(1e-9))
    found = [run(rng, run(rng, 0, plan).detectable, plan).verdict == "leak" for _ in range(40)]
    assert np.mean(found) >= 0.8


def test_a_real_shift_is_seldom_ruled_out_by_the_floor_and_no_shift_usually_is():
    rng, is_b = np.random.default_rng(0), np.arange(32) % 2 == 1

    def bound(shift):
        values = 1 + rng.exponential(1, 32) * (rng.random(32) < 0.6) + shift * is_b
        return OneSided(values, is_b, 0.001, MinEffect(0.5)).beyond_floor

    assert np.mean([bound(0.5) < 0.499 for _ in range(2000)]) < 1 / 128
    assert np.mean([bound(0) < 0.499 for _ in range(2000)]) > 0.9
