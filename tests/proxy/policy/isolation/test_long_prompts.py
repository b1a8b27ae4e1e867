"""Prompts that exceed the context, before a simulated Ollama that reads a word as a token."""

import json

import pytest

from sidelight.protocols.requests.as_ollama import chat_of
from sidelight.proxy.policy.isolation.context_check import trial_of
from tests.proxy.in_thread import in_thread
from tests.proxy.mock_upstream import CLIENT, JSON, QUICK, MockUpstream, Script
from tests.proxy.policy.isolation.rewritten import CHAT, COMPLETIONS, MESSAGES, RESPONSES, by, sent

CONTEXT_TOKENS = 2000
ASKING = {
    "chat": (CHAT, lambda text: {"messages": [by("user", text)]}),
    "system": (CHAT, lambda text: {"messages": [by("system", text), by("user", "Hi")]}),
    "completions": (COMPLETIONS, lambda text: {"prompt": text}),
    "responses": (RESPONSES, lambda text: {"input": text}),
    "instructions": (RESPONSES, lambda text: {"instructions": text, "input": "Hi"}),
    "messages": (MESSAGES, lambda text: {"messages": [by("user", text)], "max_tokens": 1}),
    "tools": (
        MESSAGES,
        lambda text: {
            "messages": [by("user", "Hi")],
            "tools": [{"name": "a", "description": text}],
        },
    ),
}


def whole(value, status=200):
    return Script([json.dumps(value).encode()], status, JSON)


def own_route(body):
    tokens = len(json.dumps(body, separators=(",", ":")).split())
    if tokens > CONTEXT_TOKENS and body["truncate"] is False:
        return whole({"error": "the input length exceeds the context length"}, 400)
    return whole({"done": True, "prompt_eval_count": tokens})


@pytest.fixture(scope="module")
def ollama():
    with MockUpstream() as server:
        loaded = {"name": "m:latest", "context_length": CONTEXT_TOKENS}
        server.pages["/api/ps"] = whole({"models": [loaded]})
        server.pages["/api/chat"] = server.pages["/api/generate"] = own_route
        with in_thread(server.url, *QUICK) as proxy:
            yield server, proxy


def ask(proxy, path, key, **body):
    return CLIENT.post(proxy.url + path, json={"model": "m", **body}, headers={"x-api-key": key})


@pytest.mark.parametrize("kind", ASKING)
def test_a_prompt_that_would_be_cut_never_reaches_the_route_that_cuts(ollama, kind):
    (server, proxy), (path, request) = ollama, ASKING[kind]
    assert ask(proxy, path, kind, **request("word " * 1500)).status_code == 200
    assert server.paths[-1] == path
    asked = len(server.paths)
    refused = ask(proxy, path, kind, **request("word " * 2100))
    assert refused.status_code == 400
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    assert path not in server.paths[asked:]


def test_later_turns_that_must_fit_are_not_measured_again(ollama):
    server, proxy = ollama
    turns = [by("system", "rule " * 1000), by("user", "Hi")]
    ask(proxy, CHAT, "turns", messages=turns).raise_for_status()
    asked = len(server.paths)
    turns += [by("assistant", "old " * 3000), by("user", "And then?")]  # Ollama drops it whole
    ask(proxy, CHAT, "turns", messages=turns).raise_for_status()
    assert server.paths[asked:] == [CHAT]
    turns[-1] = by("user", "a " * 1100)
    assert ask(proxy, CHAT, "turns", messages=turns).status_code == 400


def test_a_prompt_that_cannot_be_measured_is_not_sent(ollama, monkeypatch):
    server, proxy = ollama
    monkeypatch.setitem(server.pages, "/api/chat", whole({"error": "no such model"}, 404))
    refused = ask(proxy, CHAT, "unmeasured", messages=[by("user", "word " * 500)])
    assert refused.status_code == 404
    assert server.paths[-2:] == ["/api/chat", "/api/ps"]
    assert "no such model" in refused.text


def test_a_key_that_cannot_list_the_models_is_checked_too(ollama, monkeypatch):
    server, proxy = ollama
    ask(proxy, CHAT, "first", messages=[by("user", "word " * 500)]).raise_for_status()
    monkeypatch.setitem(server.pages, "/api/ps", whole({}, 403))
    assert ask(proxy, CHAT, "second", messages=[by("user", "word " * 2100)]).status_code == 400


