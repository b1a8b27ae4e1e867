"""Simulated times of identical tiles."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from sidelight.gemm.search.tile_times import find_marks

RUN, TILES, ALPHA = 8, 240, 0.001


def marks(seed, delays=0.0, passes=12, run=RUN):
    """Runs of tiles whose first is slower and noisier, with interruptions and slow stretches."""
    rng = np.random.default_rng(seed)
    opens = np.arange(TILES) % RUN == 0 if run else np.zeros(TILES, bool)
    noise = rng.exponential(np.where(opens, 20e3, 1e3), (passes, TILES))
    stretches = np.repeat(rng.random((passes, TILES // 40)) < 0.3, 40, axis=1)
    lengths = 20e3 + noise + 8e3 * stretches + 3e6 * (rng.random((passes, TILES)) < 0.01)
    ends = np.cumsum(np.where(opens, 8e6, 1500) + delays + lengths, axis=1)
    tiles = [
        [SimpleNamespace(start=end - length, end=end) for end, length in zip(*own, strict=True)]
        for own in zip(ends, lengths, strict=True)
    ]
    return find_marks(tiles, run, ALPHA)


@pytest.mark.parametrize("run", [RUN, None])
def test_noise_leaves_no_marks(run):
    assert [marks(seed, run=run).count for seed in range(40)] == [0] * 40


@pytest.mark.parametrize("place", [80, 83])
def test_the_detectable_delay_is_found_in_a_pause_or_between_tiles(place):
    for seed in range(10):
        delay = marks(seed).detectable_ns
        assert delay < 200e3
        found = marks(seed, delay * (np.arange(TILES) == place))
        assert (found.count, found.p_value <= ALPHA) == (1, True)


def test_a_rhythm_in_the_gaps_is_found():
    assert marks(0, 10e3 * (np.arange(TILES) % 12 == 5), run=None).count == TILES // 12


def test_pauses_that_nearly_all_overrun_are_not_taken_for_even():
    places = np.arange(TILES)
    found = marks(0, 500e3 * ((places % RUN == 0) & (places < TILES - 3 * RUN)))
    assert found.count or found.detectable_ns > 500e3


@pytest.mark.parametrize(("passes", "share"), [(12, 0.8), (40, 0.4)])
def test_a_pause_that_overruns_in_only_some_passes_is_found(passes, share):
    overruns = np.outer(np.arange(passes) < share * passes, np.arange(TILES) == 80)
    found = marks(0, 1e6 * overruns, passes)
    assert (found.count, found.largest_ns) == (1, pytest.approx(1e6, rel=0.05))


def test_overruns_too_common_to_stand_out_still_leave_the_times_uneven():
    rng, places = np.random.default_rng(0), np.arange(TILES)
    overruns = (rng.random((12, TILES)) < 0.7) & (places % (2 * RUN) == 0)
    assert marks(0, 1e6 * overruns).unevenness_ns > 900e3 > 10 * marks(0).unevenness_ns


def test_one_pass_can_show_nothing():
    found = marks(0, 1e6 * (np.arange(TILES) == 83), passes=1)
    assert (found.count, found.detectable_ns) == (0, math.inf)
