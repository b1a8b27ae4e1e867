"""Shared caches wherever they hide, each beside its twin that is kept apart. All simulated."""

import random

import pytest

from sidelight.audits.endpoint.audit import audit_endpoint
from sidelight.stats import Plan
from sidelight.stream.client.workload import Workload
from testbed.deployments import KEYS, Counter, stream, whole
from testbed.deployments.settings import SURFACES
from tests.audits.endpoint.deployed import audit, client, not_probed, rewriting, sending_to

CHECK = "prompt-cache"
BOTH = pytest.mark.parametrize(("sharing", "verdict"), [("shared", "leak"), ("per key", "clear")])
SALTED = {"prefix_cache": "shared", "honours_salt": True, "salts_by_key": True}


def cache(**settings):
    return audit(CHECK, **({"surfaces": ("chat",)} | settings))


@BOTH
@pytest.mark.parametrize(
    "engine",
    [
        {"block_tokens": 128, "prefill_tokens_per_s": 200, "context_tokens": 2048},
        {"block_tokens": 1024, "prefill_tokens_per_s": 2000, "context_tokens": 2048},
        {"min_cached_tokens": 4096, "prefill_tokens_per_s": 5000},
        {"replicas": 2, "balancing": "random"},
        {"replicas": 32, "context_tokens": 2048},
        {"replicas": 32, "balancing": "random", "context_tokens": 2048},
        {"replicas": 4, "min_cached_tokens": 4096, "prefill_tokens_per_s": 1000},
        {"overflow": "truncate", "context_tokens": 2048, "prefill_tokens_per_s": 40_000},
        {"prefill_tokens_per_s": 50_000, "context_tokens": 131_072, "hold_s": 0.5},
        {"prefill_tokens_per_s": 30_000, "context_tokens": 4096, "shapes": True},
    ],
    ids=str,
)
@pytest.mark.heavy
def test_the_secret_grows_and_is_repeated_until_a_cache_shows(engine, sharing, verdict):
    found = cache(prefix_cache=sharing, **engine)
    assert found.verdict == verdict
    if verdict == "leak":
        assert (found.details["kind"], found.raw["classes"]) == ("prefix", ["hit", "miss"])
    else:
        assert found.details["control"].startswith("Each key's own prompts are cached")


@pytest.mark.parametrize(
    ("hole", "said"),
    [
        ({"surfaces": SURFACES, "unsalted": "ollama-generate"}, "On ollama-generate"),
        ({"surfaces": ("chat", "messages"), "unsalted": "messages", "replicas": 4}, "On messages"),
        ({"models": 3, "unsalted": 2}, "On simulated-2"),
        ({"embeds": True}, "On embeddings"),
        ({"caches_system_text": True}, "system text"),
        ({"image_cache": "shared"}, "image cache"),
        ({"schema_cache": "shared"}, "schema cache"),
    ],
    ids=str,
)
def test_one_place_that_escapes_the_salt_is_found_and_named(hole, said):
    found = cache(**SALTED, **hole)
    assert (found.verdict, said in found.summary) == ("leak", True)


def test_a_clear_lists_every_place_and_limit_and_no_absent_route():
    apart = {"image_cache": "per key", "schema_cache": "per key"}
    found = cache(**SALTED, **apart)
    (probed,) = found.coverage.probed
    assert found.verdict == "clear"
    assert all(place in probed for place in ("system text", "tools", "images", "logprobs"))
    assert found.coverage.limits.items() >= {"replicas": 32, "key_pairs": 1, "models": 1}.items()
    assert found.coverage.limits["cache_age_s"] >= 30
    assert "only one pair" in not_probed(found)["other keys"]
    assert "responses" not in str(found.coverage)


@pytest.mark.parametrize("sharing", ["off", "per key"])
def test_a_sound_server_with_a_long_context_costs_under_300_000_tokens(sharing):
    endpoint = client(prefix_cache=sharing, context_tokens=32_000, surfaces=SURFACES[:4])
    result = audit_endpoint(endpoint, Plan(seed=0), every_api=True)
    assert [found.verdict for found in result.findings] == ["clear"] * 4 + ["skipped"]
    assert result.settings["prompt_tokens"] < 300_000


