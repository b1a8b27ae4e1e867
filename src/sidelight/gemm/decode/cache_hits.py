"""Reads loop counts from cache hits on the first lines of OpenBLAS's routines.

A hit says only that a line was fetched. Some calls are missed, some are hit several times, and
prefetching and speculation fetch routines that do not run. So steps are counted by their rhythm:
the strips of a panel come in an even burst, and each further block lasts about as long as a burst.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_high

import numpy as np

from sidelight.gemm.blocking import Panel
from sidelight.gemm.trace import PACK_A, PACK_B, Events, Routine

ROUND_NS = 2500
"""About one round of probes."""
PAUSE_NS = 200_000_000
"""A program that is idle for this long is between two queries."""
_OPENING_NS = 20_000
_IN_SIGHT = 0.75
_MOST_FILLED = 3

_Hit = tuple[int, str]
"""Time, and A or B for a packing or K for the kernel."""


@dataclass(frozen=True)
class Sighting:
    start: int
    end: int
    panels: tuple[Panel, ...]
    """Empty for a product that skipped the loops."""


@dataclass
class _Burst:
    steps: list[int]
    end: int


def fewer(panel: Panel) -> Panel:
    """With `more`, the margin of a count: one step, or a twentieth."""
    return Panel(
        max(1, panel.inner - 1 - panel.inner // 20), max(0, panel.outer - 1 - panel.outer // 20)
    )


def more(panel: Panel) -> Panel:
    return Panel(panel.inner + 1 + panel.inner // 20, panel.outer + 1 + panel.outer // 20)


def queries_in_sight(events: Events) -> list[tuple[int, int]]:
    """The spans between pauses, but for those during which the signal faded."""
    spans = np.split(events, np.flatnonzero(np.diff(events["start"]) > PAUSE_NS) + 1)
    kernels = [int(np.sum(span["routine"] == Routine.KERNEL)) for span in spans]
    return [
        (int(span["start"][0]), int(span["start"][-1]) + 1)
        for span, seen in zip(spans, kernels, strict=True)
        if seen and seen >= _IN_SIGHT * np.quantile(kernels, 0.9)
    ]


def sightings(events: Events) -> Iterator[Sighting]:
    for call in _calls(events[["start", "routine"]].tolist()):
        seen = Counter(routine for _, routine in call)
        # A product packs B one way. Hits on the other way are the prefetcher's.
        b = max(PACK_B, key=seen.__getitem__)
        letters: dict[int, str] = {**dict.fromkeys(PACK_A, "A"), b: "B", Routine.KERNEL: "K"}
        hits = [(time, letters[routine]) for time, routine in call if routine in letters]
        if seen[b] and seen[Routine.KERNEL]:
            last = max(time for time, letter in hits if letter == "K")
            end = next((t for t, r in call if r == Routine.FREE and t > last), last + 1)
            hits = [hit for hit in hits if hit[0] <= last]
            if panels := _panels(hits, end):
                yield Sighting(call[0][0], end, panels)
        elif seen[Routine.PERMIT] and not seen[Routine.ALLOC]:
            yield Sighting(call[0][0], call[0][0] + ROUND_NS, ())


def _calls(hits: list[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    call: list[tuple[int, int]] = []
    for time, routine in hits:
        opens = routine in (Routine.PERMIT, Routine.ALLOC)
        if call and ((opens and time - call[0][0] > _OPENING_NS) or time - call[-1][0] > PAUSE_NS):
            yield call
            call = []
        call.append((time, routine))
    yield call


def _panels(hits: list[_Hit], end: int) -> tuple[Panel, ...]:
    kernels = [b[0] for a, b in pairwise(hits) if (a[1], b[1]) == ("B", "K")]
    packs = np.searchsorted([time for time, letter in hits if letter == "A"], kernels, "right")
    beats = np.diff(kernels)[np.diff(packs) == 0]
    beat_ns = float(np.quantile(beats, 0.4)) if len(beats) else 0.0
    bursts = _joined(_bursts(hits, end, beat_ns), hits, beat_ns)
    if not bursts:
        return ()
    counts = [_strips(burst, beat_ns) for burst in bursts]
    strips = median_high(count for count in counts for _ in range(count))
    # The end of the routine that packs A shares a line with the start of the one that packs B.
    real = [burst for burst, count in zip(bursts, counts, strict=True) if count * 2 > strips]
    burst_ns = median(burst.end - burst.steps[0] for burst in real)
    ends = [*(burst.steps[0] for burst in real[1:]), end]
    outer = median_high(_blocks(hits, real, ends, burst_ns))
    if outer:
        return (Panel(strips, outer),) * len(real)
    # Without further blocks, only one packing parts two panels, and it may have been missed.
    whole = [count for count in counts if count * 2 > strips] if len(counts) < 3 else counts
    strips = median_high(whole) if len(counts) >= 3 else min(whole)
    return (Panel(strips, 0),) * max(1, round(sum(counts) / strips))


def _bursts(hits: list[_Hit], end: int, beat_ns: float) -> list[_Burst]:
    """Runs of steps that pack B. A packing of A ends one, and so does a long silence."""
    bursts: list[_Burst] = []
    running, last, since = False, "A", 0
    for time, letter in hits:
        if running and (letter == "A" or time - since > (_MOST_FILLED + 1) * beat_ns > 0):
            running = False
            bursts[-1].end = min(time, int(since + (2 * beat_ns or time)))
        if letter == "B" and not running and not (last == "A" and time - since < ROUND_NS):
            bursts.append(_Burst([time], end))
            running = True
        elif running and (last, letter) == ("B", "B") and len(bursts[-1].steps) == 1:
            bursts[-1].steps[0] = time  # the first was fetched while A was being packed
        elif running and ((last, letter) == ("K", "B") or time - since > 0.75 * beat_ns > 0):
            repeated = (last, letter) == ("B", "K") and time - since < 1.2 * beat_ns
            if not repeated:
                bursts[-1].steps.append(time)
        if running:
            since = bursts[-1].steps[-1]
        elif letter == "A" and last != "A":
            since = time
        last = letter
    return bursts


def _joined(bursts: list[_Burst], hits: list[_Hit], beat_ns: float) -> list[_Burst]:
    """Mend bursts that a false hit or a fading signal broke: a real packing of A takes time."""
    packs = [time for time, letter in hits if letter == "A"]
    longest_ns = max((burst.end - burst.steps[0] for burst in bursts), default=0)
    joined = bursts[:1]
    for burst in bursts[1:]:
        last, first = joined[-1].steps[-1], burst.steps[0]
        packed = bisect_left(packs, last - beat_ns) < bisect_right(packs, first)
        fewest, most = sorted((len(joined[-1].steps), len(burst.steps)))
        # Panels are all alike, so two like bursts are two panels even if no packing was seen.
        alike = fewest > 0.75 * most
        if first - last < (1.15 * beat_ns if packed or alike else 0.3 * longest_ns):
            joined[-1] = _Burst(joined[-1].steps + burst.steps, burst.end)
        else:
            joined.append(burst)
    return joined


def _strips(burst: _Burst, beat_ns: float) -> int:
    filled = (
        max(1, round((b - a) / beat_ns - 0.15)) if beat_ns > ROUND_NS else 1
        for a, b in pairwise(burst.steps)
    )
    return 1 + sum(filled)


def _blocks(hits: list[_Hit], bursts: list[_Burst], ends: list[int], burst_ns: float) -> list[int]:
    """For each panel, the further blocks of A between its burst and the next."""
    packs = np.array([time for time, letter in hits if letter == "A"], np.int64)
    kernels = np.array([time for time, letter in hits if letter == "K"], np.int64)
    intervals = []
    for burst, end in zip(bursts, ends, strict=True):
        marks = [burst.end]
        inside = kernels[slice(*np.searchsorted(kernels, [burst.end + 1, end]))]
        for time in [*packs[slice(*np.searchsorted(packs, [burst.end, end]))].tolist(), end]:
            # What follows the last kernel is the next panel's opening.
            if len(inside) and marks[-1] < inside[-1] and time - marks[-1] > 0.35 * burst_ns:
                marks.append(time)
        intervals.append(np.diff(marks))
    pooled = np.concatenate(intervals)
    block_ns = max(1.0, 1.2 * burst_ns, np.median(pooled) if len(pooled) >= 4 else 0)
    return [int(np.clip(np.round(own / block_ns), 1, _MOST_FILLED).sum()) for own in intervals]
