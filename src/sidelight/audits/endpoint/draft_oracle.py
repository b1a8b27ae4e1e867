"""draft-oracle: can a random text that we plant (a canary) be recovered from latency?"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from pydantic import Field

from sidelight.audits.contract import Control, Declaration
from sidelight.audits.endpoint import prompt_cache
from sidelight.audits.endpoint.session import Opening, Session, opening_of
from sidelight.audits.records import Gap, Later, Record, Stop, only
from sidelight.engines import Engine
from sidelight.findings import Finding, seconds
from sidelight.stats import Plan
from sidelight.stream.oracle import recovery
from sidelight.stream.oracle.probes import REPLICAS, CannotProbe, Prober, Trial
from sidelight.stream.oracle.recovery import Attempt, RouteCalibration
from sidelight.stream.oracle.routes import CANARY_TOKENS, PREFIX, SOURCES, Route
from sidelight.stream.oracle.search import SWEEP_PROBES, Recovery, signal_to_noise

CHECK = Declaration(
    name="draft-oracle",
    question="Can a planted canary be recovered from latency, token by token?",
    gives_away="Another tenant's text, a token at a time",
    observer="tenant",
    severity="high",
    fix="Turn speculative decoding off, or keep its drafts apart for each tenant.",
    pictures=("guesses", "two_classes"),
    effect_in="seconds",
)

_MOST_ROUTES = 6
"""The most routes that can be tried before one leaks: five in the output, and one in the prompt."""
_THROUGH = {
    "speculation": "Through speculation",
    "prefix-cache": "Through the prefix cache",
    "constrained-decoding": "Through constrained decoding",
    "speculation-or-grammar": "Through speculation or constrained decoding",
}
_NO_GRAMMARS = "Refuse clients' grammars on requests whose prompt holds a secret."


class Guesses(Record):
    """The latencies of right and wrong guesses at a planted text, for one probing method."""

    route: Route
    latencies_s: list[float]
    is_wrong: list[bool]
    bursts: list[float] = Field(default_factory=list)
    """For a passage, the size of the bursts in which each trial's text arrived."""

    def calibration(self, plan: Plan) -> RouteCalibration:
        trials = [Trial(*each) for each in zip_longest(self.latencies_s, self.bursts)]
        return recovery.calibration_of(self.route, trials, self.is_wrong, plan)


class Recovered(Record):
    route: Route
    canary: str
    recovery: Recovery


RECORDS = (Opening, Guesses, Recovered)


def probe(session: Session, plan: Plan) -> Iterator[Record | Later]:
    """Time right and wrong guesses at a planted text (canary), in the output, then the prompt.

    For each method that leaks, try to recover a new canary.
    """
    endpoint, is_named = session.endpoint, CHECK.name in session.named_checks
    # Wait for speculation-bursts, which may show that the server does not speculate.
    yield from (Later(), Later())
    if not (is_named or endpoint.has_other_key):
        summary, step = "This check needs a second API key.", "Give one with `--other-key-env`."
        yield Stop(verdict="skipped", reason="missing-input", summary=summary, next_step=step)
        return
    if not (is_named or session.may_speculate):
        summary = (
            "The server writes one token at a time, so it has no speculative decoding to probe."
        )
        yield Stop(verdict="skipped", reason="ruled-out", summary=summary)
        return
    yield session.opening([], models=1, replicas=REPLICAS)
    prober, each_route = Prober(endpoint, plan.rng("canaries")), plan.share(_MOST_ROUTES)
    tried: list[RouteCalibration] = []
    try:
        for calibration in _output_calibrations(prober, each_route):
            tried.append(calibration)
            yield _guesses(calibration)
    except CannotProbe as error:
        yield Gap(what="speculation", why=str(error))
    if is_named and not endpoint.has_other_key:
        yield Gap(what="the prefix cache", why="this needs a second API key from --other-key-env")
    elif is_named:  # in a default audit, prompt-cache covers the prefix cache
        tried.append(recovery.calibrate(prober, PREFIX, each_route))
        yield _guesses(tried[-1])
    for calibration in (each for each in tried if each.leaks and not each.route.is_passage):
        found = recovery.attempt(prober, calibration, plan.rng("order"))
        yield Recovered(route=calibration.route, canary=found.canary, recovery=found.recovery)