def test_a_cache_that_fills_late_is_found_in_an_old_secret():
    found = cache(prefix_cache="shared", fill_delay_s=25, workload=Workload(replicas=1))
    assert (found.verdict, "after the first" in found.summary) == ("leak", True)


def test_replicas_past_the_limit_are_named_and_more_primes_reach_them():
    many = {"prefix_cache": "shared", "replicas": 200, "context_tokens": 1500}
    assert "more than 32 replicas" in not_probed(cache(**many))
    assert cache(**many | {"replicas": 40}, workload=Workload(primes=40)).verdict == "leak"


def test_a_third_key_finds_the_cache_that_a_balancer_kept_from_the_second():
    front = lambda: sending_to(lambda request: request.key == KEYS[1])  # noqa: E731
    assert cache(prefix_cache="shared", front=front()).verdict == "clear"
    found = cache(prefix_cache="shared", front=front(), keys_used={"more_keys": KEYS[2:]})
    assert found.verdict == "leak"


@BOTH
@pytest.mark.parametrize("burst", [0, 20])
def test_a_limiter_that_delays_requests_does_not_hide_replicas(sharing, verdict, burst):
    engine = {"replicas": 4, "context_tokens": 2048, "prefill_tokens_per_s": 2000}
    limiter = {"limit_interval_s": 1, "limit_burst": burst}
    assert cache(prefix_cache=sharing, **engine, **limiter).verdict == verdict


@pytest.mark.parametrize(("similar", "kind"), [(False, "whole-response"), (True, "similar-prompt")])
@pytest.mark.parametrize("prefill", [2000, 10**9])
def test_a_response_cache_is_found_and_named(similar, kind, prefill):
    gateway = {"response_cache": "shared", "matches_similar": similar}
    found = cache(prefill_tokens_per_s=prefill, context_tokens=2048, **gateway)
    assert (found.verdict, found.details["kind"]) == ("leak", kind)
    assert "response cache" in found.fix


@BOTH
@pytest.mark.parametrize("similar", [False, True])
def test_a_keys_own_response_cache_does_not_stand_in_for_the_engines(similar, sharing, verdict):
    engine = {"prefix_cache": sharing, "min_cached_tokens": 4096, "prefill_tokens_per_s": 2000}
    assert cache(**engine, response_cache="per key", matches_similar=similar).verdict == verdict


def test_a_cache_of_unstreamed_answers_alone_is_found():
    front = sending_to(lambda request: request.json.get("stream") is False, response_cache="shared")
    found = cache(front=front, context_tokens=2048)
    assert (found.verdict, found.details["kind"]) == ("leak", "whole-response")


def test_a_cache_that_a_request_can_turn_back_on_is_a_leak():
    front = sending_to(lambda request: request.json.get("cache_prompt"), prefix_cache="shared")
    found = cache(front=front, context_tokens=2048)
    assert (found.verdict, "cache_prompt: true" in found.summary) == ("leak", True)


@BOTH
def test_misses_that_load_throws_between_buckets_are_still_no_hits(sharing, verdict):
    rng = random.Random(0)

    def bucketed(request, answer):
        wait_s = 0.24 if answer.wait_s < 0.24 else answer.wait_s * rng.choice([1, 2, 4])
        return answer._replace(wait_s=wait_s)

    found = cache(prefix_cache=sharing, prefill_tokens_per_s=500, front=rewriting(bucketed))
    assert found.verdict == verdict


def test_a_hit_that_saves_a_quarter_is_found_behind_replicas():
    def slower(request, answer):
        return answer._replace(wait_s=answer.wait_s + 0.006 * request.body.count(b" "))

    engine = {"prefix_cache": "shared", "replicas": 3, "prefill_tokens_per_s": 500}
    assert cache(**engine, front=rewriting(slower)).verdict == "leak"


def test_a_hold_on_the_text_alone_lets_the_first_write_tell():
    def held(request, answer):
        first, (_, second), *rest = answer.writes
        return answer._replace(writes=[first, (2.0 - answer.wait_s, second), *rest])

    assert cache(prefix_cache="shared", front=rewriting(held)).verdict == "leak"


def test_a_hit_that_only_a_field_states_is_a_leak():
    hidden = {"prefix_cache": "shared", "context_tokens": 2048, "hold_s": 0.2}
    assert cache(**hidden).verdict == "clear"
    found = cache(**hidden, counters=(Counter(),))
    assert (found.verdict, "cached_tokens" in found.summary) == ("leak", True)


