"""The exact distribution of the kernel's candidates, read off its random numbers by bisection."""

import numpy as np

from sidelight.sampling import cpu
from sidelight.sampling.request import Request, Task, steps_of

_LANES = {"avx512": 16, "avx2": 8, "neon": 4, "portable": 4}
_BLOCK = 256
_BITS = 40


def candidate_distribution(row: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Each token's chance at p = 1, where a draw is its first candidate, to within 2^-40.

    That candidate is the token at a fraction of the running sum, which runs by lane.
    """
    order = np.argsort(np.arange(len(row)) % _LANES[cpu.PATHS[cpu.path]], kind="stable")
    places, steps = np.argsort(order), steps_of((), 1.0, temperature)
    rows = np.tile(row, (_BLOCK, 1))
    starts = np.zeros(len(row), np.uint64)
    for first in range(0, len(row), _BLOCK):
        wanted, start = np.arange(len(row))[first : first + _BLOCK], starts[first : first + _BLOCK]
        for bit in reversed(range(_BITS)):
            trial = start | np.uint64(1 << bit)
            request = Request(Task.DRAW, steps, _state_before(trial << np.uint64(64 - _BITS)))
            earlier = places[cpu.run_array(rows[: len(trial)], request)] < wanted
            start[earlier] = trial[earlier]
    return np.diff(starts / 2.0**_BITS, append=1)[places]


def _state_before(words: np.ndarray) -> np.ndarray:
    """SplitMix64, backwards."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        words = words ^ words >> shift ^ words >> 2 * shift
        words = words * np.uint64(pow(factor, -1, 1 << 64))
    return words - np.uint64(0x9E3779B97F4A7C15)
