"""prompt-cache: does one key's prompt speed up another key's?"""

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from sidelight.checks.check import Check
from sidelight.errors import SidelightError
from sidelight.findings import Finding, seconds
from sidelight.stats import MinEffect, Plan
from sidelight.stats.one_sided import OneSided
from sidelight.stream.client.budget import BudgetSpent
from sidelight.stream.client.cache_probe import (
    CALIBRATION_REQUESTS,
    PREFIX_WORDS,
    CacheProbe,
    choose_prefix,
)
from sidelight.stream.client.endpoint import Endpoint, Rejected
from sidelight.stream.client.workload import Cost, Workload

CHECK = Check(
    name="prompt-cache",
    question="Does one key's prompt speed up another key's?",
    observer="tenant",
    severity="high",
    fix="Give each tenant its own cache or turn caching off, or put `sidelight proxy` in front.",
    proxy_closes_it=True,
    effect_in="seconds",
)

MIN_SAVING_S = 0.02
_DETAILS = 3
_HITS = {"leak": "hits", "clear": "no hits", "inconclusive": "inconclusive"}
_SALT = {"leak": "ignored", "clear": "honoured", "inconclusive": "inconclusive"}


def cost(workload: Workload) -> Cost:
    samples = workload.max_samples + workload.cache_details * _DETAILS * _detail_samples(workload)
    requests = CALIBRATION_REQUESTS + samples * (workload.primes + 1)
    return Cost(requests, requests * (PREFIX_WORDS[-1] + 10), requests)


def run(endpoint: Endpoint, plan: Plan, workload: Workload) -> Finding:
    """Does a prefix sent under one key answer sooner under another?"""
    rng = plan.rng(CHECK.name)
    prefix = choose_prefix(endpoint, workload.prefix_cost_s, rng)
    plan = plan.or_min_effect(MinEffect(max(MIN_SAVING_S, prefix.cost_s / 2)))
    probe = CacheProbe(endpoint, prefix, workload.primes, rng)
    two_keys = endpoint.has_other_key
    found = probe.compare("other" if two_keys else "first", plan, workload.max_samples)
    details: dict[str, Any] = {
        "prefix_words": prefix.words,
        "prefix_cost_s": prefix.cost_s,
        "primes": workload.primes,
        "across_keys" if two_keys else "within_key": _outcome(found, _HITS),
    }
    if workload.cache_details:
        _add_details(details, probe, plan, _detail_samples(workload))
    if found.verdict == "leak" and not two_keys:
        return CHECK.skipped(
            f"A repeated prefix answers {seconds(found.effect)} sooner within one key, which is no "
            "leak. To test across keys, give a second with --other-key-env." + _remarks(details),
            details=details,
            raw=found.raw("hit", "miss"),
        )
    summary = _summary(found, two_keys) + _remarks(details)
    if found.verdict != "leak" and prefix.cost_s < MIN_SAVING_S:
        summary += f" Even {prefix.words:,} uncached words did not delay the first token."
    return CHECK.compared(found, summary, details=details, raw=found.raw("hit", "miss"))


def warnings_of(finding: Finding) -> list[str]:
    """What a reader must not take from a verdict other than `leak`."""
    warnings = []
    if _result(finding.details, "with_cache_prompt") == "hits":
        warnings.append(
            "The prompt cache is off only by default: a request with `cache_prompt: true` hits "
            "another key's prompt. Force the field to false at your gateway, as `sidelight proxy` "
            "does."
        )
    if finding.verdict == "clear" and finding.details.get("prefix_cost_s", math.inf) < MIN_SAVING_S:
        warnings.append(
            "No prefix was long enough to delay the first token, so a cache hit had nothing to "
            "save. Longer prompts may still show one: audit the engine itself as well."
        )
    return warnings


def _detail_samples(workload: Workload) -> int:
    return workload.max_samples // 2


def _add_details(details: dict[str, Any], probe: CacheProbe, plan: Plan, samples: int) -> None:
    """What explains the verdict and points to the fix. None of it changes the verdict."""

    def add(name: str, words: dict[str, str], run: Callable[[], OneSided]) -> None:
        try:
            details[name] = _outcome(run(), words)
        except BudgetSpent:
            details[name] = {"result": "over budget"}
        except Rejected as refusal:
            busy = refusal.status in (408, 429) or refusal.status >= 500
            details[name] = {"result": "failed" if busy else "refused", "status": refusal.status}
        except SidelightError as error:
            details[name] = {"result": "failed", "cause": str(error)}

    if "within_key" not in details:
        add("within_key", _HITS, lambda: probe.compare("first", plan, samples))
    if _result(details, "within_key") == "hits":
        salts = [{"cache_salt": secrets.token_hex(16)} for _ in range(2)]
        add("cache_salt", _SALT, lambda: probe.compare("first", plan, samples, *salts))
    unshared = _result(details, "across_keys") in ("no hits", "inconclusive")
    if probe.endpoint.engine and probe.endpoint.engine.takes_cache_off and unshared:
        asks = {"cache_prompt": True}
        add("with_cache_prompt", _HITS, lambda: probe.compare("other", plan, samples, None, asks))


def _result(details: dict[str, Any], name: str) -> str | None:
    return str(details[name]["result"]) if name in details else None


def _outcome(found: OneSided, words: dict[str, str]) -> dict[str, Any]:
    return {
        "result": words[found.verdict],
        "hit_s": float(np.median(found.a)),
        "miss_s": float(np.median(found.b)),
        "p_value": found.p_value,
        "detectable_s": found.detectable if math.isfinite(found.detectable) else None,
        "samples": found.samples,
    }


def _summary(found: OneSided, two_keys: bool) -> str:
    if found.verdict == "leak":
        return f"One key's prompt answers {seconds(found.effect)} sooner for another key."
    if math.isinf(found.detectable):
        return f"{found.samples} samples are too few for this --alpha; try --effort thorough."
    whom = "for another key" if two_keys else "even for the key that sent it"
    seen = f"A repeated prefix answers no sooner {whom}"
    if found.verdict == "clear":
        return f"{seen}; a saving of {seconds(found.detectable)} would have shown."
    return (
        f"{seen}, but only a saving of {seconds(found.detectable)} would have shown; "
        "try --effort thorough."
    )


def _remarks(details: dict[str, Any]) -> str:
    remarks = []
    if _result(details, "across_keys") == "no hits" and _result(details, "within_key") == "hits":
        remarks.append(" Each key's own prompts are cached.")
    if (salt := _result(details, "cache_salt")) in ("ignored", "honoured", "refused"):
        remarks.append(f" `cache_salt` is {salt}.")
    if _result(details, "with_cache_prompt") == "hits":
        remarks.append(" A request's `cache_prompt: true` turns the cache back on.")
    return "".join(remarks)
