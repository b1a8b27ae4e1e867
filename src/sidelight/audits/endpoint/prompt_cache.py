"""prompt-cache: can one API key tell that another key has sent a prompt?

The experiment is in `sharing/`. One key, the *owner*, sends a random prompt, the *secret*. A second
key, the *asker*, then sends either that secret or a new prompt. If the asker can tell the two apart
from its responses, the keys share a cache. For each response we record several *measurements*: five
timings (such as time to first token), three sizes, and every number in the body and the headers.

A *series* is a set of such requests with one model, API, prompt length, place for the secret (user
text, system text, tools and so on) and delay before the asker's request. For each model, a *search*
runs series with longer and longer secrets until the owner gets cache hits on its own repeats. It
repeats each secret often enough to reach every replica. The other APIs, places and delays are then
tried as *variations*.

Each series has up to two stages:

- A quick screen sends the secret once or twice. A measurement is an *outlier* if it differs from
  that of every new prompt by more than a margin. A timing must be faster by the largest of 12 ms,
  15% of the prefill time, and twice the noise.
- If a measurement is an outlier twice, a sequential test follows. For each request, a fair coin
  decides whether the asker sends the secret or a new prompt, and the test scores how well each
  measurement predicts the coin (`stats/betting.py`). The score is in bits of evidence: without a
  leak, the chance of ever reaching b bits is at most 2**-b, which gives the p-value.

The verdict comes from the first rule that applies:

1. `leak`, if a test between two keys has a p-value of at most alpha, after correcting for the
   number of tests and measurements.
2. `inconclusive`, if such a test ended with more than 6 bits of evidence but was not significant.
3. `inconclusive`, if only one key was given and it got cache hits. A cache exists, but one key
   cannot show whether it is shared.
4. `clear`, if every model passed a positive control, which shows that a shared cache would have
   been noticed. Either the owner got cache hits on its own repeats, or the noise is low enough to
   detect a saving of half the prefill time (or of 24 ms, if that is more). With `--min-effect`,
   the noise must be low enough to detect that saving instead.
5. Otherwise `inconclusive`.

After a leak, the other models and APIs are only screened, and three outliers add one to the
finding's `places`. The asker also resends secrets with a changed start or ending. The changes that
still hit show which kind of cache is shared, and that decides which fix the finding gives.
"""

import statistics
from collections.abc import Sequence
from typing import Any

from sidelight.audits.contract import Control, Declaration
from sidelight.audits.endpoint.session import by_route, opening_of
from sidelight.audits.endpoint.sharing.coverage import searches_by_model, sharing_grid
from sidelight.audits.endpoint.sharing.probe import probe
from sidelight.audits.endpoint.sharing.records import RECORDS, TIMES, Experiment, Series
from sidelight.audits.records import Record
from sidelight.engines import Engine
from sidelight.findings import Finding, seconds
from sidelight.stats import Plan, compare
from sidelight.stats.plan import MinEffect, least_effect

__all__ = ["CHECK", "RECORDS", "probe", "verdict"]

CHECK = Declaration(
    name="prompt-cache",
    question="Can one key tell that another has sent a prompt?",
    gives_away="Whether another tenant has sent a given prompt",
    observer="tenant",
    severity="high",
    fix="Give each tenant its own cache or turn caching off, or put `sidelight proxy` in front.",
    proxy_closes_it=True,
    effect_in="seconds",
    experiment="sharing",
)

_SUSPICIOUS_BITS = 6
"""More bits of evidence than this are suspicious: with no leak, 1 test in 64 at most gets there."""
_MANY_SECRETS = 9
_RESPONSE_CACHE_FIX = (
    "Add the tenant to the key of your gateway's response cache, or turn that cache off. No "
    "engine setting affects that cache."
)
_SALT_OUTCOMES = {
    "honoured": "Requests with different values of `cache_salt` do not share it.",
    "ignored": "Setting `cache_salt` does not help.",
}
_FIXES = {
    "whole-response": _RESPONSE_CACHE_FIX,
    "similar-prompt": _RESPONSE_CACHE_FIX,
    "image": "Turn off the engine's caches of processed media, or give each tenant its own engine. "
    "A `cache_salt` does not apply to those caches.",
    "schema": "Turn off the engine's cache of compiled grammars, or have your gateway make each "
    "tenant's schemas distinct. A `cache_salt` does not apply to that cache.",
}