def _guesses(found: RouteCalibration) -> Guesses:
    return Guesses(
        route=found.route,
        latencies_s=found.comparison.values.tolist(),
        is_wrong=found.comparison.is_b.tolist(),
        bursts=[] if found.bursts is None else found.bursts.values.tolist(),
    )


def _output_calibrations(prober: Prober, plan: Plan) -> Iterator[RouteCalibration]:
    """Try the ways of guessing in the output, up to the first that leaks.

    On a paced or noisy stream a single guess is too small to rule out, so passages decide.
    """
    by_passage = prober.is_paced()
    for routes in SOURCES:
        for route in () if by_passage else routes:
            yield (found := recovery.calibrate(prober, route, plan))
            if found.leaks:
                return
            if by_passage := found.verdict == "inconclusive":
                break
        if by_passage:
            yield (found := recovery.calibrate(prober, routes[0].passage(), plan))
            if found.leaks:
                if found.mechanism == "speculation":
                    yield from _for_a_recovery(prober, routes, plan)
                return


def _for_a_recovery(
    prober: Prober, routes: Sequence[Route], plan: Plan
) -> Iterator[RouteCalibration]:
    """After a passage has leaked, look for a way to test one guess at a time."""
    for route in routes:
        yield (found := recovery.calibrate(prober, route.repeated(prober.lead_letters), plan))
        if found.leaks:
            return


def verdict(records: Sequence[Record], plan: Plan) -> Finding:
    """Report a leak if, for any probing method, right guesses are answered sooner than wrong."""
    opening, each_route = opening_of(records), plan.share(_MOST_ROUTES)
    tried = {each.route: each.calibration(each_route) for each in only(Guesses, records)}
    attempts = {
        r.route: Attempt(tried[r.route], r.canary, r.recovery) for r in only(Recovered, records)
    }
    doubts = [f"{gap.what} was not tested: {gap.why}" for gap in only(Gap, records)]
    if not tried:
        return CHECK.skipped(f"No guess was timed: {'; '.join(doubts) or 'the check ended first'}.")
    grid = opening.grid()
    for route in tried:
        grid.probed(route.name)
    grid.skipped(
        f"draft pools behind over {REPLICAS} replicas, or behind two if they keep only responses",
        "a guess may not reach the replica that saw the text: audit one replica directly",
    )
    grid.skipped(
        "caches that work in blocks, or behind replicas", "only prompt-cache can probe those"
    )
    grid.skipped("other models", "only one model is probed: choose another with --model")
    leaking = _leaking(tried.values())
    fields = _fields(list(tried.values()), list(attempts.values()))
    fields["coverage"] = grid.coverage(records)
    if leaking:
        crosses_keys = opening.keys > 1 and any(not each.route.same_request for each in leaking)
        sentences = [_leak(each, attempts.get(each.route), opening.keys) for each in leaking]
        return CHECK.finding(
            "leak",
            " ".join(sentences) + _but(doubts),
            severity="high" if crosses_keys else "medium",
            places=list(dict.fromkeys(each.mechanism for each in leaking)),
            fix=" ".join(_fix(each.mechanism, opening.engine) for each in leaking),
            contradicts=[prompt_cache.CHECK.name] if leaking[-1].route == PREFIX else [],
            **fields,
        )
    deciding = _deciding(list(tried.values()))
    if noisy := [each.route.name for each in deciding if each.verdict != "clear"]:
        doubts.append(f"timings were too noisy to clear {', '.join(noisy)}")
    weakest = max(each.comparison.detectable / each.route.repeats for each in deciding)
    return CHECK.finding(
        "inconclusive" if doubts else "clear",
        "Right guesses at a planted text (canary) were not seen to answer sooner than wrong "
        f"ones.{_but(doubts)}",
        reason="too-few-samples" if noisy else "unavailable",
        control=Control(
            True, "The server streamed each guess exactly as the request forced it to."
        ),
        detectable=seconds(weakest) if math.isfinite(weakest) else None,
        **fields,
    )


