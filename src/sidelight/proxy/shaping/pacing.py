"""The clock that frames leave on.

Making a frame takes longer when it holds more tokens. An event loop sleeps in whole milliseconds
from whenever its work ended, so with a timer for each stream that time shows in the moment that
the frame leaves. Here all streams share one grid of beats, which is struck exactly: a frame is
made on the beat before its own, and on any beat the writes go before the making.
"""

import asyncio
import math
import time
from collections.abc import Callable
from enum import IntEnum

from sidelight.proxy.shaping.profiles import Profile

_LONGEST_BEAT_MS = 5
_COARSE_TIMER_S = 0.0012


def beat_s(profile: Profile) -> float:
    """The grid's step: a whole fraction of the tick."""
    return profile.tick_ms / math.ceil(profile.tick_ms / _LONGEST_BEAT_MS) / 1000


class Turn(IntEnum):
    WRITE = 0
    MAKE = 1


class Metronome:
    """One worker's beats, numbered from the clock's zero."""

    def __init__(
        self,
        profile: Profile,
        clock: Callable[[], float] = time.perf_counter,
        block: Callable[[float], None] = time.sleep,
    ) -> None:
        self.profile, self.beat_s = profile, beat_s(profile)
        self.clock, self._block = clock, block
        self._waiting: dict[int, tuple[list[asyncio.Future[None]], ...]] = {}

    def wait(self, beat: int, turn: Turn) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if beat not in self._waiting:
            self._waiting[beat] = ([], [])
            loop.call_later(max(self._left_s(beat) - _COARSE_TIMER_S, 0), self._strike, beat)
        waiter = loop.create_future()
        self._waiting[beat][turn].append(waiter)
        return waiter

    def _left_s(self, beat: int) -> float:
        return beat * self.beat_s - self.clock()

    def _strike(self, beat: int) -> None:
        if (left_s := self._left_s(beat)) > 0:
            self._block(left_s)  # exact, and nothing else can start just before the beat
        for waiters in self._waiting.pop(beat):
            for waiter in waiters:
                if not waiter.cancelled():
                    waiter.set_result(None)


class Pacer:
    """Waits for moments counted from one beat, so that lateness never accumulates."""

    def __init__(self, metronome: Metronome, offset_s: float = 0) -> None:
        self._metronome, self.profile, self.lead_s = metronome, metronome.profile, metronome.beat_s
        self._origin = math.ceil((metronome.clock() + offset_s) / self.lead_s)

    @property
    def elapsed_s(self) -> float:
        return self._metronome.clock() - self._origin * self.lead_s

    def to_make(self, moment_s: float) -> asyncio.Future[None]:
        """Waits until it is time to make what will be written at `moment_s`."""
        return self._metronome.wait(self._beat(moment_s) - 1, Turn.MAKE)

    def to_write(self, moment_s: float) -> asyncio.Future[None]:
        return self._metronome.wait(self._beat(moment_s), Turn.WRITE)

    def _beat(self, moment_s: float) -> int:
        return self._origin + math.ceil(moment_s / self.lead_s - 1e-6)
