"""Runs the stream checks against a live endpoint, and keeps whatever finishes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sidelight.checks.endpoint import counters, prompt_cache, token_length, topic
from sidelight.checks.endpoint import draft_oracle as oracle
from sidelight.checks.endpoint import speculation_bursts as bursts
from sidelight.checks.selection import min_effect_warnings, plan_for, selected
from sidelight.errors import SidelightError
from sidelight.findings import Check, Finding, Result, Target
from sidelight.stats import Plan
from sidelight.stream.advice import fix_for
from sidelight.stream.client import handshake
from sidelight.stream.client.budget import BudgetSpent
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.client.workload import WORKLOADS, Cost, Effort, Workload
from sidelight.terminal import note, progress


@dataclass(frozen=True)
class _Step:
    check: Check
    run: Callable[[Endpoint, Plan, Workload], Finding]
    cost: Callable[[Workload], Cost]


_STEPS = {
    step.check.name: step
    for step in (  # cheapest first, so that a small budget or an early Ctrl-C leaves findings
        _Step(counters.CHECK, counters.counters, counters.cost),
        _Step(token_length.CHECK, token_length.token_length, token_length.cost),
        _Step(bursts.CHECK, bursts.speculation_bursts, bursts.cost),
        _Step(prompt_cache.CHECK, prompt_cache.prompt_cache, prompt_cache.cost),
        _Step(topic.CHECK, topic.topic, topic.cost),
        _Step(
            oracle.CHECK,
            lambda endpoint, plan, _: oracle.draft_oracle(endpoint, plan),
            lambda _: Cost(oracle.REQUESTS, 100 * oracle.REQUESTS, 16 * oracle.REQUESTS),
        ),
    )
}
CHECKS = tuple(_STEPS)
DEFAULT_CHECKS = tuple(name for name in CHECKS if name not in ("topic", "draft-oracle"))


def worst_case(checks: Sequence[str] | None, workload: Workload) -> Cost:
    costs = [_STEPS[name].cost(workload) for name in selected(checks, CHECKS, DEFAULT_CHECKS)]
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
    names = selected(checks, CHECKS, DEFAULT_CHECKS)
    workload = WORKLOADS[effort] if isinstance(effort, str) else effort
    handshake.greet(endpoint, either_api=either_api)
    shared = plan.share(max(1, len(set(names) - {"counters"})))  # counters reads; it does not test
    findings: list[Finding] = []
    warnings = min_effect_warnings(names, plan)
    stopped = None
    for step in (_STEPS[name] for name in names):
        if stopped:
            findings.append(step.check.finding("inconclusive", f"Not run: {stopped}."))
            continue
        try:
            own_plan = plan_for(step.check.name, names, shared)
            findings.append(_run(step, endpoint, own_plan, workload))
        except (KeyboardInterrupt, SidelightError) as error:
            if not findings and not isinstance(error, KeyboardInterrupt | BudgetSpent):
                raise
            cause = str(error) or "the audit was interrupted"
            findings.append(step.check.finding("inconclusive", f"Not finished: {cause}."))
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
            "engine": endpoint.engine,
            "effort": workload.name,
            "requests": endpoint.budget.spent,
            "max_requests": endpoint.budget.max_requests,
        },
    )


def _run(step: _Step, endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    with progress(step.check.name, step.cost(workload).requests) as advance:
        endpoint.budget.on_spend = lambda: advance(1)
        try:
            finding = step.run(endpoint, plan, workload)
        finally:
            endpoint.budget.on_spend = None
    if finding.verdict == "leak" and finding.fix == step.check.fix:
        return finding.model_copy(update={"fix": fix_for(step.check.name, endpoint.engine)})
    return finding
