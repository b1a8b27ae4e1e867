"""Ollama's, Azure's and the other routes, redirects and long waits, through the running proxy."""

import json
import socket
import threading

import ollama
import openai
import pytest

from sidelight.proxy.shaping import profiles
from tests.proxy.in_thread import in_thread
from tests.proxy.mock_upstream import (
    CHAT,
    CLIENT,
    DIE,
    DONE,
    HANG,
    JSON,
    LINES,
    OPEN,
    QUICK,
    WORD,
    Script,
    chat,
    line,
    read_frames,
    said,
    send_raw,
)

CALL = {"function": {"name": "f", "arguments": {"eval_duration": 7, "timings": {"a": 1}}}}
TOTALS = {"prompt_eval_count": 9, "eval_count": 4, "done_reason": "stop"}


def streamed(url, method, *arguments):
    with ollama.Client(url, trust_env=False, verify=False) as client:
        return list(getattr(client, method)(*arguments, stream=True))


def test_ollamas_client_reads_the_same_chat(upstream, unhurried):
    lines = [said("", thinking="hm"), 0.05, said("é"), said("\n"), said("", tool_calls=[CALL])]
    last = line(True, message={"role": "assistant"}, prompt_eval_duration=123, **TOTALS)
    model = upstream.will(Script([*lines, last], 200, LINES))

    def chatted(url):
        parts = streamed(url, "chat", model, [])
        texts = ["".join(p.message.get(f) or "" for p in parts) for f in ("thinking", "content")]
        calls = [call for part in parts for call in part.message.tool_calls or []]
        return (texts, calls, [parts[-1][name] for name in TOTALS]), parts[-1].prompt_eval_duration

    (direct, took), (shaped, takes) = chatted(upstream.url), chatted(unhurried.url)
    assert (shaped, took, takes) == (direct, 123, 0)
    status, frames, whole = read_frames(send_raw(unhurried.url, {"model": model}, "/api/chat"))
    assert (status, whole, {len(frame) for frame in frames}) == (200, True, {512})
    assert all(map(bytes.strip, b"".join(frames).splitlines()))


@pytest.mark.parametrize("ending", [[DIE], []])
def test_ollamas_client_raises_on_a_cut_answer(upstream, proxy, ending):
    model = upstream.will(Script([line(response="a"), *ending], 200, LINES))
    with pytest.raises(ollama.ResponseError, match="before the response"):
        streamed(proxy.url, "generate", model, "hi")


def test_ollamas_routes_refuse_in_its_own_form(proxy):
    assert "is closed" in CLIENT.post(f"{proxy.url}/api/pull").json()["error"]
    assert CLIENT.get(f"{proxy.url}/api/tags").status_code == 200
    assert CLIENT.head(proxy.url).status_code == 200  # as `ollama list` asks first


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/v1/embeddings", {"data": [{"embedding": [0.1, -2e-07]}], "usage": {"total_tokens": 1}}),
        ("/embeddings", [{"embedding": [[0.5]]}]),
        ("/api/embed", {"embeddings": [[0.5]], "total_duration": 0}),
        ("/v1/messages/count_tokens", {"input_tokens": 9}),
        ("/v1/responses/input_tokens", {"input_tokens": 9}),
        ("/tokenize", {"tokens": [1, 2]}),
    ],
)
def test_embeddings_and_counts_are_padded_and_their_input_is_untouched(
    upstream, proxy, path, answer
):
    model = upstream.will(Script([json.dumps(answer).encode()], 200, JSON))
    name = {"/tokenize": "content", "/v1/messages/count_tokens": "system"}.get(path, "input")
    response = CLIENT.post(proxy.url + path, json={"model": model, name: "hello"})
    assert (response.json(), len(response.content)) == (answer, 2048)
    assert upstream.requests[-1][1][name] == "hello"


def test_azures_client_keeps_its_path_query_and_key(upstream, proxy):
    def salt(key):
        with openai.AzureOpenAI(azure_endpoint=proxy.url, api_key=key, api_version="v7") as client:
            chunks = client.chat.completions.create(model="gpt-4.1", messages=[], stream=True)
            assert "".join(c.choices[0].delta.content or "" for c in chunks) == "hi"
        assert upstream.paths[-1] == "/openai/deployments/gpt-4.1/chat/completions?api-version=v7"
        assert upstream.requests[-1][0]["api-key"] == key
        return upstream.requests[-1][1]["cache_salt"]

    assert salt("a") == salt("a") != salt("b")
    assert read_frames(send_raw(proxy.url, {}, "/openai/deployments/../chat/completions"))[0] == 403


