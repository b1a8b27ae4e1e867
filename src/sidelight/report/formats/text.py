"""Results for a terminal."""

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from sidelight.findings import Finding, Result
from sidelight.report.comparison import Change, Difference, Status
from sidelight.report.gate import Gate
from sidelight.report.wording import WHO, figures, named, not_probed, probed
from sidelight.text import printable

_STYLES = {
    **dict.fromkeys(("leak", "new", "remaining"), "bold red"),
    **dict.fromkeys(("clear", "fixed"), "bold green"),
    **dict.fromkeys(("inconclusive", "unconfirmed"), "bold yellow"),
}
_ALWAYS_COUNTED: tuple[Status, ...] = ("fixed", "new", "remaining")


def plain(text: str, style: str = "") -> Text:
    """Text that a server or a file may have supplied: no markup, and no terminal escapes."""
    return Text(printable(text), style=style)


def verdict_text(verdict: str) -> Text:
    return Text(verdict, style=_STYLES.get(verdict, "dim"))


def render(result: Result, gate: Gate | None = None) -> RenderableType:
    parts: list[RenderableType] = [plain(named(result.target), "bold")]
    for finding in result.findings:
        body = [plain(finding.summary)]
        if finding.verdict != "skipped":
            body.append(plain(figures(finding), "dim"))
        if listed := probed(finding):
            body.append(plain(listed, "dim"))
        body += map(plain, not_probed(finding))
        if finding.fix:
            body.append(plain(f"Fix: {finding.fix}"))
        parts += _entry(finding.verdict, finding, body, gate.excuse(finding) if gate else "")
    return Group(*parts, *_warnings(result.warnings))


def render_comparison(difference: Difference) -> RenderableType:
    parts: list[RenderableType] = [
        plain(f"before  {named(difference.before.target)}", "bold"),
        plain(f"after   {named(difference.after.target)}", "bold"),
    ]
    for change in difference.changes:
        parts += _entry(change.status, change.finding, _sides(change))
    counts = [f"{len(difference.having(status))} {status}" for status in _ALWAYS_COUNTED]
    if unconfirmed := difference.having("unconfirmed"):
        counts.append(f"{len(unconfirmed)} unconfirmed")
    warnings = _warnings([*difference.warnings, *difference.after.warnings])
    return Group(*parts, *warnings, Text(f"\n{', '.join(counts)}", "bold"))


def _entry(word: str, finding: Finding, body: list[Text], excuse: str = "") -> list[RenderableType]:
    heading = Text.assemble("\n", verdict_text(word), "  ", plain(finding.check))
    if finding.verdict == "leak" and word != "fixed":
        remarks = [finding.severity, f"seen by {WHO[finding.observer]}", excuse]
        heading.append(f"  ({', '.join(filter(None, remarks))})")
    return [heading, Padding.indent(Group(*body), 2)]


def _sides(change: Change) -> list[Text]:
    lines = [
        f"{side} {finding.verdict}. {finding.summary}" if finding else f"{side} not run."
        for side, finding in (("Before:", change.before), ("After: ", change.after))
    ]
    lines += not_probed(change.after) if change.after else []
    lines.append(change.note)
    if change.status != "fixed" and change.finding.fix:
        lines.append(f"Fix: {change.finding.fix}")
    return [plain(line) for line in lines if line]


def _warnings(warnings: list[str]) -> list[Text]:
    return [Text("\n") + plain(f"Warning: {warning}", "yellow") for warning in warnings]