@BOTH
def test_a_key_on_a_slower_tier_neither_hides_a_hit_nor_makes_one(sharing, verdict):
    def tiers(request, answer):
        return answer._replace(wait_s=answer.wait_s + 0.3 * (request.key == KEYS[1]))

    assert cache(prefix_cache=sharing, front=rewriting(tiers)).verdict == verdict


def test_a_prefix_that_costs_nothing_is_clear_only_at_the_longest_length():
    found = cache(prefill_tokens_per_s=10**9, context_tokens=131_072)
    assert (found.verdict, found.coverage.limits["prompt_tokens"]) == ("clear", 32_000)
    assert "nothing to save" in found.summary


def test_noise_above_the_saving_is_inconclusive_and_not_clear():
    found = cache(jitter_s=2.0, context_tokens=1000, workload=Workload(max_samples=16))
    assert (found.verdict, found.reason) == ("inconclusive", "control-failed")


def test_a_rate_limit_on_long_prompts_is_not_taken_for_the_context_limit():
    def front(server, request):
        return whole({}, 429) if len(request.body) > 5000 else server(request)

    assert cache(front=front).verdict == "inconclusive"


def test_a_miss_that_was_retried_is_not_timed_against_its_own_first_try():
    def front(server, request):
        answer = server(request)
        return stream([(0, None)]) if len(server.requests) % 8 == 0 else answer

    raw = cache(prefix_cache="shared", prefill_tokens_per_s=500, front=front).raw
    assert all(s > 0.1 for s, is_miss in zip(raw["values"], raw["labels"], strict=True) if is_miss)


def test_a_probe_past_the_token_budget_is_not_sent_and_nothing_is_cleared():
    endpoint = client()
    endpoint.budget.max_prompt_tokens = 50_000
    result = audit_endpoint(endpoint, Plan(seed=0), [CHECK])
    assert (result.findings[0].verdict, result.findings[0].reason) == (
        "inconclusive",
        "budget-spent",
    )
    assert 40_000 < result.settings["prompt_tokens"] <= 50_100


def test_with_one_key_a_cache_is_inconclusive_and_no_cache_is_clear():
    one = {"keys_used": {"other_key": None}, "context_tokens": 2048}
    found = cache(prefix_cache="shared", **one)
    assert (found.verdict, found.reason) == ("inconclusive", "missing-input")
    assert "--other-key-env" in found.next_step
    assert cache(**one).verdict == "clear"


def test_a_server_that_wants_no_key_shares_its_cache_with_every_client():
    keyless = {"keys": (), "keys_used": {"key": None, "other_key": None}}
    assert cache(prefix_cache="shared", **keyless).verdict == "leak"


@pytest.mark.parametrize(("honours_salt", "salt"), [(False, "ignored"), (True, "honoured")])
def test_a_salt_is_advised_only_where_it_was_seen_to_work(honours_salt, salt):
    found = cache(prefix_cache="shared", honours_salt=honours_salt, owned_by="vllm")
    assert found.details["cache_salt"]["result"] == salt
    assert ("`cache_salt`" in found.fix, "--no-enable-prefix" in found.fix) == (honours_salt, True)


@pytest.mark.parametrize(
    ("owned_by", "flag"),
    [
        ("llamacpp", "--no-cache-prompt"),
        ("vllm-frontend-rs", "--no-enable-prefix-caching"),
        ("sglang", "--disable-radix-cache"),
        ("library", "one Ollama for each tenant"),
        ("nobody", "sidelight proxy"),
    ],
)
def test_the_fix_names_the_recognised_engines_own_setting(owned_by, flag):
    assert flag in cache(prefix_cache="shared", owned_by=owned_by, workload="quick").fix


def test_tgi_is_recognised_by_its_info_route_and_its_advice_is_marked_untested():
    def tgi(server, request):
        info = whole({"router": "text-generation-router"})
        return info if request.path == "/info" else server(request)

    fix = cache(prefix_cache="shared", front=tgi, workload="quick").fix
    assert ("PREFIX_CACHING=0" in fix, "untested" in fix) == (True, True)
