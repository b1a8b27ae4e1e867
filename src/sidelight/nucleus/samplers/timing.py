"""Timing a sampler on real rows of logits."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sidelight.nucleus.samplers.adapters import Rows, Sampler
from sidelight.stats.stopwatch import time_queued, undisturbed

_STAGED_ROWS, _FEWEST_STAGED_STEPS = 16, 4
_FEWEST_BATCHES = 16


@dataclass(frozen=True)
class Bench:
    """A sampler, the rows that a text gives it, and its inputs: single rows, or batches of them."""

    sampler: Sampler
    rows: Rows
    sizes: NDArray[np.int64]
    """Each input's nucleus size; for a batch, the mean."""
    inputs: NDArray[np.intp]
    """Each input's row, or rows."""

    @classmethod
    def of(cls, sampler: Sampler, rows: Rows) -> "Bench":
        sizes = np.array([sampler.size(row) for row in rows], dtype=np.int64)
        return cls(sampler, rows, sizes, np.arange(len(rows)))

    def in_batches(self, sampler: Sampler, batch: int) -> "Bench":
        """Every row, in batches of like size, so that the batches differ as much as the rows."""
        count = max(math.ceil(len(self.rows) / batch), _FEWEST_BATCHES)
        ranks = np.arange(count * batch) * len(self.rows) // (count * batch)
        inputs = np.argsort(self.sizes, kind="stable")[ranks].reshape(count, batch)
        return Bench(sampler, self.rows, self.sizes[inputs].sum(axis=1) // batch, inputs)

    def time_rows(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Seconds of one step on each of these inputs, in this order.

        Several inputs are staged first. Fetching one just before its step would leave the cache
        in a state that follows where it lies, and show as a leak of the harness's own.
        """
        order = self.inputs[np.asarray(indices, dtype=np.intp)]
        steps = max(_STAGED_ROWS // self.inputs[0].size, _FEWEST_STAGED_STEPS)
        staged = np.empty((steps, *order.shape[1:], self.rows.shape[1]), dtype=np.float32)
        load, step, clock = self.sampler.load, self.sampler.step, time.perf_counter_ns
        elapsed_ns = []
        # A batch outlasts the scheduler's turn, so on a busy machine most steps hold a wait.
        with undisturbed(), time_queued() if order.ndim > 1 else nullcontext(int) as queued:
            for start in range(0, len(order), steps):
                some = order[start : start + steps]
                self.rows.take(some, axis=0, out=staged[: len(some)], mode="clip")
                for logits in staged[: len(some)]:
                    load(logits)
                    began = clock() - queued()
                    step()
                    waited = queued()
                    elapsed_ns.append(clock() - waited - began)
        return np.array(elapsed_ns, np.float64) / 1e9
