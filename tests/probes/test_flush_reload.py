"""Thresholds from simulated reload times."""

import numpy as np

from sidelight.probes.flush_reload import calibration_from


def test_the_threshold_keeps_clear_of_misses_though_a_few_hits_are_nearly_as_slow():
    hits, misses = np.repeat([130, 156, 364], [70, 25, 5]), np.repeat([390, 416], 50)
    found = calibration_from(0, 1, hits, misses)
    assert 156 < found.hit_below_cycles < 300
    assert (found.has_signal, found.hit_rate, found.false_hit_rate) == (True, 0.95, 0)


def test_like_times_are_no_signal():
    hits, misses = np.random.default_rng(0).integers(380, 450, (2, 1000))
    assert not calibration_from(0, 1, hits, misses).has_signal
