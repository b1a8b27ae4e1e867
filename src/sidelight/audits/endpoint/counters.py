"""counters: do response fields or status routes report cache hits or accepted draft tokens?

This check reads the records of the experiment that prompt_cache.py describes. sharing/stated.py
decides which fields and status routes count as a leak.
"""

from collections.abc import Sequence

from sidelight.audits.contract import Control, Declaration
from sidelight.audits.endpoint.session import by_route, opening_of
from sidelight.audits.endpoint.sharing import stated
from sidelight.audits.endpoint.sharing.coverage import sharing_grid
from sidelight.audits.endpoint.sharing.probe import probe
from sidelight.audits.endpoint.sharing.records import RECORDS, Experiment
from sidelight.audits.endpoint.sharing.status_routes import STATUS_ROUTES
from sidelight.audits.records import Record
from sidelight.engines import Engine
from sidelight.findings import Finding, Quantity
from sidelight.stats import Plan

__all__ = ["CHECK", "RECORDS", "probe", "verdict"]

CHECK = Declaration(
    name="counters",
    question="Do response fields or status routes report cache hits or accepted drafts?",
    gives_away="Whether a guessed text is in the cache, and when other tenants are active",
    observer="tenant",
    severity="medium",
    fix="Have your gateway remove the counter fields and block the status routes, or put "
    "`sidelight proxy` in front.",
    proxy_closes_it=True,
    pictures=("stated_figures",),
    experiment="sharing",
)


def verdict(records: Sequence[Record], plan: Plan) -> Finding:
    opening, experiment = opening_of(records), Experiment(records)
    across_keys = [series for series in experiment.tested() if series.crosses_keys]
    shared = sorted(stated.predictive_fields(experiment, across_keys, plan.alpha))
    fields = sorted(stated.stated_fields(experiment, plan.alpha))
    routes = stated.showing_routes(experiment)
    doubts = sorted(stated.doubtful_fields(experiment))
    grid = sharing_grid(records, experiment)
    grid.skipped("status routes of other names", f"only {', '.join(STATUS_ROUTES)} are known")
    grid.skipped("a shared rate limit that refills within seconds", "only a slower one would show")
    if experiment.readings or experiment.asked("search"):
        grid.probed("the known status routes")
    found = {
        "effect": Quantity(value=len(fields) + len(routes), unit="fields or routes"),
        "samples": sum(len(series.observations) for series in experiment.series),
        "coverage": by_route(grid.coverage(records)),
        "details": {
            "fields": fields,
            "fields_showing_another_key": shared,
            "fields_unexplained": [name for name in doubts if name not in fields],
            "routes": routes,
            "routes_tried": STATUS_ROUTES,
        },
    }
    if not (fields or routes):
        return CHECK.finding(
            "clear",
            "No response field, header or status route reports cache hits or accepted draft "
            "tokens.",
            control=_control(experiment, doubts),
            detectable=Quantity(value=1, unit="field or route"),
            **found,
        )
    whose = "another key's activity" if opening.keys > 1 else "each request's activity"
    own = [name for name in fields if name not in shared]
    sentences = [
        shared and f"One API key learns that another sent the same prompt from {_listed(shared)}.",
        own and f"Responses report cache hits or accepted drafts in {_listed(own)}.",
        routes and f"A client can read {whose} from {_listed(list(routes))}.",
    ]
    return CHECK.finding(
        "leak",
        " ".join(sentence for sentence in sentences if isinstance(sentence, str)),
        severity="high" if shared else "medium" if routes and opening.keys > 1 else "low",
        fix=_fix(opening.engine, [*fields, *routes]),
        places=[*opening.named(stated.routes_stating(experiment, fields)), *routes],
        **found,
    )


def _control(experiment: Experiment, doubts: list[str]) -> Control:
    if doubts:
        return Control(
            False,
            f"{_listed(doubts)} varies like a count of accepted drafts or cache hits, but the "
            "test could not confirm that it is one.",
            "Find out what this response field counts, or remove the field at your gateway.",
        )
    if not (searches := experiment.asked("search")):
        return Control(False, "No prompt was sent twice, so no cache counter could have shown.")
    length = f"{searches[-1].setup.words:,} tokens"
    return Control(
        True, f"Every numeric field was compared between new and repeated prompts of {length}."
    )


def _fix(engine: Engine | None, names: list[str]) -> str:
    """Return the engine's advice for only those fields and routes that were found to leak."""
    known = engine.counter_advice if engine else {}
    steps = [step for part, step in known.items() if any(part in name for name in names)]
    if steps and (rest := [name for name in names if not any(part in name for part in known)]):
        steps.append(f"have your gateway remove {_listed(rest)}")
    return CHECK.fix_on(engine, "; ".join(dict.fromkeys(steps)))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(f"`{name}`" for name in names[:4]) + more