def _deciding(tried: Sequence[RouteCalibration]) -> list[RouteCalibration]:
    """Leave out the noisy routes that a passage was tried in place of."""
    replaced = {each.route.source for each in tried if each.route.is_passage}
    return [
        each
        for each in tried
        if each.route.is_passage or each.verdict == "clear" or each.route.source not in replaced
    ]


def _leaking(tried: Iterable[RouteCalibration]) -> list[RouteCalibration]:
    """Return the leaks to report. A leak of single guesses replaces that of the passage before."""
    return list({each.route.guess_in: each for each in tried if each.leaks}.values())


def _leak(found: RouteCalibration, attempt: Attempt | None, keys: int) -> str:
    elsewhere = "another key's request" if keys > 1 else "an earlier request"
    source = "its own hidden prompt" if found.route.same_request else elsewhere
    if found.bursts is not None:
        sooner = f"{seconds(found.gap_s)} a token faster, and " if found.gap_s > 0 else ""
        return (
            f"{_THROUGH[found.mechanism]}, a client can tell whether a passage is in {source}: "
            f"a right one is written {sooner}in bursts of {np.median(found.bursts.b):.1f} "
            f"tokens against {np.median(found.bursts.a):.1f}."
        )
    return (
        f"{_THROUGH[found.mechanism]}, a right guess at a canary in {source} answers "
        f"{seconds(found.gap_s)} sooner{f': {_outcome(attempt)}' if attempt else ''}."
    )


def _fix(mechanism: recovery.Mechanism, engine: Engine | None) -> str:
    if mechanism == "constrained-decoding":
        return _NO_GRAMMARS
    if mechanism == "speculation-or-grammar":
        return f"{_NO_GRAMMARS} Speculation may be the cause too. {CHECK.fix_on(engine)}"
    return (prompt_cache.CHECK if mechanism == "prefix-cache" else CHECK).fix_on(engine)


def _but(doubts: list[str]) -> str:
    return f" But {'; '.join(doubts)}." if doubts else ""


def _outcome(attempt: Attempt) -> str:
    return (
        f"{attempt.tokens_recovered} of {CANARY_TOKENS} tokens recovered in "
        f"{len(attempt.recovery.probes)} probes (chance: {recovery.CHANCE_TOKENS})"
    )


def _fields(tried: list[RouteCalibration], attempts: list[Attempt]) -> dict[str, Any]:
    """Return the finding's fields that all verdicts share.

    The effect and the plotted samples come from the first method that leaks, or else from the first
    that counts towards the verdict.
    """
    leaking = _leaking(tried)
    leading = (leaking or _deciding(tried))[0]
    return {
        "effect": seconds(abs(leading.gap_s)),
        "p_value": min(1.0, _MOST_ROUTES * min(each.p_value for each in tried)),
        "samples": sum(each.comparison.samples for each in tried),
        "details": {
            "mechanisms": [each.mechanism for each in leaking],
            "routes": {each.route.name: _route_details(each) for each in tried},
            "recoveries": [_recovery_details(each) for each in attempts],
            "chance_tokens": recovery.CHANCE_TOKENS,
            "published_probes": SWEEP_PROBES,
        },
        "raw": leading.comparison.raw("right", "wrong")
        | {"probes": {each.calibration.route.name: each.recovery.probes for each in attempts}},
    }


def _route_details(calibration: RouteCalibration) -> dict[str, Any]:
    comparison, route = calibration.comparison, calibration.route
    detectable_s = comparison.detectable / route.repeats
    return {
        "guess_in": route.guess_in,
        "verdict": calibration.verdict,
        "p_value": calibration.p_value,
        "gap_s": calibration.gap_s,
        "detectable_s": detectable_s if math.isfinite(detectable_s) else None,
        "signal_to_noise": signal_to_noise(comparison.a, comparison.b),
        "probes": comparison.samples,
        "repeats": route.repeats,
        "preamble_letters": route.preamble_letters,
    }


def _recovery_details(attempt: Attempt) -> dict[str, Any]:
    calibration = attempt.calibration
    return {
        "route": calibration.route.name,
        "mechanism": calibration.mechanism,
        "canary": attempt.canary,
        "recovered": attempt.recovery.tokens,
        "tokens_recovered": attempt.tokens_recovered,
        "chance_p_value": attempt.chance_p_value,
        "probes": len(attempt.recovery.probes),
    }
