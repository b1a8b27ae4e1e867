import re
from pathlib import Path
from typing import Annotated

import typer

from sidelight.cli.output import Baseline, FailOn
from sidelight.errors import SidelightError

_MOST_RESULTS, _MOST_MIB = 100, 256


def command(
    results: Annotated[
        list[Path],
        typer.Argument(
            help="Results saved with --format json. Names that differ only in 'before' and "
            "'after' are drawn side by side."
        ),
    ],
    out: Annotated[
        list[Path],
        typer.Option(
            metavar="FILE.html",
            help="Where to write. FILE.sarif gets SARIF and FILE.xml gets JUnit. Repeatable.",
        ),
    ],
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Take the results two at a time, as before and after.")
    ] = False,
    baseline: Baseline = None,
    fail_on: FailOn = "info",
) -> None:
    """Draw saved results as one HTML page that needs no network."""
    from sidelight.files.disk import write_atomic
    from sidelight.findings import Result
    from sidelight.report.formats import junit, sarif
    from sidelight.report.gate import Gate
    from sidelight.report.page import document
    from sidelight.terminal import note

    _check_files(results, out)
    groups = _two_at_a_time(results) if pairs else _paired_by_name(results)
    audits = [[Result.load(path) for path in group] for group in groups]
    gate = Gate(fail_on, Result.load(baseline) if baseline else None)
    for path in out:
        if render := {".sarif": sarif.render, ".xml": junit.render}.get(path.suffix.lower()):
            content = render([audit[-1] for audit in audits], gate)
        else:
            content = document.render([(a[0], a[1] if a[1:] else None) for a in audits], gate)
        write_atomic(path, content + "\n")
        note(f"Wrote {path}")
    if [len(audit) for audit in audits] == [1, 1] and len({a.target.kind for (a,) in audits}) == 1:
        note("If these two are before and after a fix, add --pairs to see them side by side.")


def _check_files(results: list[Path], out: list[Path]) -> None:
    if len(results) > _MOST_RESULTS:
        raise SidelightError(f"{len(results):,} results: the limit is {_MOST_RESULTS} a report")
    if sum(path.stat().st_size for path in results if path.is_file()) > _MOST_MIB << 20:
        raise SidelightError(f"the results are larger than the limit of {_MOST_MIB} MiB in all")
    for path in out:
        if path.suffix.lower() == ".json" or path.resolve() in map(Path.resolve, results):
            raise SidelightError(f"--out {path} is named like a result; end it in .html")


def _two_at_a_time(paths: list[Path]) -> list[list[Path]]:
    if len(paths) % 2:
        raise SidelightError(f"--pairs needs a before and an after each, not {len(paths)} in all")
    return [paths[start : start + 2] for start in range(0, len(paths), 2)]


def _paired_by_name(paths: list[Path]) -> list[list[Path]]:
    """Nothing else pairs two results: a clear audit of one server must not hide another's leak."""
    groups = {path: [path] for path in paths}
    by_name = {str(path).lower(): path for path in paths}
    for before in paths:
        name = str(before).lower()
        for word in re.finditer("before", name):
            after = by_name.get(f"{name[: word.start()]}after{name[word.end() :]}")
            if after and groups.get(after) == [after] and groups.get(before) == [before]:
                groups[before] += groups.pop(after)
    return list(groups.values())
