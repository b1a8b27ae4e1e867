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
from sidelight.report.comparison import Change, compare_results, made_at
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
    """What the fix cost or saved, as measured."""

    @property
    def audits(self) -> list[tuple[str, Result]]:
        sides = [("Before", self.before), ("After", self.after)] if self.after else []
        return sides or [("", self.before)]


@dataclass(eq=False)
class _Card:
    """One check in one section."""

    status: str
    finding: Finding
    sides: list[tuple[str, Finding | None]]
    note: str = ""


@dataclass(frozen=True)
class _Section:
    pair: Pair
    warnings: list[str]
    cards: list[_Card]


def render(pairs: Iterable[Pair | tuple[Result, Result | None]], gate: Gate | None = None) -> str:
    sections = [_section(Pair(*pair), gate or Gate()) for pair in pairs]
    results = [result for section in sections for _, result in section.pair.audits]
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
        anchors={card: f"finding-{number}" for number, (_, card) in enumerate(rows, 1)},
        partial=[card for _, card in rows if _is_partly_clear(card)],
        sections=sections,
        pictures_of=lambda finding: drawn[id(finding)],
        dates=sorted({time.date().isoformat() for r in results if (time := made_at(r))}),
        version=__version__,
    )


def _section(pair: Pair, gate: Gate) -> _Section:
    if pair.after is None:
        warnings = pair.before.warnings
        cards = [_Card(f.verdict, f, [("", f)]) for f in pair.before.findings]
    else:
        difference = compare_results(pair.before, pair.after)
        warnings = [f"{side}: {text}" for side, result in pair.audits for text in result.warnings]
        warnings += difference.warnings
        cards = list(map(_card_of, difference.changes))
    for card in cards:
        if card.status in _OPEN and (excuse := gate.excuse(card.finding)):
            card.note = f"{card.note} It does not fail the build, being {excuse}.".strip()
    return _Section(pair, warnings, sorted(cards, key=_urgency))


def _card_of(change: Change) -> _Card:
    latest = change.after.verdict if change.after else "skipped"
    status = latest if change.status == "unanswered" else change.status
    sides = [("Before", change.before), ("After", change.after)]
    return _Card(status, change.finding, sides, change.note)


def _is_partly_clear(card: _Card) -> bool:
    latest = card.sides[-1][1]
    coverage = latest.coverage if latest and latest.verdict == "clear" else None
    return bool(coverage and coverage.not_probed)


def _urgency(card: _Card) -> tuple[int, int]:
    place = 0 if card.status in _OPEN else _ORDER.index(card.status)
    return place, -rank(card.finding.severity)


def _headline(counts: Counter[str]) -> str:
    clauses = (
        (sum(counts[status] for status in _OPEN), "leak", "to fix"),
        (counts["fixed"], "leak", "fixed"),
        (counts["unconfirmed"], "leak", "not shown to be fixed"),
        (counts["inconclusive"], "check", "inconclusive"),
    )
    said = ", ".join(f"{counted(count, noun)} {state}" for count, noun, state in clauses if count)
    clear = counts["clear"]
    return said or (f"No leak seen in {counted(clear, 'check')}" if clear else "No check ran")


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
        "probed": wording.probed,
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
