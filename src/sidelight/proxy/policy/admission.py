"""Refuses new streams while the ones in progress can still keep their clock."""

import time
from collections.abc import Callable

_ALWAYS_SHARE = 0.8
_BUSY_SHARE = 0.7
_LATE_S = 0.005
_SAMPLE_S = 0.25
_SMOOTHING = 0.002


class Admission:
    """Admits up to `limit` streams, and the last fifth only while the worker has time to spare.

    A stream's cost shows only once its tokens flow, too late to stop a burst of requests, so the
    limit itself must be one that the worker can hold.
    """

    def __init__(
        self,
        limit: int,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self.active = 0
        self._limit, self._clock, self._cpu_clock = limit, clock, cpu_clock
        self._sampled_at, self._cpu_at = clock(), cpu_clock()
        self._busy_share = self._late_s = 0.0

    def has_room(self) -> bool:
        self._sample()
        strained = self._busy_share > _BUSY_SHARE or self._late_s > _LATE_S
        return self.active < (self._limit * _ALWAYS_SHARE if strained else self._limit)

    def note_tick(self, late_s: float) -> None:
        self._late_s += _SMOOTHING * (late_s - self._late_s)

    def _sample(self) -> None:
        now = self._clock()
        if now - self._sampled_at >= _SAMPLE_S:
            cpu = self._cpu_clock()
            self._busy_share = (cpu - self._cpu_at) / (now - self._sampled_at)
            self._sampled_at, self._cpu_at = now, cpu