def test_another_engine_is_asked_once_and_gets_each_prompt_once():
    with MockUpstream() as server, in_thread(server.url, *QUICK) as proxy:
        server.pages["/api/ps"] = whole({}, 404)
        for _ in range(3):
            ask(proxy, CHAT, "a", messages=[by("user", "word " * 2100)]).raise_for_status()
    assert server.paths == ["/api/ps", CHAT, CHAT, CHAT]


def test_a_long_conversation_goes_on_if_its_last_turn_fits(ollama):
    server, proxy = ollama
    turns = [by("developer", "Be brief."), by("user", "old " * 3000), by("assistant", "Yes.")]
    ask(proxy, CHAT, "goes on", messages=[*turns, by("user", "Why?")]).raise_for_status()
    (kept, _) = server.requests[-2][1]["messages"]
    assert (kept["role"], kept["content"][:8]) == ("system", "Session:")


def test_every_part_of_the_last_turn_is_measured(ollama):
    parts = [{"type": "tool_result", "content": "word " * 2100}, {"type": "text", "text": "Go on."}]
    turns = [by("user", "Hi"), by("assistant", "Yes."), by("user", parts)]
    assert ask(ollama[1], MESSAGES, "parts", messages=turns).status_code == 400


def test_a_gateway_is_told_to_keep_the_start_unless_the_operator_allows_a_cut():
    long, short = ({"messages": [by("user", "word " * words)]} for words in (500, 5))
    assert sent(CHAT, long)["num_keep"] == -1
    assert "num_keep" not in sent(CHAT, short | {"sidelight_padding": " " * 3000})
    assert "num_keep" not in sent(CHAT, long, allowed_fields={"truncate"})


def test_with_an_image_every_message_is_measured():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    request = {"messages": [by("user", [image]), by("assistant", "A cat."), by("user", "Why?")]}
    trial = trial_of(json.dumps(request).encode(), "chat")
    (body,) = trial.bodies
    assert [each["images"] for each in json.loads(body)["messages"]] == [["AAAA"], [], []]
    assert trial.most_other_tokens is None


SCHEMA, ARGUMENTS = {"type": "object"}, {"city": "Paris"}
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
ONE_CONVERSATION = [
    {
        "tools": [
            {
                "type": "function",
                "function": {"name": "weather", "description": "d", "parameters": SCHEMA},
            }
        ],
        "messages": [
            by("system", "Be brief."),
            by("assistant", "Looking.") | {"reasoning": "Hm.", "tool_calls": [{"function": CALL}]},
            by("tool", "Sunny."),
        ],
    },
    {
        "tools": [
            {"type": "function", "name": "weather", "description": "d", "parameters": SCHEMA}
        ],
        "instructions": "Be brief.",
        "input": [
            {"type": "reasoning", "encrypted_content": "Hm."},
            by("assistant", [{"type": "output_text", "text": "Looking."}]),
            {"type": "function_call", **CALL},
            {"type": "function_call_output", "output": "Sunny."},
        ],
    },
    {
        "tools": [{"name": "weather", "description": "d", "input_schema": SCHEMA}],
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            by(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "text", "text": "Looking."},
                    {"type": "tool_use", "name": "weather", "input": ARGUMENTS},
                ],
            ),
            by("user", [{"type": "tool_result", "content": "Sunny."}]),
        ],
    },
]


@pytest.mark.parametrize(("number", "api"), list(enumerate(["chat", "responses", "messages"])))
def test_each_api_gives_the_same_conversation(number, api):
    chat = chat_of(ONE_CONVERSATION[number], api)
    call = {"function": {"name": "weather", "arguments": ARGUMENTS}}
    assert [{k: v for k, v in each.items() if v} for each in chat["messages"]] == [
        by("system", "Be brief."),
        by("assistant", "Looking.") | {"thinking": "Hm.", "tool_calls": [call]},
        by("tool", "Sunny."),
    ]
    assert chat["tools"] == ONE_CONVERSATION[0]["tools"]


def test_a_part_that_is_not_known_still_counts():
    document = {"type": "document", "source": {"type": "text", "data": "A long contract."}}
    (message,) = chat_of({"messages": [by("user", [document])]}, "messages")["messages"]
    assert "A long contract." in message["content"]
