"""Cache isolation, counters and closed routes, through the running proxy."""

import json

import pytest
from openai.types.responses import ResponseUsage

from sidelight.protocols import sse
from sidelight.protocols.counters import remove_counters
from sidelight.proxy.launch import running
from sidelight.proxy.policy.rewriting import cap_draft_window
from sidelight.proxy.policy.routes import Routes
from sidelight.proxy.policy.tenants import identify
from tests.proxy.in_thread import in_thread
from tests.proxy.mock_upstream import (
    CHAT,
    CLIENT,
    QUICK,
    MockUpstream,
    Script,
    chat,
    read_frames,
    send_raw,
)


def ask(proxy, headers=None, path=CHAT, **body):
    return CLIENT.post(proxy.url + path, json=body, headers=headers)


def forwarded(upstream, proxy, headers=None, **body):
    ask(proxy, headers, **body).raise_for_status()
    return upstream.requests[-1][1]


def test_each_key_has_a_salt_that_it_cannot_choose(upstream, proxy):
    def salt(headers, **body):
        return forwarded(upstream, proxy, headers, **body)["cache_salt"]

    alice = salt({"authorization": "Bearer alice"})
    assert salt({"authorization": "bearer  alice"}, cache_salt="mine") == alice
    assert salt({"x-api-key": "alice"}) == alice
    assert salt({"authorization": "Bearer bob"}, cache_salt=alice) != alice
    assert salt({}) != salt({})
    assert upstream.requests[-3][0]["authorization"] == "Bearer bob"


def test_a_second_key_cannot_make_a_new_tenant(proxy):
    assert ask(proxy, {"authorization": "Bearer a", "api-key": "a"}).status_code == 200
    assert ask(proxy, {"authorization": "Bearer a", "api-key": "b"}).status_code == 400


def test_unsafe_routes_are_closed_until_the_engine_says_what_it_is(tmp_path, monkeypatch):
    (tmp_path / "sidelight.toml").write_text("not for a proxy that Sidelight starts")
    monkeypatch.chdir(tmp_path)
    with MockUpstream() as upstream:
        upstream.listing_status = 503
        with running(upstream.url, *QUICK) as proxy:
            assert ask(proxy, path="/completions").status_code == 403
            assert forwarded(upstream, proxy).keys() == {"cache_salt", "cache_prompt"}
            assert "until /v1/models answers" in proxy.log()
            upstream.listing_status = 200
            assert ask(proxy, path="/completions").status_code == 200


def test_the_salt_is_keyed():
    headers = [(b"authorization", b"Bearer alice")]
    assert identify(b"one", headers, None, "").salt != identify(b"two", headers, None, "").salt


def test_a_client_cannot_reopen_the_cache(upstream, proxy):
    body = forwarded(upstream, proxy, cache_prompt=True, id_slot=0, n_cache_reuse=1, seed=7)
    assert body == {"seed": 7, "cache_prompt": False, "cache_salt": body["cache_salt"]}


def test_a_trusted_header_names_the_tenant_and_the_draft_cap_is_sent(upstream):
    with in_thread(upstream.url, *QUICK, "--tenant-header", "X-Team", "--max-draft", "2") as proxy:
        red, red_again, blue = (
            forwarded(upstream, proxy, {"x-team": team, "x-api-key": key})
            for team, key in [("red", "1"), ("red", "2"), ("blue", "1")]
        )
        assert red["cache_salt"] == red_again["cache_salt"] != blue["cache_salt"]
        assert red["speculative.n_max"] == 2
        assert ask(proxy).status_code == 400
        assert ask(proxy, [("x-team", "red"), ("x-team", "blue")]).status_code == 400


@pytest.mark.parametrize(
    ("request_", "window"),
    [
        ({"speculative.n_max": 16, "speculative.n_min": 8}, 2),
        ({"speculative": {"n_max": 16}}, 2),
        ({"speculative.n_max": -1}, 2),
        ({"speculative.n_max": "9"}, 2),
        ({"speculative": {"n_max": 1}}, 1),
    ],
)
def test_a_client_can_only_lower_the_draft_window(request_, window):
    cap_draft_window(request_, 2)
    assert request_ == {"speculative.n_max": window}


USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
COUNTERS = {
    "timings": {"cache_n": 8, "draft_n": 4, "draft_n_accepted": 3},
    "usage": {**USAGE, "prompt_tokens_details": {"cached_tokens": 8}, "prompt_time": 0.1},
}


