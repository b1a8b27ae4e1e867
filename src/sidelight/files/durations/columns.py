"""Which columns hold the classes and the durations. A guess that could be wrong is a refusal."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sidelight.errors import SidelightError
from sidelight.files.durations.cells import UNITS, Column


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CLASS_NAMES = _words("class label group condition variant variable case kind type name command")
_DURATION = _words("time times duration latency elapsed ttft ttfb tpot itl rtt delay took runtime")
_MOMENT = _words("timestamp ts epoch unix date datetime at uptime")
_RATE = _words("throughput rate speed tps qps rps")
_COUNTED = _words("/ per tokens toks tok requests reqs req bytes mb ops it samples")
_JMETER = _words("timestamp elapsed label")
_EPOCH_S = 1e9
_FEWEST_FOR_A_TREND = 12
_LISTED = 12


def is_header(names: list[str]) -> bool:
    timed = (Column(name, (), ()) for name in names)
    return not _CLASS_NAMES.isdisjoint(names) and any(map(_named_as_a_time, timed))


def chosen(
    found: list[Column], class_name: str | None, time_names: Sequence[str]
) -> tuple[Column | None, list[Column]]:
    """The class column and the time column; or none, and a time column for each class."""
    names = {column.name for column in found}
    if names >= {"command", "mean", "stddev"}:
        raise SidelightError("it holds only summaries; run hyperfine with --export-json")
    if names >= _JMETER:
        found = [replace(column, known_unit="ms") for column in found]
        class_name, time_names = class_name or "label", time_names or ["elapsed"]
    times = [_named(found, name, "--time-column") for name in time_names]
    if len(times) > 1:
        if class_name or len(times) > 2 or times[0] is times[1]:
            raise SidelightError("give one --time-column, or one for each of two classes")
        return None, [column.filled() for column in times]
    rest = [column for column in found if not any(column is time for time in times)]
    labels = _named(rest, class_name, "--class-column") if class_name else _class_column(rest)
    if labels:
        return labels, times or [_time_column([c for c in rest if c is not labels])]
    timed = [column for column in found if len(column.sample) and not _is_row_number(column)]
    if times or len(timed) != 2 or not _are_alike(*timed):
        raise SidelightError(
            f'no column is called "class" among {_listed(found)}; give --class-column, or a '
            "--time-column for each of two classes"
        )
    return None, [column.filled() for column in timed]


def _named(found: list[Column], name: str, flag: str) -> Column:
    matches = [column for column in found if column.name == name.strip().lower()]
    if len(matches) != 1:
        problem = "several columns are" if matches else "no column is"
        raise SidelightError(f'{flag}: {problem} called "{name[:40]}" among {_listed(found)}')
    return matches[0]


def _listed(found: Sequence[Column]) -> str:
    more = ", …" if found[_LISTED:] else ""
    return ", ".join(f'"{column.name[:40]}"' for column in found[:_LISTED]) + more


def _class_column(found: list[Column]) -> Column | None:
    if any(column.name == "class" for column in found):
        return _named(found, "class", "--class-column")
    two_valued = [c for c in found if c.distinct == 2 and len(c.cells) > 2 and not c.unit]
    likely = [column for column in found if column.name in _CLASS_NAMES]
    if len(two_valued) > 1:
        raise SidelightError(f"{_listed(two_valued)} could each be the class; give --class-column")
    if len(likely) == 1:
        return likely[0]
    # A lone flag, such as "success", is the class only if nothing else could be.
    others = [c for c in found if not len(c.sample) and c.distinct > 2]
    return two_valued[0] if two_valued and (two_valued[0] in likely or not others) else None


def _time_column(found: list[Column]) -> Column:
    possible = [column for column in found if not _why_no_duration(column)]
    named = list(filter(_named_as_a_time, possible))
    likely = [column for column in named if column.name == "seconds"] or named
    if not any(_DURATION.intersection(c.words) or c.name in UNITS for c in likely):
        likely = [c for c in possible if _named_as_a_time(c) or (c.sample % 1).any()]
    if len(likely) > 1:
        raise SidelightError(
            f"{_listed(likely[:1])} and {_listed(likely[1:2])} could both hold times; give "
            "--time-column"
        )
    if likely and (named or len(found) - sum(map(_is_row_number, found)) == 1):
        return likely[0]
    doubts = [f'"{c.name[:40]}" {why}' for c in found if c.unit and (why := _why_no_duration(c))]
    cause = doubts[0] if doubts else f'no column is called "seconds" among {_listed(found)}'
    raise SidelightError(f"{cause}; name the durations with --time-column")


def may_be_timed(column: Column) -> bool:
    return _named_as_a_time(column) and column.distinct > 1 and not _why_no_duration(column)


def _named_as_a_time(column: Column) -> bool:
    return bool(column.unit or _DURATION.intersection(column.words))


def _why_no_duration(column: Column) -> str:
    words = column.words
    if _RATE.intersection(words) or (words[1:] and words[-1] in UNITS and words[-2] in _COUNTED):
        return "is a rate"
    if _MOMENT.intersection(words) or _is_a_clock(column):
        return "looks like timestamps"
    is_text = column.distinct and not len(column.sample)
    return "holds text" if is_text and not column.unit else ""


def _is_a_clock(column: Column) -> bool:
    values = column.sample
    if len(values) and np.median(values) * UNITS[column.unit or "s"] >= _EPOCH_S:
        return True
    if len(values) < _FEWEST_FOR_A_TREND or len(np.unique(values)) < _FEWEST_FOR_A_TREND / 2:
        return False
    places = np.argsort(values, kind="stable")
    return bool(abs(np.corrcoef(places, np.arange(len(places)))[0, 1]) > 0.99)


def _is_row_number(column: Column) -> bool:
    values = column.sample
    counts = len(values) > 1 and not (values % 1).any() and (np.diff(values) > 0).all()
    return bool(counts and not column.unit)


def _are_alike(first: Column, second: Column) -> bool:
    """Whether two columns can be one quantity for two classes, and not two quantities."""
    kinds = [
        (_DURATION.intersection(c.words), c.unit, _why_no_duration(c)) for c in (first, second)
    ]
    low, high = sorted(np.median(column.sample) for column in (first, second))
    return kinds[0] == kinds[1] and not kinds[0][2] and bool(high <= 100 * low)
