"""Delimited text as people save it: any separator, titles above the header, empty rows."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sidelight.errors import SidelightError
from sidelight.files.disk import MIB, read_text

_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class Table:
    header: list[str]
    """Column names, stripped and in lower case."""
    rows: Iterator[tuple[int, list[str]]]
    """Line number and cells of each row that is not empty, padded to the header's width."""


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, *, limit_bytes: int = 64 * MIB
) -> Table:
    """Read from the first line that `is_header` accepts. `wanted` describes it, for the error."""
    text = read_text(path, limit_bytes=limit_bytes)
    if not text.strip():
        raise SidelightError(f"{path}: the file is empty; it needs {wanted}")
    csv.field_size_limit(max(csv.field_size_limit(), limit_bytes))
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = _names(cells)
            if is_header(header):
                return Table(header, _rows(path, lines, number, separator, header))
    raise SidelightError(
        f"{path}: no header in the first {_HEADER_WITHIN_LINES} lines; it needs {wanted}"
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _rows(
    path: Path, lines: Iterator[str], header_line: int, separator: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    width = len(header)
    for cells in reader:
        line = header_line + reader.line_num
        # Files joined end to end repeat their header.
        if not "".join(cells).strip() or _names(cells) == header:
            continue
        if "".join(cells[width:]).strip():
            raise SidelightError(
                f"{path} line {line}: {len(cells)} cells under {width} columns; "
                f'quote any cell that holds "{separator}"'
            )
        yield line, cells[:width] + [""] * (width - len(cells))