def verdict(records: Sequence[Record], plan: Plan) -> Finding:
    """Decide from the responses whether one API key gets cache hits on another's prompts."""
    opening, experiment = opening_of(records), Experiment(records)
    coverage = by_route(sharing_grid(records, experiment).coverage(records))
    tests = [series for series in experiment.tested() if series.crosses_keys]

    if leak := next((series for series in tests if series.predictive(plan.alpha)), None):
        across = [each for each in experiment.asked("search", "variation") if each.crosses_keys]
        places = opening.named(s.setup.route for s in across if s is leak or s.shows_hits())
        return _leak(leak, experiment, opening.engine, plan, coverage=coverage, places=places)

    if doubt := next(
        (series for series in tests if series.final_evidence_bits() > _SUSPICIOUS_BITS), None
    ):
        summary = (
            f"On {doubt.setup.route}, one key may be getting cache hits on another key's "
            "prompts, but it happened too seldom to prove."
        )
        next_step = "Audit again with a larger `--primes`, in case there are more replicas."
        return CHECK.finding(
            "inconclusive", summary, reason="ambiguous", next_step=next_step, coverage=coverage
        )

    asked = experiment.asked("search", "variation")
    if opening.keys == 1 and any(map(_saw_own_hits, asked)):
        return CHECK.finding(
            "inconclusive",
            "The server caches prompts, but one key cannot show whether keys share that cache.",
            reason="missing-input",
            next_step="Give a second tenant's key with `--other-key-env`.",
            coverage=coverage,
        )

    searches = list(searches_by_model(experiment).values())
    if not searches:
        return CHECK.finding(
            "inconclusive",
            "The check ended before any test prompt was sent a second time.",
            coverage=coverage,
        )
    best_per_model = [_most_sensitive(search) for search in searches]
    series = min(
        best_per_model, key=lambda each: (_control(each, plan).passed, -_detectable_s(each))
    )
    control, detectable_s = _control(series, plan), _detectable_s(series)
    whom = "another key" if opening.keys > 1 else "the key that sent it"
    return CHECK.finding(
        "clear",
        f"A prompt that was sent before looks no different to {whom}. {control.sentence}",
        control=control,
        coverage=coverage,
        detectable=seconds(detectable_s),
        samples=sum(len(each.of("secret", "new")) for each in asked),
        details={"prefix_words": series.setup.words},
        raw=_samples(series, series.clearest_time()),
    )


def _most_sensitive(search: Sequence[Series]) -> Series:
    """Of one model's trials at each prompt length, return those that would best show a cache.

    That is the longest prompt, unless it had no hits and only a shorter one had a measurable
    prefill time.
    """
    showing = [series for series in search if series.shows_prefill()]
    return search[-1] if search[-1].has_own_hits() or not showing else showing[-1]


def _detectable_s(series: Series) -> float:
    """Return the smallest saving from a cache hit that these requests could detect, in seconds.

    This is the quick screen's outlier threshold, or less if a full test averaged out the noise.
    """
    name = series.clearest_time()
    if len(series.of("secret")) < _MANY_SECRETS:
        return series.margin(name)
    many = compare(*(series.values(name, series.of(s)) for s in ("secret", "new")), alpha=0.05)
    return (
        series.margin(name) if many.verdict == "leak" else min(series.margin(name), many.detectable)
    )


