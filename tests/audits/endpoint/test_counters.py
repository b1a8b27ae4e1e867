"""Counters under any name, in any place, among harmless numbers. Simulated."""

from types import SimpleNamespace

import pytest

from sidelight.audits.endpoint.sharing import stated
from sidelight.audits.endpoint.sharing.fields import fields_in
from sidelight.audits.endpoint.sharing.records import END, Experiment, Observation, Setup
from testbed.deployments import Counter, stream, whole
from tests.audits.endpoint.deployed import audit, not_probed, rewriting

CHECK = "counters"
SURFACES = ("chat", "messages", "ollama-chat")
CACHING = {
    "surfaces": SURFACES,
    "prefix_cache": "per key",
    "speculation": "lookup",
    "context_tokens": 2048,
}
LOAD = "endpoint-load-metrics"


@pytest.mark.parametrize(
    "counter",
    [
        Counter(name="a.b.c.d.e.f.g.h.i.j.warm"),
        Counter(place="header", name="x-upstream-units"),
        Counter(name="meta.tier_b", only_unstreamed=True),
        Counter(name="meta.tier_b", only_on="messages"),
        Counter("drafts", name="meta.decode.bonus"),
        Counter("drafts", "header", "x-upstream-extra", only_unstreamed=True),
        Counter(name="choices.0.meta_info.n", only_on="chat", switch="return_meta_info"),
        Counter("drafts", name="usage.spec_n", only_on="chat", switch="return_spec_tokens_details"),
        Counter("activity", "header", LOAD, switch=f"{LOAD}-format"),
    ],
    ids=repr,
)
def test_a_counter_is_found_by_what_it_does(counter):
    found = audit(CHECK, **CACHING, counters=(counter,), decoys=True)
    name = found.details["fields"][0]
    assert found.verdict == "leak"
    assert counter.name.replace(".0", "") in name


def test_ollamas_duration_states_a_hit():
    found = audit(CHECK, **CACHING, counters=(Counter(only_on="ollama-chat"),))
    assert found.details["fields"] == ["prompt_eval_duration"]


@pytest.mark.parametrize("prefill", [5000, 10**9], ids=["timed", "untimed"])
@pytest.mark.parametrize(("sharing", "severity"), [("shared", "high"), ("per key", "low")])
@pytest.mark.parametrize("name", ["", pytest.param("meta.tier_b", marks=pytest.mark.slow)])
@pytest.mark.heavy
def test_the_prompt_is_long_enough_and_sent_often_enough(prefill, sharing, severity, name):
    engine = {
        "prefix_cache": sharing,
        "min_cached_tokens": 2048,
        "replicas": 4,
        "prefill_tokens_per_s": prefill,
    }
    found = audit(CHECK, **engine, counters=(Counter(name=name),))
    assert (found.verdict, found.severity) == ("leak", severity)


@pytest.mark.parametrize("response_cache", ["off", "per key"])
@pytest.mark.parametrize("seed", range(2))
def test_ids_clocks_and_quotas_are_no_counters(seed, response_cache):
    found = audit(CHECK, **CACHING, decoys=True, seed=seed, response_cache=response_cache)
    assert found.verdict == "clear"
    assert any(
        line.startswith("messages") and "unstreamed" in line for line in found.coverage.probed
    )


def test_a_route_that_moves_only_on_long_hits_is_found():
    engine = {"prefix_cache": "per key", "min_cached_tokens": 1024}
    found = audit(CHECK, **engine, counters=(Counter(place="route", name="/metrics"),))
    assert list(found.details["routes"]) == ["/metrics"]


def stating(cache, state):
    """`state(hits)` gives the headers and the first write of each stream."""

    def restated(request, answer):
        headers, first = state(int(answer.headers.pop("hits")))
        writes = [(0, f"{first}\n\n".encode()), *answer.writes]
        return answer._replace(headers=answer.headers | headers, writes=writes)

    def front(server, request):
        answer = rewriting(restated)(server, request)
        answer.headers.pop("hits", None)
        return answer

    counter = Counter(place="header", name="hits")
    engine = {"prefix_cache": cache, "surfaces": ("chat",), "context_tokens": 2048}
    return audit(CHECK, counters=(counter,), front=front, **engine)


