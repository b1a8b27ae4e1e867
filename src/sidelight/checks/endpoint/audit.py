"""Runs the stream checks against a live endpoint, and keeps whatever finishes."""

from collections.abc import Sequence
from types import ModuleType

from sidelight.checks import registry
from sidelight.checks.endpoint import prompt_cache
from sidelight.checks.selection import min_effect_warnings, plan_for, selected
from sidelight.errors import SidelightError
from sidelight.findings import Finding, Result, Target
from sidelight.stats import Plan
from sidelight.stream.client import handshake
from sidelight.stream.client.budget import BudgetSpent
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.client.workload import WORKLOADS, Cost, Effort, Workload
from sidelight.terminal import note, progress

CHECKS = registry.of_audit("endpoint")
"""Each has `cost(workload)` and `run(endpoint, plan, workload)`."""


def worst_case(checks: Sequence[str] | None, workload: Workload) -> Cost:
    costs = [CHECKS[name].cost(workload) for name in selected(checks, CHECKS)]
    opening = Cost(handshake.REQUESTS, 10 * handshake.REQUESTS, 2 * handshake.REQUESTS)
    return Cost(*map(sum, zip(opening, *costs, strict=True)))


def audit_endpoint(
    endpoint: Endpoint,
    plan: Plan,
    checks: Sequence[str] | None = None,
    effort: Effort | Workload = "default",
    *,
    either_api: bool = False,
) -> Result:
    """`checks` are the ones that the user named; None runs the default four."""
    names = selected(checks, CHECKS)
    workload = WORKLOADS[effort] if isinstance(effort, str) else effort
    handshake.greet(endpoint, either_api=either_api)
    shared = plan.share(max(1, len(set(names) - {"counters"})))  # counters reads; it does not test
    findings: list[Finding] = []
    warnings = min_effect_warnings(names, plan)
    stopped = None
    for step in (CHECKS[name] for name in names):
        if stopped:
            findings.append(step.CHECK.finding("inconclusive", f"Not run: {stopped}."))
            continue
        try:
            own_plan = plan_for(step.CHECK.name, names, shared)
            findings.append(_run(step, endpoint, own_plan, workload))
        except (KeyboardInterrupt, SidelightError) as error:
            if not findings and not isinstance(error, KeyboardInterrupt | BudgetSpent):
                raise
            cause = str(error) or "the audit was interrupted"
            findings.append(step.CHECK.finding("inconclusive", f"Not finished: {cause}."))
            if not isinstance(error, Rejected):  # a refusal leaves the other checks possible
                stopped = cause
                note(f"Stopped early: {cause}.")
    for finding in findings:
        warnings += prompt_cache.warnings_of(finding)
    return Result.of(
        Target(kind="endpoint", name=endpoint.address.base),
        findings,
        seed=plan.seed,
        warnings=warnings,
        required=() if checks is None else names,
        settings={
            "checks": names,
            "model": endpoint.model and endpoint.redacted(endpoint.model),
            "api": endpoint.api,
            "engine": endpoint.engine and endpoint.engine.name,
            "effort": workload.name,
            "requests": endpoint.budget.spent,
            "max_requests": endpoint.budget.max_requests,
        },
    )


def _run(step: ModuleType, endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    with progress(step.CHECK.name, step.cost(workload).requests) as advance:
        endpoint.budget.on_spend = lambda: advance(1)
        try:
            finding: Finding = step.run(endpoint, plan, workload)
        finally:
            endpoint.budget.on_spend = None
    if finding.verdict == "leak" and finding.fix == step.CHECK.fix:
        return finding.model_copy(update={"fix": step.CHECK.fix_on(endpoint.engine)})
    return finding
