"""speculation-bursts: do arrival times show how many draft tokens were accepted?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy import stats

from sidelight.checks.check import Check
from sidelight.errors import SidelightError
from sidelight.findings import Finding, Quantity
from sidelight.stats import MinEffect, Plan
from sidelight.stats.live import is_larger
from sidelight.stats.one_sided import BLOCK, OneSided
from sidelight.stats.plan import least_effect
from sidelight.stream.analysis import length_fit
from sidelight.stream.analysis.bursts import (
    Bursts,
    infer_bursts,
    spoken_writes,
    token_writes,
    visible_acceptance,
)
from sidelight.stream.analysis.features import run_features
from sidelight.stream.client import prompts
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.client.workload import Cost, Workload
from sidelight.stream.records import KEPT_TRACES, Reply, Trace, stored

CHECK = Check(
    name="speculation-bursts",
    question="Do arrival times show how many draft tokens were accepted?",
    observer="network",
    severity="medium",
    fix="Turn speculative decoding off, or put `sidelight proxy` in front to keep its speed.",
    proxy_closes_it=True,
    pictures=("bursts", "run_lengths"),
)

MIN_SHARE = MinEffect(0.2)
_UNIT = "of tokens"
_HOT = 1.8
_FEWEST_WORDS = 4
_CONTRAST_SHARE = 0.75
"""Of alpha: enough for 16 answers that do not overlap to decide a default audit."""


def cost(workload: Workload) -> Cost:
    tested = workload.max_samples
    asked = len(prompts.FIFTY) * workload.identify_rounds
    asked *= workload.identify_temperature is not None
    answered = tested * workload.answer_tokens + asked * workload.natural_tokens
    return Cost(tested + asked, tested * (30 + 2 * workload.answer_tokens) + asked * 20, answered)


def run(endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    """Do answers that are easy to draft arrive in longer runs than answers that are not?

    Buffers and busy machines bunch both kinds alike, so only speculation sets them apart. Where
    a drafter does as well on both kinds, its runs still save time, which buffers cannot.
    """
    rng = plan.rng(CHECK.name)
    found, replies = _easy_against_hard(endpoint, plan, workload, rng)
    # The first block alone: its size does not depend on when the comparison stopped.
    bursts = infer_bursts([spoken_writes(reply) for reply in replies[:BLOCK]])
    inferred = found.verdict != "leak" and bursts.show_speculation(plan.alpha - found.alpha)
    details: dict[str, Any] = {
        "accepted_when_predictable": float(found.b.mean()),
        "accepted_when_unpredictable": float(found.a.mean()),
        "time_ratio": bursts.time_ratio,
        "inferred": inferred,
    }
    raw = found.raw("unpredictable", "predictable") | _runs(bursts)
    raw |= stored([reply.trace() for reply in replies])
    remark = ""
    if workload.identify_temperature is not None:
        try:
            details["identification"] = named = _identification(endpoint, workload, rng)
            remark = (
                f" One prompt among 50 is named {named['runs']['accuracy']:.0%} of the time from "
                f"runs alone, and {named['everything']['accuracy']:.0%} with sizes; chance is 2%."
            )
        except SidelightError as error:  # the verdict stands without it
            details["identification"] = {"failed": str(error)}
            remark = f" Identification did not finish: {error}."
    if inferred:
        summary = _inferred_summary(bursts) + remark
        return CHECK.finding("leak", summary, details=details, raw=raw, **_figures(bursts))
    words = [len(r.text.split()) for r, easy in zip(replies, found.is_b, strict=True) if easy]
    if found.verdict != "leak" and statistics.median(words) < _FEWEST_WORDS:
        summary = "The model's answers were too short to hold an accepted run." + remark
        return CHECK.finding("inconclusive", summary, samples=found.samples, details=details)
    return CHECK.compared(found, _summary(found) + remark, unit=_UNIT, details=details, raw=raw)


def run_on_capture(traces: Sequence[Trace], plan: Plan) -> Finding:
    """With no say in the prompts, ask only whether bursts save time."""
    readable = token_writes(traces)
    bursts = infer_bursts(readable)
    details = {"inferred": True, "answers": len(readable), "time_ratio": bursts.time_ratio}
    fields: dict[str, Any] = {"details": details, "raw": stored(traces) | _runs(bursts)}
    if bursts.tokens < length_fit.MIN_WRITES:
        summary = (
            "Records are neither single tokens nor of one size, so runs cannot be counted. "
            "`audit endpoint` can count them."
        )
        return CHECK.finding("inconclusive", summary, **fields)
    fields |= _figures(bursts)
    if bursts.show_speculation(plan.alpha):
        return CHECK.finding("leak", _inferred_summary(bursts), **fields)
    bound = float(stats.beta.ppf(0.9, bursts.riders + 1, bursts.tokens - bursts.riders))
    if bound <= least_effect(plan, MIN_SHARE, 1.0) and 2 * len(readable) >= sum(
        len(t) > 6 for t in traces
    ):
        summary = f"Records arrive one at a time: bursts hold at most {bound:.1%} of them."
        return CHECK.finding(
            "clear", summary, detectable=Quantity(value=bound, unit=_UNIT), **fields
        )
    summary = (
        f"{fields['effect'].value:.0%} of the records that can be counted arrive in bursts, which "
        "does not tell speculation from buffering. `audit endpoint` can."
    )
    return CHECK.finding("inconclusive", summary, **fields)


def _easy_against_hard(
    endpoint: Endpoint, plan: Plan, workload: Workload, rng: np.random.Generator
) -> tuple[OneSided, list[Reply]]:
    tokens, hot = workload.answer_tokens, _HOT
    replies: list[Reply] = []

    def acceptance(prompt: str, temperature: float) -> float:
        replies.append(endpoint.generate(prompt, max_tokens=tokens, temperature=temperature))
        return visible_acceptance(replies[-1])

    def hard() -> float:
        nonlocal hot
        try:
            return acceptance(prompts.unpredictable(rng), hot)
        except Rejected:  # some servers take no temperature above 1
            hot = 1.0
            return acceptance(prompts.unpredictable(rng), hot)

    found = is_larger(
        lambda easy: acceptance(prompts.predictable(rng, tokens), 0.0) if easy else hard(),
        plan=Plan(
            _CONTRAST_SHARE * plan.alpha, plan.seed, MinEffect(least_effect(plan, MIN_SHARE, 1.0))
        ),
        max_samples=workload.max_samples,
        rng=rng,
    )
    return replace(found, resolution=1 / tokens), replies


def _figures(bursts: Bursts) -> dict[str, Any]:
    effect = Quantity(value=bursts.riders / bursts.tokens, unit=_UNIT)
    return {"p_value": bursts.p_value, "effect": effect, "samples": bursts.tokens}


def _runs(bursts: Bursts) -> dict[str, Any]:
    return {"runs": [runs.tolist() for runs in bursts.runs[:KEPT_TRACES]]}


def _inferred_summary(bursts: Bursts) -> str:
    return (
        f"{bursts.riders / bursts.tokens:.0%} of tokens arrive in runs that take less time than "
        "single tokens, as accepted drafts do. This is inferred from arrival times."
    )


def _identification(
    endpoint: Endpoint, workload: Workload, rng: np.random.Generator
) -> dict[str, Any]:
    from sidelight.stream.analysis.classifier import (
        identify,  # scikit-learn takes a second to import
    )

    temperature = workload.identify_temperature or 0.0
    traces = [
        endpoint.generate(
            prompts.FIFTY[index], max_tokens=workload.natural_tokens, temperature=temperature
        ).trace(label=str(index), group=str(round_))
        for round_ in range(workload.identify_rounds)
        for index in rng.permutation(len(prompts.FIFTY))
    ]
    return {
        "temperature": temperature,
        "rounds": workload.identify_rounds,
        "runs": asdict(identify(traces, rng, run_features)),
        "everything": asdict(identify(traces, rng)),
    }


def _summary(found: OneSided) -> str:
    if found.verdict == "leak":
        return (
            f"The wire shows accepted drafts: {found.b.mean():.0%} of a predictable answer arrives "
            f"in runs, against {found.a.mean():.0%} of an unpredictable one."
        )
    seen = "Predictable answers arrive in no longer runs than others"
    if found.verdict == "clear":
        return f"{seen}; a difference of {found.detectable:.0%} of tokens would have shown."
    if math.isinf(found.detectable):
        return f"{found.samples} answers are too few for this --alpha; try --effort thorough."
    return (
        f"{seen}, but only a difference of {found.detectable:.0%} of tokens would have shown; "
        "try --effort thorough."
    )