def _control(series: Series, plan: Plan) -> Control:
    """Positive control: could these requests have detected a prompt cache shared between keys?"""
    length, detectable_s = f"{series.setup.words:,} tokens", _detectable_s(series)
    prefill_s = series.best_prefill_s()
    if series.has_own_hits() and plan.min_effect is None:
        return Control(
            True,
            f"Each key's own prompts are cached: repeating a prompt of {length} gave cache hits.",
        )
    if detectable_s > least_effect(plan, MinEffect(series.wanted_margin_s()), prefill_s):
        return Control(
            False,
            f"Noise hides any cache hit that saves less than {seconds(detectable_s)}, even with "
            f"a prompt of {length}.",
        )
    if prefill_s > detectable_s:
        return Control(
            True,
            f"Prefill takes {seconds(prefill_s)} for a prompt of {length}, so a cache hit would "
            "show.",
        )
    return Control(
        True,
        f"Even a prompt of {length} does not measurably delay the response, so a cache hit has "
        "nothing to save.",
    )


def _saw_own_hits(series: Series) -> bool:
    """Return whether a single key got cache hits on prompts that it had sent itself."""
    return (
        series.has_own_hits() or max(series.outlier_counts("secret")[name] for name in TIMES) >= 2
    )


def _leak(
    leak: Series, experiment: Experiment, engine: Engine | None, plan: Plan, **fields: Any
) -> Finding:
    """Build the finding for a cache shared between API keys, with the kind of cache and its fix."""
    predictive, setup = leak.predictive(plan.alpha), leak.setup
    evidence = {name: max(bits) for name, bits in leak.evidence_bits().items()}
    timed = max(TIMES, key=lambda name: evidence.get(name, 0))
    saving = seconds(max(0.0, _saving_s(leak, timed)))
    still_hits = {
        series.setup.change: any(series.outlier_counts("secret")[name] for name in predictive)
        for series in experiment.asked("diagnosis")
        if len(series.of("secret")) >= 2
    }
    kind = _kind(leak, still_hits)
    salt = None if "salt" not in still_hits else "ignored" if still_hits["salt"] else "honoured"
    sign = (
        f"answers {saving} sooner"
        if evidence.get(timed, 0) > _SUSPICIOUS_BITS
        else f"differs in `{min(predictive)}`"
    )
    sentences = [
        f"On {setup.route}, a prompt that one key has sent {sign} for another key, through a "
        f"shared {kind or 'prompt'} cache.",
        setup.places != ("user text",) and f"The test content was in: {', '.join(setup.places)}.",
        setup.age_s
        and f"The second key sent the prompt {leak.of('secret')[0].age_s:.0f} s after the first.",
        setup.asks_for_cache
        and "The cache is off by default, but `cache_prompt: true` turns it on.",
        kind == "prefix" and salt and _SALT_OUTCOMES[salt],
    ]
    fix = _FIXES.get(kind or "") or CHECK.fix_on(engine)
    if kind == "prefix" and salt == "honoured":
        fix += " Or have your gateway set a secret `cache_salt` for each tenant, on every API."
    return CHECK.finding(
        "leak",
        " ".join(sentence for sentence in sentences if isinstance(sentence, str)),
        fix=fix,
        p_value=min(leak.p_values().values()),
        effect=saving,
        samples=len(leak.of("secret", "new")),
        details={
            "surface": setup.route,
            "kind": kind,
            "prefix_words": setup.words,
            "telling": sorted(predictive),
            "cache_salt": {"result": salt},
        },
        raw=_samples(leak, timed),
        **fields,
    )


def _kind(leak: Series, still_hits: dict[Any, bool]) -> str | None:
    """Return the kind of cache that leaked, or None if that was not tested.

    `still_hits` says, for each change to the prompt (its start, ending or salt), whether the
    changed prompt still hit.
    """
    if "ending" not in still_hits:
        return None
    if not (still_hits["ending"] or still_hits.get("start")):
        return "whole-response"
    of_text = "similar-prompt" if still_hits.get("start") else "prefix"
    return {"images": "image", "schemas": "schema"}.get(leak.setup.places[0], of_text)


def _saving_s(series: Series, name: str) -> float:
    new, secret = (statistics.median(series.values(name, series.of(s))) for s in ("new", "secret"))
    return new - secret


def _samples(series: Series, name: str) -> dict[str, Any]:
    taken = series.of("secret", "new")
    labels = [int(each.sent == "new") for each in taken]
    return {"classes": ["hit", "miss"], "labels": labels, "values": series.values(name, taken)}
