"""Reads the results whose leaks are accepted."""

from collections.abc import Collection, Iterable
from pathlib import Path

from sidelight.errors import SidelightError
from sidelight.findings import Result
from sidelight.terminal import note
from sidelight.text import printable


def read_baselines(paths: Iterable[Path], labels: Collection[str] = ()) -> list[Result]:
    """Files, or folders of them. A result of a single audit takes its file's name as its label,
    if that is among `labels`."""
    found = []
    for path in paths:
        for file in sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]:
            try:
                result = Result.load(file)
            except SidelightError as error:
                if file == path:
                    raise
                note(printable(f"Not used as a baseline: {error}"))  # so its leaks fail as new
                continue
            unlabelled = result.target.label is None and file.stem in labels
            found.append(result.labelled(file.stem) if unlabelled else result)
    return found
