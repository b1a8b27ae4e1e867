"""The wording that the terminal, the page, SARIF and JUnit have in common."""

from sidelight.audits import registry
from sidelight.findings import Finding, Observer, Target
from sidelight.text import counted

WHO: dict[Observer, str] = {
    "network": "anyone on the network path, despite encryption",
    "tenant": "another user of the service",
    "co-resident": "a process on the same machine",
}


CONTROLS: dict[Observer, tuple[str, ...]] = {
    "network": ("OWASP LLM02",),
    "tenant": ("OWASP LLM02", "AISVS 5.3.1"),
    "co-resident": ("OWASP LLM02", "AISVS 5.3.2"),
}
"""The OWASP and AISVS security controls that apply to a leak, by observer. See docs/reports.md."""


def controls(finding: Finding) -> str:
    return ", ".join(CONTROLS[finding.observer])


def named(target: Target) -> str:
    address = f"{target.kind}: {target.name}"
    return f"{target.label} ({address})" if target.label else address


def question(check: str) -> str:
    """Return the question that a check asks, or its name if this release does not know it."""
    return registry.lookup(check).question if check in registry.NAMES else check


def gives_away(check: str) -> str:
    return registry.lookup(check).gives_away if check in registry.NAMES else ""


def tally(count: int, status: str) -> str:
    return counted(count, "leak") if status == "leak" else f"{count:,} {status}"


def figures(finding: Finding) -> str:
    parts = []
    if finding.p_value is not None:
        parts.append("p < 1e-300" if finding.p_value < 1e-300 else f"p = {finding.p_value:.2g}")
    if finding.verdict == "leak" and finding.effect:
        parts.append(f"effect {finding.effect}")
    if finding.verdict != "leak" and finding.detectable:
        parts.append(f"detectable {finding.detectable}")
    if finding.samples:
        parts.append(counted(finding.samples, "sample"))
    return ", ".join([*parts, finding.evidence])


def not_probed(finding: Finding) -> list[str]:
    """Return a line for each thing that a check left out. Old results do not record that."""
    if finding.coverage is None:
        return [] if finding.verdict == "skipped" else ["Coverage: not recorded."]
    return [f"Not probed: {gap.what} ({gap.why})." for gap in finding.coverage.not_probed]


def probed(finding: Finding) -> str:
    listed = finding.coverage.probed if finding.coverage else []
    limits = finding.coverage.limits if finding.coverage else {}
    stated = ", ".join(f"{name} = {value:,.6g}" for name, value in limits.items())
    sentences = [listed and f"Probed: {'; '.join(listed)}.", stated and f"Limits: {stated}."]
    return " ".join(sentence for sentence in sentences if sentence)
