"""The builtin engine's HTTP behaviour, in process, on a tiny random model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from sidelight.lab import LabSettings
from sidelight.lab.builtin.vocabulary import TextStream, Vocabulary
from sidelight.protocols.sse import parse

PROMPT = "The quick brown fox jumps over the lazy dog. The quick"


@pytest.fixture
def lab(tiny_model, tiny_tokenizer):
    from sidelight.lab.builtin.engine import Engine
    from sidelight.lab.builtin.routes import application

    def start(**options):
        settings = LabSettings(**options)
        draft_model = tiny_model(blur=0.05) if settings.speculation == "draft" else None
        engine = Engine(settings, tiny_model(), tiny_tokenizer, draft_model)
        return TestClient(application(engine, settings.api_keys, worker))

    with ThreadPoolExecutor(1) as worker:
        yield start


def post(client, key="A", route="completions", **fields):
    body = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0} | fields
    headers = {"authorization": f"Bearer {key}"}
    return client.post(f"/v1/{route}", content=json.dumps(body), headers=headers)


def text(response):
    return response.json()["choices"][0]["text"]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("speculation", ["off", "draft", "lookup", "pool"])
def test_greedy_output_is_transformers_own_cold_or_cached(
    lab, tiny_model, tiny_tokenizer, speculation
):
    ids = tiny_tokenizer(PROMPT, return_tensors="pt").input_ids
    plain = tiny_model().generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    client = lab(speculation=speculation)
    cold, warm = post(client), post(client)
    assert text(cold) == text(warm) == tiny_tokenizer.decode(plain, skip_special_tokens=True)
    assert (cached(cold), cached(warm)) == (0, ids.shape[1] - 1)


@pytest.mark.parametrize(
    ("cache", "second", "hit"),
    [
        ("shared", {"key": "B"}, True),
        ("shared", {"cache_salt": "x"}, False),
        ("shared", {"cache_prompt": False}, False),
        ("per-key", {}, True),
        ("per-key", {"key": "B"}, False),
        ("off", {"cache_prompt": True}, False),
    ],
)
def test_who_shares_the_prefix_cache(lab, cache, second, hit):
    client = lab(cache=cache)
    post(client)
    assert bool(cached(post(client, **second))) is hit


def test_the_prefix_cache_drops_its_oldest_entry():
    from sidelight.lab.builtin.cached_model import PrefixCache, Snapshot

    cache = PrefixCache(capacity_tokens=6)
    for tokens in ((1, 2, 3), (4, 5, 6), (7, 8, 9)):
        cache.store("", Snapshot(tokens, ()))
    assert cache.longest_prefix("", [1, 2, 3]) is None
    assert cache.longest_prefix("", [4, 5, 0, 0]).tokens == (4, 5)


@pytest.mark.parametrize(("cap", "accepted"), [(None, 16), (64, 16), (1, 10), (0, 0)])
def test_one_key_drafts_from_anothers_answer_up_to_the_cap(lab, cap, accepted):
    client = lab(speculation="pool", cache="off")
    forced = {"grammar": 'root ::= "ABCDEFGHIJKLMNOPQRSUV"', "max_tokens": 21}
    post(client, "A", **forced)
    timings = post(client, "B", **forced, **{"speculative.n_max": cap}).json()["timings"]
    assert timings.get("draft_n_accepted", 0) == accepted


@pytest.mark.parametrize("mitigation", [{"constant_time": True}, {"dummy_jobs": 1.0}])
@pytest.mark.parametrize("speculation", ["draft", "lookup", "pool"])
def test_a_mitigation_changes_no_answer(lab, speculation, mitigation):
    client, sampled = lab(speculation=speculation, **mitigation), {"temperature": 0.7, "seed": 1}
    answers = {text(post(each, **sampled)) for each in (lab(), client, client)}
    assert len(answers) == 1


def test_constant_time_states_no_draft_counts(lab):
    client = lab(speculation="pool", constant_time=True)
    post(client)
    assert "draft_n" not in post(client).json()["timings"]


@pytest.mark.parametrize("choices", [["yes", "no"], ['a "b"\n', "a"], ["café → 🦊"], [""]])
def test_a_grammar_forces_one_of_its_choices(lab, choices):
    grammar = "root ::= " + " | ".join(json.dumps(choice) for choice in choices)
    response = post(lab(speculation="lookup"), grammar=grammar, temperature=1)
    assert text(response) in choices
    assert response.json()["choices"][0]["finish_reason"] == "stop"


def test_a_stop_string_ends_the_answer_before_it(lab):
    response = post(lab(), grammar='root ::= "ABCDEFG"', stop="DE")
    assert (text(response), response.json()["usage"]["completion_tokens"]) == ("ABC", 5)


def test_a_stream_holds_the_same_text_in_events_of_constant_overhead(lab):
    client = lab(speculation="draft")
    chat = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0.8, "seed": 3}
    whole = post(client, route="chat/completions", **chat).json()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    role, *tokens, finish, usage, done = parse(
        post(client, route="chat/completions", **chat, **options).content
    )
    pieces = [json.loads(event.data)["choices"][0]["delta"]["content"] for event in tokens]
    escaped = [len(json.dumps(piece, ensure_ascii=False).encode()) for piece in pieces]
    assert "".join(pieces) == whole["choices"][0]["message"]["content"]
    assert len({event.wire_bytes - size for event, size in zip(tokens, escaped, strict=True)}) == 1
    assert json.loads(role.data)["choices"][0]["delta"]["role"] == "assistant"
    assert json.loads(finish.data)["choices"][0]["finish_reason"] == "length"
    assert json.loads(usage.data)["usage"]["completion_tokens"] == 20
    assert done.data == "[DONE]"


def test_keys_guard_everything_but_health(lab):
    client = lab(api_keys=("A", "B"))
    assert [post(client, key).status_code for key in ("A", "B", "C")] == [200, 200, 401]
    assert [client.get(route).status_code for route in ("/v1/models", "/health")] == [401, 200]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"prompt": ""}, 400, "prompt is missing"),
        ({"prompt": "x" * 600}, 400, "the limit is 511"),
        ({"prompt": "x" * 300_000}, 413, "over the limit"),
        ({"prompt": "\ud800"}, 400, "Invalid JSON"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 2}, 400, "n: "),
        ({"tools": [{}]}, 400, "does not support tools"),
        ({"response_format": {"type": "json_object"}}, 400, "does not support response_format"),
        ({"grammar": "root ::= [a-z]+"}, 400, "only a grammar of the form"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(lab, fields, status, message):
    response = post(lab(), **fields)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@given(st.text(max_size=30).filter(lambda text: "<end>" not in text))
def test_token_bytes_spell_the_text(tiny_tokenizer, written):
    vocabulary = Vocabulary(tiny_tokenizer)
    assert b"".join(map(vocabulary.bytes_of, tiny_tokenizer.encode(written))) == written.encode()


@given(st.text("abé🦊", max_size=20), st.text("abé", min_size=1, max_size=3), st.integers(1, 5))
def test_text_stops_at_the_same_place_at_any_split(written, stop, step):
    stream, content, released = TextStream([stop]), written.encode(), ""
    for start in range(0, len(content), step):
        released += "" if stream.stopped else stream.feed(content[start : start + step])
    assert released + stream.flush() == written.partition(stop)[0]