@pytest.mark.parametrize(
    "state",
    [
        lambda hits: ({"x-warm": f"{hits}/5000"}, ":"),
        lambda hits: ({"x-cache": "HIT" if hits else "MISS"}, ":"),
        lambda hits: ({"server-timing": f"queue;dur=1, reuse;dur={hits}"}, ":"),
        lambda hits: ({}, f': {{"cached_tokens": {hits}}}'),
        lambda hits: ({}, f'data: {{"debug": "reused={hits}"}}'),
        lambda hits: ({}, f'data: {{"input": {{"n": {hits}}}}}\n\ndata: {{"input": {{"n": 0}}}}'),
    ],
)
def test_a_hit_is_read_from_words_comments_and_early_events(state):
    assert stating("shared", state).severity == "high"


def test_constants_that_are_named_like_counters_are_none():
    headers = {"x-auth-cache": "HIT", "x-kv-cache-size": "4096", "cache-control": "max-age=60"}
    first = 'data: {"moderation": {"accepted": true}, "cached_tokens": -1}'
    assert stating("off", lambda _: (headers, first)).verdict == "clear"


def test_the_last_of_a_streams_comments_gives_the_figure():
    data = b"".join(b": cached_tokens=%d\n\n" % n for n in [7, *range(200), 7])
    reply = SimpleNamespace(
        headers={}, headers_s=0, payloads=[], chunks=[SimpleNamespace(data=data)]
    )
    assert {7, 199} <= set(fields_in(reply).values())  # the last and the highest


@pytest.mark.parametrize(
    ("cache", "counter", "verdict", "severity"),
    [
        ("shared", Counter(), "leak", "high"),
        ("off", Counter("activity", "route", "/slots"), "leak", "medium"),
        ("off", Counter("activity", "route", "/load"), "leak", "medium"),
        ("per key", Counter(), "leak", "low"),
        ("off", Counter(), "clear", "info"),
    ],
    ids=str,
)
def test_counters_are_graded_by_whose_secret_they_state(cache, counter, verdict, severity):
    found = audit(CHECK, prefix_cache=cache, counters=(counter,), context_tokens=2048)
    assert (found.verdict, found.severity) == (verdict, severity)


def test_a_header_that_counts_other_keys_running_requests_is_found():
    def front(server, request):
        running = str(server._running)
        return (answer := server(request))._replace(headers=answer.headers | {"x-queue": running})

    found = audit(CHECK, front=front, **CACHING)
    assert list(found.details["routes"].values()) == [["header x-queue"]]


def test_a_status_route_that_moves_only_with_the_clock_is_no_leak_and_a_silent_one_is_a_gap():
    def front(server, request):
        page = whole({"max_tokens": 9, "uptime": int(server._clock())})
        return {"/slots": page, "/metrics": stream([(0, None)])}.get(request.path) or server(
            request
        )

    found = audit(CHECK, front=front, **CACHING)
    assert (found.verdict, not_probed(found)["/metrics"]) == ("clear", "the request for it failed")


def test_the_fix_names_only_what_was_seen():
    counters = (Counter("activity", "route", "/slots"), Counter(name="extra.cached_tokens"))
    fix = audit(CHECK, owned_by="llamacpp", counters=counters, **CACHING).fix
    assert ("--no-slots" in fix, "extra.cached_tokens" in fix, "--metrics" in fix) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(("is_shared", "verdict"), [(True, "leak"), (False, "clear")])
def test_a_quota_that_both_keys_use_up_shows_the_others_requests(is_shared, verdict):
    used = {}

    def front(server, request):
        account = is_shared or request.headers.get("authorization")
        used[account] = used.get(account, 0) + 1
        answer = server(request)
        return answer._replace(headers=answer.headers | {"x-left": str(10**6 - used[account])})

    assert audit(CHECK, front=front, surfaces=("chat",)).verdict == verdict


def test_a_count_of_cached_tokens_that_equals_a_hits_milliseconds_is_no_timer():
    setup = Setup(role="search", route="chat", words=300, asker=1)
    hit = Observation(series=0, key=1, sent="secret", values={"n": 256, END: 0.3})
    miss = Observation(series=0, key=1, sent="new", values={END: 2.0})
    assert stated.could_be_counter(Experiment([setup, hit, miss, hit]), "n")
