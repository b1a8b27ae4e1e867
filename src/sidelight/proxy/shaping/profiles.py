"""What a shaped answer may look like on the wire: its clock, its frame and its buckets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Buckets:
    """Boundaries at `first`, `first * growth`, `first * growth**2` and so on."""

    first: float
    growth: float

    def __post_init__(self) -> None:
        if not (self.first > 0 and self.growth > 1):
            raise ValueError("buckets need a positive first boundary and a growth above 1")

    def boundaries(self, unit: float = 1) -> Iterator[int]:
        """The boundaries in whole units, rounded up, each larger than the last."""
        last = 0
        for step in count():
            last = max(last + 1, math.ceil(self.first * self.growth**step / unit - 1e-9))
            yield last

    def round_up(self, value: float) -> int:
        """The first boundary at or above `value`."""
        return next(boundary for boundary in self.boundaries() if boundary >= value)

    def bits(self, largest: float) -> float:
        """The most that knowing the bucket of a value up to `largest` can tell."""
        return math.log2(next(n for n, b in enumerate(self.boundaries(), 1) if b >= largest))


@dataclass(frozen=True)
class Profile:
    tick_ms: float
    frame_bytes: int
    start_ms: Buckets
    """From the request to the headers and the first frame."""
    length_ms: Buckets
    """A stream's frames times the tick, or the wait for an answer that is not streamed."""
    size_bytes: Buckets
    """The body of an answer that is not streamed."""

    def stream_bits(self, longest_s: float) -> float:
        """An upper bound on what the shape of one stream tells, whatever the prompts are."""
        return self.start_ms.bits(longest_s * 1000) + self.length_ms.bits(longest_s * 1000)


PROFILES = {
    "balanced": Profile(80, 512, Buckets(240, 2), Buckets(640, 1.5), Buckets(2048, 2)),
    "strict": Profile(80, 512, Buckets(1000, 4), Buckets(8000, 3), Buckets(16_384, 4)),
}