def test_counters_leave_streams_bodies_and_headers(upstream, proxy):
    last = json.loads(sse.parse(ask(proxy, model=upstream.will(chat(**COUNTERS))).content)[-2].data)
    assert (last["usage"], "timings" in last) == (USAGE, False)
    headers = {"content-type": "application/json", "x-prompt-time": "3", "x-request-id": "r"}
    whole = ask(proxy, model=upstream.will(Script([json.dumps(COUNTERS).encode()], 200, headers)))
    assert whole.json() == {"usage": USAGE}
    assert headers.keys() & whole.headers.keys() == {"content-type", "x-request-id"}


@pytest.mark.parametrize(
    ("hit", "miss"),
    [
        ({"input_tokens": 1, "cache_read_input_tokens": 8}, {"input_tokens": 9}),
        ({"prompt_tokens_details": {"cached_tokens": 8}}, {"prompt_tokens_details": None}),
        ({"input_tokens_details": {"cached_tokens": 8}}, {"input_tokens_details": None}),
        ({"prompt_cache_hit_tokens": 8}, {"prompt_cache_miss_tokens": 8}),
    ],
)
def test_a_hit_and_a_miss_report_the_same_usage(hit, miss):
    for usage in (hit, miss):
        remove_counters({"message": {"usage": usage}})
    assert hit == miss


@pytest.mark.parametrize(
    "hidden",
    [
        {"choices": [{"meta_info": {"id": "x", "cached_tokens": 8}}]},
        {"choices": [{"delta": {"usage": {"prompt_tokens_details": {"cached_tokens": 8}}}}]},
        {"choices": [{"routed_experts": "8"}]},
        {"vendor": [{"inner": {"cacheHits": 8, "cache_status": "8", "prefill_ms": 8}}]},
        {"response": {"output": [{"spec_accept_length": 8}], "metadata": {"ttft": 8}}},
        {"done": True, "prompt_eval_duration": 8, "prompt_eval_cached_count": 8},
    ],
)
def test_counters_go_from_any_depth(hidden):
    assert remove_counters(hidden)
    assert "8" not in json.dumps(hidden)


def test_what_a_clients_types_require_stays_at_zero():
    usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 1)
    usage["input_tokens_details"] = {"cached_tokens": 8, "cache_write_tokens": 8}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    remove_counters({"usage": usage})
    details = ResponseUsage.model_validate(usage).input_tokens_details
    assert (details.cached_tokens, details.cache_write_tokens) == (0, 0)


def test_reasoning_totals_and_the_answers_own_fields_stay():
    body = {
        "usage": {"completion_tokens_details": {"reasoning_tokens": 5}},
        "content": [{"type": "tool_use", "input": {"timings": 1, "usage": {"cached": 1}}}],
        "choices": [{"logprobs": {"top_logprobs": [{"time": -1.0}]}}],
        "message": {"tool_calls": [{"function": {"arguments": {"duration": 5}}}]},
        "metadata": {"stats": "mine"},
        "prompt_cache_key": None,
    }
    assert not remove_counters(body)


@pytest.mark.parametrize(
    "path",
    [
        *("/completion", "/infill", "/slots", "/props", "/metrics", "/api/ps", "/api/pull", "/"),
        *("/v1/models/../../slots", "/v1/models/..%2F..%2Fslots", "/v1/models/%2e%2e/slots"),
        *("//v1/chat/completions", "/v1/chat/completions/../../../completion", "/models/load"),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_other_routes_are_closed(upstream, proxy, method, path):
    ask(proxy)
    seen = len(upstream.paths)
    assert read_frames(send_raw(proxy.url, {}, path, method))[0] == 403
    assert len(upstream.paths) == seen


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/owner%2Fname", "/models?x=1"])
def test_the_model_list_is_open(upstream, proxy, path):
    assert CLIENT.get(proxy.url + path).json()["data"][0]["id"] == "m"
    assert upstream.paths[-1] == path


def test_a_user_may_open_a_route():
    with (
        MockUpstream(name="llama.cpp") as upstream,
        in_thread(upstream.url, *QUICK, "--open-route", "/api/*", "--open-route", "/comp*") as p,
    ):
        assert ask(p, path="/api/show", a=1).content == b"".join(chat("hi"))
        assert upstream.requests[-1][1] == {"a": 1}
        assert len(ask(p, path="/completions").content) % 512 == 0
        assert len(ask(p, path="/api/chat").content) % 512 == 0
        assert read_frames(send_raw(p.url, {}, "/api/../slots"))[0] == 403


def test_routes_follow_the_upstreams_base_path():
    routes = Routes("/openai/v1", ())
    assert routes.find("POST", "/openai/v1/chat/completions").shaped
    assert not routes.find("GET", "/openai/v1/models/m").shaped
    assert routes.find("POST", "/other/v1/chat/completions") is None
