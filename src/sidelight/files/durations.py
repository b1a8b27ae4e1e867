"""The `class,seconds` file that `audit timings` reads."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sidelight.errors import SidelightError
from sidelight.files.tables import read_table

_UNITS = {
    name: scale
    for scale, names in {
        1.0: "s sec secs second seconds",
        1e-3: "ms msec millis millisecond milliseconds",
        1e-6: "us µs μs usec micros microsecond microseconds",
        1e-9: "ns nsec nanos nanosecond nanoseconds",
    }.items()
    for name in names.split()
}
_LONGEST_S = 1e12
_WANTED = 'the columns "class" and "seconds" (or another unit, as in "time (ms)")'
_COULD_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+")


@dataclass(frozen=True)
class Durations:
    classes: tuple[str, str]
    is_second: NDArray[np.bool_]
    seconds: NDArray[np.float64]
    """In the order of the file."""


def read_durations(path: Path) -> Durations:
    table = read_table(path, lambda names: "class" in names and any(map(_unit, names)), _WANTED)
    class_column, time_column = table.header.index("class"), _time_column(path, table.header)
    classes: list[str] = []
    labels, cells, lines = [], [], []
    for line, row in table.rows:
        name = row[class_column].strip().lower()
        if not name:
            raise SidelightError(f"{path} line {line}: the class is empty")
        if name not in classes:
            classes.append(name)
        if len(classes) > 2:
            raise SidelightError(
                f'{path} line {line}: "{name[:40]}" is a third class; compare two at a time'
            )
        labels.append(name != classes[0])
        cells.append(row[time_column].strip())
        lines.append(line)
    if len(classes) < 2:
        found = f'only the class "{classes[0][:40]}"' if classes else "no rows"
        raise SidelightError(f"{path}: {found}; a comparison needs two classes")
    scale = _UNITS[_unit(table.header[time_column])]
    return Durations(
        (classes[0], classes[1]), np.array(labels), _numbers(path, cells, lines) * scale
    )


def _unit(column: str) -> str:
    words = re.findall(r"[^\W\d_]+", column)
    return words[-1] if words and words[-1] in _UNITS else ""


def _time_column(path: Path, header: list[str]) -> int:
    names = [name for name in header if name == "seconds"] or list(filter(_unit, header))
    if len(names) > 1:
        raise SidelightError(
            f'{path}: "{names[0]}" and "{names[1]}" both hold times; name only one "seconds"'
        )
    return header.index(names[0])


def _numbers(path: Path, cells: list[str], lines: list[int]) -> NDArray[np.float64]:
    """Read a column whose decimal mark is the same throughout: a point or a comma."""
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and (
        any("." in cell for cell in cells) or all(map(_COULD_BE_THOUSANDS.fullmatch, with_comma))
    ):
        raise SidelightError(
            f'{path} line {lines[cells.index(with_comma[0])]}: the comma in "{with_comma[0][:40]}" '
            "is ambiguous; use one decimal mark throughout, and no thousands separators"
        )
    # A program that prints three decimals prints them on every line.
    with_point = [cell for cell in cells if "." in cell]
    if 0 < len(with_point) < len(cells) and all(map(_COULD_BE_THOUSANDS.fullmatch, with_point)):
        raise SidelightError(
            f'{path} line {lines[cells.index(with_point[0])]}: the point in "{with_point[0][:40]}" '
            "is ambiguous; give every value decimals, or use no thousands separators"
        )
    numbers = np.empty(len(cells))
    for index, cell in enumerate(cells):
        try:
            number = float(cell.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number <= _LONGEST_S:
            raise SidelightError(f'{path} line {lines[index]}: "{cell[:40]}" is not a duration')
        numbers[index] = number
    return numbers
