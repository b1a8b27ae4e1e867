"""Timing a sampler on real rows of logits."""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sidelight.nucleus.samplers.adapters import Rows, Sampler
from sidelight.stats.stopwatch import undisturbed

_STAGED_ROWS = 16


@dataclass(frozen=True)
class Bench:
    """A sampler, the rows that a text gives it, and the size that it finds in each."""

    sampler: Sampler
    rows: Rows
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, sampler: Sampler, rows: Rows) -> "Bench":
        return cls(sampler, rows, np.array([sampler.size(row) for row in rows], dtype=np.int64))

    def time_rows(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Seconds of one step on each of these rows, in this order.

        Rows are staged in batches first. Fetching one just before its step would leave the cache
        in a state that follows where the row lies, and show as a leak of the harness's own.
        """
        order = np.asarray(indices, dtype=np.intp)
        staged = np.empty((_STAGED_ROWS, self.rows.shape[1]), dtype=np.float32)
        load, step, clock = self.sampler.load, self.sampler.step, time.perf_counter_ns
        elapsed_ns = []
        with undisturbed():
            for start in range(0, len(order), _STAGED_ROWS):
                batch = order[start : start + _STAGED_ROWS]
                self.rows.take(batch, axis=0, out=staged[: len(batch)], mode="clip")
                for row in staged[: len(batch)]:
                    load(row)
                    began = clock()
                    step()
                    elapsed_ns.append(clock() - began)
        return np.array(elapsed_ns, np.float64) / 1e9