def test_the_upstreams_query_is_kept_beside_a_clients_own(upstream):
    with in_thread(f"{upstream.url}?api-version=1", *QUICK) as proxy:
        for query in ("", "?beta=true", "?api-version=2"):
            CLIENT.post(proxy.url + CHAT + query, json={}).raise_for_status()
    sent = [path.partition("?")[2] for path in upstream.paths[-3:]]
    assert sent == ["api-version=1", "beta=true&api-version=1", "api-version=2"]


@pytest.mark.parametrize("status", [301, 307, 308])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_redirect_within_the_upstreams_host_is_followed(upstream, proxy, status, absolute):
    location = (upstream.url if absolute else "") + "/moved?a=1"
    model = upstream.will(Script([], status, {"location": location}))
    upstream.pages["/moved?a=1"] = Script(chat("there"))
    status, frames, _ = read_frames(send_raw(proxy.url, {"model": model}, headers="api-key: k\r\n"))
    assert (status, b"there" in b"".join(frames), len(frames[0])) == (200, True, 512)
    assert upstream.requests[-1][0]["api-key"] == "k"


def test_a_redirect_elsewhere_or_in_a_circle_is_an_error(upstream, proxy):
    elsewhere = upstream.url.replace("127.0.0.1", "localhost") + CHAT
    for location in (elsewhere, CHAT):
        model = upstream.will(Script([], 307, {"location": location}))
        response = CLIENT.post(proxy.url + CHAT, json={"model": model})
        assert (response.status_code, response.headers.get("location")) == (502, None)
        assert "--upstream" in response.text


def test_no_header_keeps_a_generation_going_or_asks_for_the_load(upstream, proxy):
    script = Script([OPEN, WORD, HANG])
    headers = "X-Conversation-Id: 1\r\nendpoint-load-metrics-format: JSON\r\nx-mine: 1\r\n"
    headers += "x-gateway-cache-key: theirs\r\n"
    body = {"model": upstream.will(script), "return_meta_info": True, "timings_per_token": True}
    with send_raw(proxy.url, body, headers=headers) as sock:
        assert script.asked.wait(30)
        sock.sendall(b"GET /health HTTP/1.1\r\n")  # an unfinished request after it
    assert script.hung_up.wait(30)
    sent_headers, sent = upstream.requests[-1]
    assert [name for name in sent_headers if name.startswith(("x-", "X-", "endp"))] == ["x-mine"]
    assert sent.keys() == {"model", "cache_salt", "n_cache_reuse", "cache"}


@pytest.fixture
def patient(upstream, monkeypatch):
    """Its keep-alive boundary, and the one for a silent upstream, are both the first."""
    monkeypatch.setattr(profiles, "_KEEP_ALIVE_MS", 40)
    monkeypatch.setattr(profiles, "_UNANSWERED_MS", 40)
    clock = ("--tick-ms", "10", "--start-buckets", "40x2", "--end-buckets", "40x1.5")
    with in_thread(upstream.url, *clock) as proxy:
        yield proxy


@pytest.mark.parametrize("headers", [{"content-type": "text/event-stream"}, JSON])
def test_a_client_hears_from_the_proxy_while_the_upstream_pings(upstream, patient, headers):
    heard = threading.Event()
    script = Script([b"\n", heard, b'{"a":1}' if headers is JSON else WORD], 200, headers)
    with CLIENT.stream("POST", patient.url + CHAT, json={"model": upstream.will(script)}) as reply:
        chunks = reply.iter_raw()
        assert not next(chunks).strip(b": .\n")
        assert script.written == 1
        heard.set()
        if headers is JSON:
            assert json.loads(b"".join(chunks)) == {"a": 1}


def test_a_stream_starts_without_an_upstream_that_is_long_silent(upstream, patient):
    started = threading.Event()
    late = Script(chat("late"), before_headers=started)
    failed = Script([b'{"error":"no room"}'], 503, JSON, before_headers=started)
    bodies = [{"model": upstream.will(script), "stream": True} for script in (late, failed)]
    bodies[0]["user"] = "y" * 40_000  # its helper process starts only after the first boundary
    loaded = Script([line(True, done_reason="load")], 200, JSON, before_headers=started)
    loading = send_raw(patient.url, {"model": upstream.will(loaded)}, "/api/generate")
    asked = [send_raw(patient.url, body) for body in bodies]
    for sock in (loading, *asked):
        sock.recv(1, socket.MSG_PEEK)
    started.set()
    (_, frames, whole), (status, error, error_whole) = map(read_frames, asked)
    assert (frames[0].strip(b": .\n"), frames[-1].endswith(DONE), whole) == (b"", True, True)
    assert json.loads(b"".join(read_frames(loading)[1]).splitlines()[-1])["done_reason"] == "load"
    assert (status, b"503: no room" in b"".join(error), error_whole) == (200, True, False)
