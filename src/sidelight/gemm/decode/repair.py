"""Recovers calls and loops from one thread's events when some are missed and some are false.

Gemm's order is redundant: every kernel follows a packing, and every panel repeats the last. A
missed event also leaves a hole in time, and a false one overlaps a real one or stands alone.
"""

from dataclasses import dataclass, field
from math import inf, nan
from statistics import median

from sidelight.gemm.decode.calls import Event, TimedPanel, without_overlaps
from sidelight.gemm.trace import DRIVERS, PACK_A, PACK_B, UNPACKED, Routine, Trace

# Routines of one call follow each other within about 0.1 µs, and calls are microseconds apart.
_HOLE_NS = 1500


@dataclass
class Repaired:
    start: int
    end: int
    scaled: bool = False
    bypass: Routine | None = None
    panels: list[TimedPanel] = field(default_factory=list)


def repair(trace: Trace, *, b_first: bool) -> list[Repaired]:
    hole_ns = max(_HOLE_NS, 2.5 * trace.resolution_ns)
    first, second = (PACK_B, PACK_A) if b_first else (PACK_A, PACK_B)
    names = dict.fromkeys(first, "1") | dict.fromkeys(second, "2") | {Routine.KERNEL: "K"}
    seen = without_overlaps(trace.events)[["routine", "start", "end"]]
    events = _without_loners(seen[seen["routine"] != Routine.BYPASS].tolist(), hole_ns)
    letters = [names.get(Routine(event[0]), "") for event in events]

    calls: list[Repaired] = []
    last, last_end = "", -inf
    for index, (routine, start, end) in enumerate(events):
        letter, hole = letters[index], start - last_end
        ahead = "".join(letters[index + 1 : index + 3])
        inside = last and letter != "1" and hole <= hole_ns and ahead[:1] in ("2", "K")
        if not letter and inside and routine not in UNPACKED:
            continue  # nothing opens in the middle of a loop
        busy = not calls or calls[-1].panels or calls[-1].bypass
        if not calls or (busy and not letter) or (letter == "1" and last == "K" and hole > hole_ns):
            calls.append(Repaired(start, end))
        call = calls[-1]
        if letter and call.bypass:
            calls.append(call := Repaired(start, end))
        if routine in UNPACKED:
            call.bypass = Routine(routine)
        call.scaled |= routine == Routine.BETA
        if letter:
            _extend(call.panels, last, letter, ahead, end - start, hole, hole_ns)
        last, last_end = letter, start if routine in DRIVERS else end
        call.end = int(last_end)
    for call in calls:
        call.panels = [panel for panel in call.panels if panel.inner]
    return [call for call in calls if call.panels or call.bypass]


def _without_loners(events: list[Event], hole_ns: float) -> list[Event]:
    ends = [start if routine in DRIVERS else end for routine, start, end in events]
    before = [-inf, *ends[:-1]]
    after = [*(event[1] for event in events[1:]), inf]
    return [
        event
        for event, end, previous, following in zip(events, ends, before, after, strict=True)
        if min(event[1] - previous, following - end) <= hole_ns or end - event[1] > hole_ns
    ]


def _extend(
    panels: list[TimedPanel],
    last: str,
    letter: str,
    ahead: str,
    duration: int,
    hole: float,
    hole_ns: float,
) -> None:
    """Count one event of the loops, supplying whichever neighbour must have been missed."""
    if letter == "1":
        expected = panels[-2].counts.outer if len(panels) > 1 else 0
        short = bool(panels) and len(panels[-1].outer) < expected
        # "1K2" is an opening that lost its "2", unless this panel still lacks a block.
        if not panels or ahead[:1] == "2" or (ahead == "K2" and not short):
            panels.append(TimedPanel())
        else:
            panels[-1].outer.append(nan)
        return
    if not panels:
        panels.append(TimedPanel())
    panel = panels[-1]
    seen = [value for value in panel.inner[-8:] if value == value]
    usual = median(seen) if seen else inf
    if letter == "2":
        if panel.outer or (last == "K" and hole > hole_ns and not usual < hole < 1.5 * usual):
            panels.append(panel := TimedPanel())  # its opening was missed
        elif last == "K" and hole > hole_ns:
            panel.inner.append(nan)  # a hole of one step's length
        panel.inner.append(nan)
    elif last == "2":
        panel.inner[-1] = duration
    elif last == "1" and panel.outer:
        panel.outer[-1] = duration
    elif panel.outer or (panel.inner and (duration > 2 * usual or hole > max(usual, hole_ns))):
        panel.outer.append(duration)
    else:
        panel.inner.append(duration)
