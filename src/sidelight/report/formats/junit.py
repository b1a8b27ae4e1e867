"""Results as JUnit XML: a suite for each result and a case for each check.

A case fails where the audit would exit with 1, and is an error where it would exit with 3.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sidelight.findings import Finding, Result
from sidelight.report.gate import Gate, unanswered
from sidelight.report.wording import WHO, figures, named, not_probed, probed
from sidelight.text import printable

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(results: Sequence[Result], gate: Gate) -> str:
    root = Element("testsuites", name="Sidelight")
    root.extend([_suite(result, gate) for result in results])
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="unicode")


def _suite(result: Result, gate: Gate) -> Element:
    name, doubtful = printable(named(result.target)), unanswered(result)
    suite = Element("testsuite", name=name)
    for finding in result.findings:
        case = SubElement(suite, "testcase", name=printable(finding.check), classname=name)
        message, explanation = printable(finding.summary), _explanation(finding)
        if gate.fails(finding):
            SubElement(case, "failure", type=finding.severity, message=message).text = explanation
            continue
        if finding.verdict == "leak":
            SubElement(case, "skipped", message=f"A leak, but {gate.excuse(finding)}: {message}")
        elif finding.check in doubtful:
            SubElement(case, "error", type=finding.verdict, message=message)
        elif finding.verdict == "skipped":
            SubElement(case, "skipped", message=message)
        SubElement(case, "system-out").text = explanation
    if result.warnings:
        SubElement(suite, "system-err").text = "\n".join(map(printable, result.warnings))
    return suite


def _explanation(finding: Finding) -> str:
    lines = [
        finding.summary,
        figures(finding) if finding.verdict != "skipped" else "",
        probed(finding),
        *not_probed(finding),
        f"Seen by {WHO[finding.observer]}." if finding.verdict == "leak" else "",
        f"Fix: {finding.fix}" if finding.fix else "",
    ]
    return "\n".join(printable(line) for line in lines if line)
