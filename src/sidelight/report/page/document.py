"""Results as one HTML page, which runs no script and fetches nothing. See docs/reports.md."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from sidelight import __version__
from sidelight.errors import SidelightError
from sidelight.findings import Finding, Result
from sidelight.report import wording
from sidelight.report.comparison import compare_results, made_at
from sidelight.report.gate import Gate, rank
from sidelight.report.page.pictures import pictures
from sidelight.terminal import progress
from sidelight.text import counted, printable, shortened

MOST_FINDINGS = 500

_OPEN = ("new", "remaining", "leak")
_DOUBTFUL = ("unconfirmed", "inconclusive")
_ORDER = (*_OPEN, *_DOUBTFUL, "fixed", "skipped", "clear")


class Pair(NamedTuple):
    """An audit and, if there was one, the same audit after a fix."""

    before: Result
    after: Result | None = None
    title: str = ""
    fix: str = ""
    """What changed between the two, in a few words."""
    cost: str = ""


@dataclass(frozen=True)
class _Card:
    """One check in one section."""

    anchor: str
    status: str
    finding: Finding
    sides: list[tuple[str, Finding | None]]
    note: str


@dataclass(frozen=True)
class _Section:
    pair: Pair
    title: str
    audits: list[tuple[str, Result]]
    warnings: list[str]
    cards: list[_Card]


def render(pairs: Iterable[Pair | tuple[Result, Result | None]], gate: Gate | None = None) -> str:
    sections = [_section(Pair(*pair), n, gate or Gate()) for n, pair in enumerate(pairs, 1)]
    results = [result for section in sections for _, result in section.audits]
    findings = [finding for result in results for finding in result.findings]
    if len(findings) > MOST_FINDINGS:
        raise SidelightError(f"{len(findings):,} findings: the limit is {MOST_FINDINGS} a report")
    drawn = {}
    with progress("Drawing", len(findings)) as advance:
        for finding in findings:
            drawn[id(finding)] = pictures(finding)
            advance(1)
    rows = sorted(((s, card) for s in sections for card in s.cards), key=lambda r: _urgency(r[1]))
    counts = Counter(card.status for _, card in rows)
    return _template().render(
        headline=_headline(counts),
        tally=[(status, counts[status]) for status in _ORDER if counts[status]],
        rows=rows,
        sections=sections,
        pictures_of=lambda finding: drawn[id(finding)],
        dates=sorted({time.date().isoformat() for r in results if (time := made_at(r))}),
        version=__version__,
    )


def _section(pair: Pair, number: int, gate: Gate) -> _Section:
    before, after = pair.before, pair.after
    entries: list[tuple[str, Finding, list[tuple[str, Finding | None]], str]]
    if after is None:
        audits, warnings = [("", before)], before.warnings
        entries = [(f.verdict, f, [("", f)], "") for f in before.findings]
    else:
        difference = compare_results(before, after)
        audits = [("Before", before), ("After", after)]
        warnings = [f"{side}: {text}" for side, result in audits for text in result.warnings]
        warnings += difference.warnings
        entries = [
            (
                _unanswered(change.after) if change.status == "unanswered" else change.status,
                change.finding,
                [("Before", change.before), ("After", change.after)],
                change.note,
            )
            for change in difference.changes
        ]
    cards = []
    for index, (status, finding, sides, note) in enumerate(entries, 1):
        if status in _OPEN and (excuse := gate.excuse(finding)):
            note = f"{note} It does not fail the build, being {excuse}.".strip()
        cards.append(_Card(f"finding-{number}-{index}", status, finding, sides, note))
    title = pair.title or f"{before.target.kind.capitalize()} audit"
    return _Section(pair, title, audits, warnings, sorted(cards, key=_urgency))


def _unanswered(after: Finding | None) -> str:
    return after.verdict if after else "skipped"


def _urgency(card: _Card) -> tuple[int, int]:
    place = 0 if card.status in _OPEN else _ORDER.index(card.status)
    return place, -rank(card.finding.severity)


def _headline(counts: Counter[str]) -> str:
    leaks, fixed = sum(counts[status] for status in _OPEN), counts["fixed"]
    clauses = [
        f"{counted(leaks, 'leak')} to fix" if leaks else "",
        f"{counted(fixed, 'leak')} fixed" if fixed else "",
        f"{counted(counts['unconfirmed'], 'leak')} not shown to be fixed"
        if counts["unconfirmed"]
        else "",
        f"{counted(counts['inconclusive'], 'check')} inconclusive"
        if counts["inconclusive"]
        else "",
    ]
    if any(clauses):
        return ", ".join(filter(None, clauses))
    return (
        f"No leak seen in {counted(counts['clear'], 'check')}"
        if counts["clear"]
        else "No check ran"
    )


def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters |= {
        "with_code": _with_code,
        "stored": _stored,
        "base64": lambda data: base64.b64encode(data).decode(),
        "figures": wording.figures,
        "question": wording.question,
        "who": wording.WHO.get,
    }
    return environment.get_template("page.html")


def _with_code(text: str) -> Markup:
    """Escaped text, in which `a flag` is set as code."""
    parts = re.split(r"`([^`]+)`", shortened(printable(text), 4000))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _stored(value: Any) -> str:
    """A value from `details`, `settings` or `environment`, short enough to read."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return shortened(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 400
    )
