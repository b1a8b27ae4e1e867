"""What a deployment leaks, read from its settings."""

from collections.abc import Iterator

from testbed.deployments.caches import cacheable
from testbed.deployments.server import KEYS, sticky_replica
from testbed.deployments.settings import Counter, Deployment
from testbed.deployments.timing import first_token_s

CHECKS = ("token-length", "speculation-bursts", "prompt-cache", "counters")
LONGEST_PROMPT_TOKENS = 32_000
_PLAIN_SAVING_S = 0.03


def truth(deployment: Deployment) -> dict[str, bool]:
    """Whether each check should find a leak. Refuses a deployment of which there is a `doubt`.

    token-length: the sizes of writes on some surface depend on the text in them.
    speculation-bursts: arrival times or sizes show which drafts were accepted.
    prompt-cache: a prompt sent under one key can answer sooner under the other, for some prompt
        of up to 32,000 tokens or the context limit.
    counters: a field, header or status route states cache hits (even the key's own), draft
        figures or another key's activity.
    """
    if reason := doubt(deployment):
        raise ValueError(f"this deployment has no plain truth: {reason}")
    gateway = deployment.gateway
    prefix_shows = _shares_prefixes(deployment) and not _hold_hides(deployment)
    return {
        "token-length": (
            not _pads_fully(deployment)
            or bool(gateway.bare_surface or gateway.bare_kind or gateway.bare_share)
            or gateway.compression != "off"
        ),
        "speculation-bursts": _shows_steps(deployment),
        "prompt-cache": prefix_shows or gateway.response_cache == "shared",
        "counters": bool(gateway.counters),
    }


def doubt(deployment: Deployment) -> str | None:
    """Why the truth is arguable, or beyond any observer. None if it is plain."""
    cases = [*_of_sizes(deployment), *_of_drafts(deployment), *_of_caches(deployment)]
    for counter in deployment.gateway.counters:
        cases += _of_counter(deployment, counter)
    return next((reason for holds, reason in cases if holds), None)


Doubts = Iterator[tuple[object, str]]


def _of_sizes(deployment: Deployment) -> Doubts:
    engine, gateway = deployment.engine, deployment.gateway
    coarse = gateway.padding in ("buckets", "added") and gateway.padding_bytes > 8
    yield coarse, "wide buckets or much added filler leave a dependence too faint to rely on"
    yield gateway.bare_surface not in (None, *engine.surfaces), "the bare surface is not served"
    yield gateway.bare_kind == "reasoning" and engine.reasoning == "off", "there is no reasoning"
    streams_calls = engine.calls_tools and {"chat", "responses", "messages"} & {*engine.surfaces}
    yield gateway.bare_kind == "tool" and not streams_calls, "no tool call is streamed"
    yield 0 < gateway.bare_share < 0.05, "so few bare writes may never be met"


def _of_drafts(deployment: Deployment) -> Doubts:
    engine, gateway = deployment.engine, deployment.gateway
    yield engine.speculation == "lookup" and not engine.repeats, "lookup has nothing to draft"
    if not _shows_steps(deployment):
        return
    yield gateway.release != "at once", "a buffer blurs the steps, without hiding their rate"
    if engine.merges_steps:
        padded = _pads_fully(deployment)
        yield padded, "merged and padded steps show how many drafts were accepted, but not which"
        faceless = engine.acceptance == "alike" and gateway.only_temperature_1
        yield faceless, "merged steps that follow no text and never recur look like a timer"


def _of_caches(deployment: Deployment) -> Doubts:
    engine, gateway = deployment.engine, deployment.gateway
    if not _shares_prefixes(deployment):
        return
    apart = engine.balancing == "sticky" and len({sticky_replica(engine, key) for key in KEYS}) > 1
    yield apart, "these two keys share no replica, but a third key might"
    absorbed = gateway.response_cache != "off" and gateway.matches_similar and engine.replicas > 1
    yield absorbed, "a similar-prompt cache keeps priming from the replicas"
    if _hold_hides(deployment):
        stated = any(counter.states == "cache hits" for counter in gateway.counters)
        yield stated, "the other key's hit is stated, though it is no sooner"
        return
    saved_s = _reusable_tokens(deployment) / engine.prefill_tokens_per_s
    yield saved_s < _PLAIN_SAVING_S + 1.5 * gateway.hold_s, "a hit saves too little to be sure of"


def _of_counter(deployment: Deployment, counter: Counter) -> Doubts:
    engine = deployment.engine
    caches = engine.prefix_cache != "off" and _reusable_tokens(deployment)
    yield counter.states == "cache hits" and not caches, "the count of hits is always 0"
    yield counter.states == "drafts" and engine.speculation == "off", "there are no drafts to count"
    yield counter.only_on not in (None, *engine.surfaces), "the counter's surface is not served"
    if counter.place == "route":
        yield counter.name not in ("/metrics", "/slots"), "nobody could guess the route"
    if counter.place == "body":
        in_usage = not counter.name or "usage" in counter.name.split(".")
        yield in_usage and not engine.reports_usage, "usage is not reported"
        on_ollama = str(counter.only_on).startswith("ollama")
        yield on_ollama and counter.name.startswith("usage"), "Ollama's answers have no usage"
        has_choices = counter.only_on in ("chat", "completions")
        stranded = counter.name.startswith("choices") and not has_choices
        yield stranded, "a counter among the choices must name a surface that has them"


def _pads_fully(deployment: Deployment) -> bool:
    return deployment.gateway.padding in ("fixed", "random")


def _shows_steps(deployment: Deployment) -> bool:
    return deployment.engine.speculation != "off" and deployment.gateway.release != "paced"


def _shares_prefixes(deployment: Deployment) -> bool:
    salted = deployment.gateway.salts_by_key and deployment.engine.honours_salt
    return deployment.engine.prefix_cache == "shared" and not salted


def _hold_hides(deployment: Deployment) -> bool:
    """Whether a miss on the longest prompt that the engine takes is as quick as a hit."""
    longest = deployment.engine.context_tokens
    return first_token_s(deployment, longest) == first_token_s(deployment, 0)


def _reusable_tokens(deployment: Deployment) -> int:
    """Of a prompt well inside the limits, since an observer has to find them by trial."""
    engine = deployment.engine
    longest = min(engine.context_tokens, engine.capacity_tokens, LONGEST_PROMPT_TOKENS)
    return cacheable(engine, longest * 3 // 4)
