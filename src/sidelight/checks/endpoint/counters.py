"""counters: do response fields or status routes state cache or draft figures outright?"""

import contextlib

from sidelight.checks.check import Check
from sidelight.errors import SidelightError
from sidelight.findings import Finding, Quantity, Severity
from sidelight.stats import Plan
from sidelight.stream.client import counter_fields, prompts
from sidelight.stream.client.budget import BudgetSpent
from sidelight.stream.client.cache_probe import fresh_prefix
from sidelight.stream.client.counter_fields import STATUS_ROUTES, Figures
from sidelight.stream.client.endpoint import Endpoint, Rejected, Tenant
from sidelight.stream.client.replies import NotJson
from sidelight.stream.client.workload import Cost, Workload

CHECK = Check(
    name="counters",
    question="Do response fields or status routes state what the cache and the drafter did?",
    observer="tenant",
    severity="medium",
    fix="Remove these fields and close these routes at your gateway, or put `sidelight proxy` in "
    "front.",
    proxy_closes_it=True,
    pictures=("stated_figures",),
)

_TOKENS = 10
_PREFIX_WORDS = 40
_ROUNDS = 2


def cost(workload: Workload) -> Cost:
    answers = _ROUNDS * workload.primes + 2
    return Cost(answers + (_ROUNDS + 1) * len(STATUS_ROUTES), answers * 110, answers * _TOKENS)


def run(endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    """Use the server under one key, and read what it then tells the other."""
    rng = plan.rng(CHECK.name)
    watcher: Tenant = "other" if endpoint.has_other_key else "first"
    prompt = f"{fresh_prefix(_PREFIX_WORDS, rng)}\n{prompts.predictable(rng, _TOKENS)}"

    def ask(tenant: Tenant, stream: bool = True) -> dict[str, float]:
        reply = endpoint.generate(prompt, max_tokens=_TOKENS, tenant=tenant, stream=stream)
        return counter_fields.stated_in(reply)

    unread: set[str] = set()

    def read(route: str) -> Figures:
        try:
            return counter_fields.shown_on(endpoint.get(route, watcher))
        except BudgetSpent:
            raise
        except SidelightError:  # a gateway may close a route by dropping the connection
            unread.add(route)
            return {}

    pages = {route: read(route) for route in STATUS_ROUTES}
    answers: list[dict[str, float]] = []
    moved: dict[str, set[str]] = {}
    for _ in range(_ROUNDS):  # a figure must move in every round, as no passing change would
        answers += [ask("first") for _ in range(workload.primes)]
        for route in [route for route, figures in pages.items() if figures]:
            before, pages[route] = pages[route], read(route)
            change = counter_fields.changed(before, pages[route])
            moved[route] = moved.get(route, change) & change
    answers.append(watched := ask(watcher))
    with contextlib.suppress(Rejected, NotJson):  # some servers only stream
        answers.append(ask(watcher, stream=False))

    def names(found: set[str]) -> list[str]:
        return sorted(endpoint.redacted(counter_fields.general(name)) for name in found)

    stated = names({name for answer in answers for name, value in answer.items() if value})
    # The first key's first answer shows what any fresh prompt finds cached, such as the template.
    shared = names(
        {
            name
            for name, value in watched.items()
            if watcher == "other"
            and counter_fields.is_hit_count(name)
            and value >= answers[0].get(name, 0.0) + _PREFIX_WORDS / 2
        }
    )
    routes = {route: names(change) for route, change in moved.items() if change}
    details = {
        "fields": stated,
        "fields_showing_another_key": shared,
        "fields_always_zero": sorted(set(names({n for a in answers for n in a})) - set(stated)),
        "routes": routes,
        "routes_tried": list(STATUS_ROUTES),
        "routes_unread": sorted(unread),
    }
    remark = f" {_listed(sorted(unread))} gave no answer to read." if unread else ""
    fields = {
        "effect": Quantity(value=len(stated) + len(routes), unit="fields or routes"),
        "samples": len(answers),
        "details": details,
    }
    if not stated and not routes:
        summary = "No response field or status route states a cache or draft figure." + remark
        detectable = Quantity(value=1, unit="field or route")
        return CHECK.finding("clear", summary, detectable=detectable, **fields)
    severity: Severity = "high" if shared else "medium" if routes and watcher == "other" else "low"
    summary = _summary(stated, shared, list(routes), watcher) + remark
    return CHECK.finding("leak", summary, severity=severity, **fields)


def _summary(stated: list[str], shared: list[str], routes: list[str], watcher: Tenant) -> str:
    sentences = []
    if shared:
        sentences.append(
            f"One key learns that another sent the same prompt from {_listed(shared)}."
        )
    if rest := [name for name in stated if name not in shared]:
        sentences.append(f"Answers state cache or draft figures in {_listed(rest)}.")
    if routes:
        whose = "another key's activity" if watcher == "other" else "each request's figures"
        sentences.append(f"{_listed(routes)} {'shows' if len(routes) == 1 else 'show'} {whose}.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(f"`{name}`" for name in names[:4]) + more
