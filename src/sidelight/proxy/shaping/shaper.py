"""Packs an answer into frames of one size, one a tick, starting and ending on bucket boundaries.

The shaper does no I/O and reads no clock: its caller says when a tick has come. What an observer
sees is therefore a function of two bucket numbers, on a live connection and in a replay alike.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from sidelight.protocols.deltas import Delta
from sidelight.proxy.shaping.answer import Piece, Role, encode
from sidelight.proxy.shaping.profiles import Profile

BACKLOG_BYTES = 64 * 1024
# Taking more would let one fast upstream hold up every other stream's tick.
READ_BYTES_A_TICK = 48 * 1024
_HELD_BYTES = 2**20
_SHORTEST_COMMENT = len(b": .\n\n")  # a bare ":" crashes some clients
_ENVELOPE_BYTES = 256
_MERGE_FRAMES = 3  # a client sees nothing of an event until its last frame
_MERGE_REACH = 16


class Shaper:
    def __init__(self, profile: Profile, frame_scale: int = 1) -> None:
        self.frame_bytes = profile.frame_bytes * frame_scale
        self._starts = profile.start_ms.boundaries(profile.tick_ms)
        self._lengths = profile.length_ms.boundaries(profile.tick_ms)
        self._start, self._length = next(self._starts), next(self._lengths)
        self._ticks = self._frames = self._queued_bytes = self._held_bytes = 0
        self._out = bytearray()
        self._queue: deque[bytes | Delta] = deque()
        self._held: deque[bytes] = deque()
        self._ready = self._ended = self._saw_id = self._tail_placed = False
        self.done = False

    @property
    def full(self) -> bool:
        """The caller should stop reading the upstream until this turns false."""
        return self._queued_bytes + len(self._out) >= BACKLOG_BYTES

    @property
    def caught_up(self) -> bool:
        """Whatever is added now opens the next frame, so there is nothing to merge it with."""
        return bool(self._frames) and not (self._queue or self._out)

    def add(self, pieces: Iterable[Piece]) -> None:
        for role, event, has_id in pieces:
            self._saw_id |= has_id
            self._ready |= role is not Role.PREAMBLE
            if self._held and role in (Role.OUTPUT, Role.LAST_OUTPUT):
                self._release(keep=0)  # one choice finished and another goes on
            if self._held or role in (Role.CLOSING, Role.LAST_OUTPUT):
                self._held.append(encode(event))
                self._held_bytes += len(self._held[-1])
                while self._held_bytes > _HELD_BYTES and len(self._held) > 1:
                    self._release(keep=len(self._held) - 1)
            elif isinstance(event, bytes) or not self._merge(event):
                self._queue.append(event)
                self._queued_bytes += _size(event)

    def end(self) -> None:
        """No more pieces will come."""
        self._ready = self._ended = True

    def tick(self) -> bytes:
        """The frame to send at the next tick, which is empty until the stream has started."""
        self._ticks += 1
        if not self._frames:
            if self._ticks < self._start:
                return b""
            if not (self._ready or self.full):
                self._start = next(self._starts)
                return b""
        self._fill()
        frame = bytes(self._out[: self.frame_bytes])
        del self._out[: self.frame_bytes]
        self._frames += 1
        if self._frames == self._length:
            self.done = self._tail_placed
            self._length = next(self._lengths)
        return frame

    def _fill(self) -> None:
        out = self._out
        while self._queue and len(out) < self.frame_bytes:
            event = self._queue.popleft()
            self._queued_bytes -= _size(event)
            out += encode(event)
        space = self.frame_bytes - len(out)
        if space <= 0:
            return
        if self._ended:
            # The closing events go flush against the end of the bucket.
            room = (self._length - self._frames) * self.frame_bytes - len(out)
            slack = room - self._held_bytes
            if _SHORTEST_COMMENT <= slack < space + 2 * _SHORTEST_COMMENT:
                out += self._comment(slack) + b"".join(self._held)
                self._tail_placed = True
                return
        out += self._comment(max(space, _SHORTEST_COMMENT))  # any excess opens the next frame

    def _comment(self, size: int) -> bytes:
        # After an `id:`, some clients take a blank line for an event with no data, and crash.
        ending = b"\n" if self._saw_id else b"\n\n"
        return b": ".ljust(size - len(ending), b".") + ending

    def _merge(self, delta: Delta) -> bool:
        for earlier in islice(reversed(self._queue), _MERGE_REACH):
            if isinstance(earlier, bytes):
                break
            if earlier.index == delta.index:  # deltas of other choices may be passed over
                if earlier.size >= _MERGE_FRAMES * self.frame_bytes or not earlier.absorb(delta):
                    break
                self._queued_bytes += delta.size
                return True
        return False

    def _release(self, keep: int) -> None:
        while len(self._held) > keep:
            event = self._held.popleft()
            self._held_bytes -= len(event)
            self._queue.append(event)
            self._queued_bytes += len(event)


def _size(event: bytes | Delta) -> int:
    return len(event) if isinstance(event, bytes) else event.size + _ENVELOPE_BYTES
