"""Lowers the number of links that a worker takes, when its core cannot serve them all.

Frames are sent before any other work. A worker with too many links therefore keeps them on time,
while its requests wait without end. That shows as a timer that does not fire.
"""

import asyncio
import time
from collections.abc import Callable

_ALWAYS_LINKS = 256
"""Any core serves this many, so below it a late timer has some other cause."""
_PERIOD_S, _LATE_S = 0.1, 0.15
_SHRINK, _GROW = 0.9, 1.001


class LinkLimit:
    def __init__(self, most: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._most, self._clock = most, clock
        self._links: float = most
        self._waiting_since_s: float | None = None
        self.is_overloaded = self._was_late = False

    @property
    def links(self) -> int:
        return int(self._links)

    def review(self, count: int) -> bool:
        """Call this with each batch of frames. Return whether the limit has just been lowered."""
        if count < _ALWAYS_LINKS:
            self._links = self._most
        elif self._waiting_since_s is None:
            self._waiting_since_s = self._clock()
            asyncio.get_running_loop().call_later(_PERIOD_S, self._on_timer)
        elif self._clock() - self._waiting_since_s > _PERIOD_S + _LATE_S:
            # Once is not enough, since the whole process may have been paused.
            self.is_overloaded, self._was_late = self._was_late, True
            self._waiting_since_s = self._clock()
            if self.is_overloaded:
                self._links = max(_ALWAYS_LINKS, _SHRINK * count)
            return self.is_overloaded
        return False

    def _on_timer(self) -> None:
        self._waiting_since_s = None
        self.is_overloaded = self._was_late = False
        self._links = min(self._most, self._links * _GROW)
