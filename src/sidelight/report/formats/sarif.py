"""Results as SARIF 2.1.0, for code-scanning dashboards.

Only leaks are results, since dashboards raise an alert for each result. Checks that gave no answer,
or left something out, are notifications. Every verdict stands in the run's properties.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from sidelight import __version__
from sidelight.findings import Finding, Result, Target
from sidelight.report.gate import Gate, rank
from sidelight.report.wording import WHO, figures, named, not_probed, question
from sidelight.text import printable, shortened

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LEVELS = {"info": "note", "low": "note", "medium": "warning", "high": "error"}
# GitHub reads these scores back as low, medium and high.
_SCORES = {"info": "0.1", "low": "3.0", "medium": "5.5", "high": "8.0"}


def render(results: Sequence[Result], gate: Gate) -> str:
    found = [(result.target, finding) for result in results for finding in result.findings]
    by_severity = sorted((finding for _, finding in found), key=lambda f: rank(f.severity))
    worst = {finding.check: finding for finding in by_severity}
    # One run, because GitHub refuses several runs of one tool in an upload.
    run = {
        "tool": {
            "driver": {
                "name": "Sidelight",
                "semanticVersion": __version__,
                "rules": [_rule(worst[check]) for check in sorted(worst)],
            }
        },
        "invocations": [
            {
                "executionSuccessful": True,
                "toolExecutionNotifications": [n for r in results for n in _notifications(r)],
            }
        ],
        "results": [_alert(target, f, gate) for target, f in found if f.verdict == "leak"],
        "properties": {"verdicts": [_verdict(target, finding) for target, finding in found]},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _verdict(target: Target, finding: Finding) -> dict[str, Any]:
    kept = {"check", "verdict", "coverage"}
    return {"target": target.name, **finding.model_dump(mode="json", include=kept)}


def _gaps(finding: Finding) -> str:
    return "".join(f" {line}" for line in not_probed(finding))


def _rule(finding: Finding) -> dict[str, Any]:
    asked = question(finding.check)
    return {
        "id": finding.check,
        "shortDescription": _message(asked),
        "fullDescription": _message(f"{asked} A leak is seen by {WHO[finding.observer]}."),
        "help": _message(finding.fix or asked),
        "properties": {"tags": ["security"], "security-severity": _SCORES[finding.severity]},
    }


def _alert(target: Target, finding: Finding, gate: Gate) -> dict[str, Any]:
    fix = f" Fix: {finding.fix}" if finding.fix else ""
    kept = {"severity", "observer", "evidence", "p_value", "effect", "samples"}
    alert = {
        "ruleId": finding.check,
        "level": _LEVELS[finding.severity],
        "message": _message(f"{finding.summary} ({figures(finding)}){_gaps(finding)}{fix}"),
        "locations": [_location(target)],
        "properties": finding.model_dump(mode="json", include=kept),
    }
    if finding.id:
        # GitHub follows an alert by this key alone, and a target has no line for it to hash.
        alert["partialFingerprints"] = {"primaryLocationLineHash": finding.id}
    if gate.baseline:
        alert["baselineState"] = "unchanged" if gate.accepts(finding) else "new"
        accepted = {"kind": "external", "justification": "In the baseline."}
        alert["suppressions"] = [accepted] if gate.accepts(finding) else []
    return alert


def _notifications(result: Result) -> Iterator[dict[str, Any]]:
    place = [_location(result.target)]
    for finding in result.findings:
        if finding.verdict != "leak" and (finding.verdict != "clear" or not_probed(finding)):
            said = f"{finding.check} is {finding.verdict}: {finding.summary}{_gaps(finding)}"
            yield {
                "level": "warning" if finding.verdict == "inconclusive" else "note",
                "message": _message(said),
                "associatedRule": {"id": finding.check},
                "locations": place,
            }
    for warning in result.warnings:
        yield {"level": "warning", "message": _message(warning), "locations": place}


def _location(target: Target) -> dict[str, Any]:
    """GitHub needs a relative path for every alert, and refuses an upload that holds a URL."""
    path = re.sub(r"^[a-z]+://", "", printable(target.name).replace("\\", "/"))
    uri = quote(shortened(path.lstrip("/"), 200)) or "target"
    return {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}},
        "logicalLocations": [{"fullyQualifiedName": named(target), "kind": "resource"}],
    }


def _message(text: str) -> dict[str, str]:
    """SARIF reads `{0}` as a placeholder and `[a](b)` as a link, even in plain text."""
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", printable(text)).replace("](", "] (")}
