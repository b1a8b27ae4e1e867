"""Which isolation each engine gets, and where a tenant's tag goes."""

import json
import re
from contextlib import contextmanager

import pytest

from sidelight.protocols import APIS
from sidelight.proxy.policy.prefix import tag_prompt
from tests.proxy.in_thread import in_thread
from tests.proxy.mock_upstream import (
    CHAT,
    CLIENT,
    JSON,
    QUICK,
    MockUpstream,
    Script,
    chat,
    chunk,
    event,
)

TAG = re.compile(r"\[\w{10}\]\n")
MESSAGES = "/v1/messages"
HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@contextmanager
def deployed(*options, pages=(), **server):
    with MockUpstream(**server) as upstream:
        upstream.pages = {path: Script([page], 200, JSON) for path, page in dict(pages).items()}
        with in_thread(upstream.url, *QUICK, *options) as proxy:

            def ask(path=CHAT, body=HELLO, key="a"):
                return CLIENT.post(proxy.url + path, json=body, headers={"x-api-key": key})

            def isolation(path, body=HELLO):
                ask(path, body | {"cache_prompt": True}).raise_for_status()
                sent = upstream.requests[-1][1]
                assert sent.get("cache_prompt", False) == ("off" in options)
                tagged = {"tag"} if TAG.search(str(sent).replace("\\n", "\n")) else set()
                return sent.keys() - body.keys() | tagged

            upstream.ask, upstream.isolation, upstream.log = ask, isolation, proxy.log
            yield upstream


VLLM, LLAMA_CPP, OLLAMA = {"owner": "vllm"}, {"name": "llama.cpp"}, {"owner": "library"}
SALT, NO_CACHE, TAGGED = {"cache_salt"}, {"cache_prompt"}, {"tag"}
NO_REUSE = {"n_cache_reuse", "tag"}
TGI = {"pages": {"/info": b'{"router":"text-generation-router"}'}}


@pytest.mark.parametrize(
    ("mode", "server", "on_chat", "on_messages", "on_embeddings"),
    [
        ("auto", VLLM, SALT, SALT | TAGGED, SALT),
        ("auto", VLLM | {"pages": {"/version": b'{"version":"0.30.0"}'}}, SALT, SALT, SALT),
        ("auto", LLAMA_CPP, NO_CACHE, NO_CACHE | TAGGED, NO_CACHE),
        ("auto", {"pages": {"/": b"Ollama is running"}}, TAGGED, TAGGED, set()),
        ("auto", TGI, TAGGED, TAGGED, set()),
        ("prefix", LLAMA_CPP, NO_REUSE, NO_REUSE, NO_CACHE),
        ("prefix", {}, TAGGED, TAGGED, set()),
        ("salt", OLLAMA, SALT, SALT, SALT),
        ("off", VLLM, NO_CACHE, NO_CACHE, NO_CACHE),  # the client's own
    ],
)
def test_each_engine_gets_an_isolation_that_it_honours(
    mode, server, on_chat, on_messages, on_embeddings
):
    with deployed("--isolation", mode, **server) as upstream:
        assert upstream.isolation(CHAT) == on_chat
        assert upstream.isolation(MESSAGES) == on_messages
        assert upstream.isolation("/v1/embeddings", {"input": "hello"}) == on_embeddings
        assert upstream.isolation("/v1/messages/count_tokens") <= NO_CACHE
        assert ("WARNING" in upstream.log()) == (mode in ("salt", "off"))


@pytest.fixture(scope="module")
def ollama():
    with deployed(**OLLAMA) as upstream:
        yield upstream


def test_a_tenant_keeps_its_tag_and_strangers_share_none(ollama):
    def tag(key):
        ollama.ask("/api/chat", key=key).raise_for_status()
        return TAG.match(ollama.requests[-1][1]["messages"][0]["content"])[0]

    assert tag("a") == tag("a") != tag("b")
    assert tag("") != tag("")


@pytest.mark.parametrize(
    "echo",
    [
        lambda body: Script(
            [json.dumps({"choices": [{"text": body["prompt"]}]}).encode()], 200, JSON
        ),
        lambda body: Script([json.dumps({"error": {"input": body}}).encode()], 400, JSON),
        lambda body: Script(chat(body["prompt"])),
        lambda body: Script(chat(*body["prompt"][:-5], "hello")),
        lambda body: Script(
            [
                event(chunk({"role": "assistant", "content": body["prompt"][:1]})),
                event(chunk({"content": body["prompt"][1:11]})),
                event(chunk({"content": body["prompt"][11:]}, "stop")),
            ]
        ),
    ],
)
def test_the_tag_does_not_come_back(ollama, echo):
    text = ollama.ask("/v1/completions", {"model": ollama.will(echo), "prompt": "hello"}).text
    assert ollama.requests[-1][1]["prompt"][1:11] not in text
    assert '"hello"' in text


@pytest.mark.parametrize("body", [{"prompt": [1, 2]}, {"prompt": "a", "echo": True, "logprobs": 0}])
def test_a_prompt_that_cannot_be_tagged_is_isolated_otherwise_or_refused(ollama, body):
    assert ollama.ask("/v1/completions", body).json()["error"]["code"] == "not_isolated"
    with deployed("--isolation", "prefix", **LLAMA_CPP) as upstream:
        assert upstream.isolation("/v1/completions", body) == NO_CACHE


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high"}}, 200),
        ({"chat_template_kwargs": {"documents": [{"text": "before the tag"}]}}, 400),
        ({"chat_template_kwargs": HELLO}, 400),
        ({"chat_template_kwargs": {"bos_token": "a text before the tag"}}, 400),
        ({"messages": [{"role": "user\nbefore the tag", "content": ""}]}, 400),
        ({"tools": [{"name": "mcp__files.read all"}]}, 200),
        ({"tools": [{"name": "f\nbefore the tag"}]}, 400),
    ],
)
def test_no_text_may_come_before_the_tag(fields, status):
    """llama.cpp's messages read a cache that holds the untagged prompts of its other routes."""
    with deployed(**LLAMA_CPP) as upstream:
        assert upstream.ask(MESSAGES, HELLO | fields).status_code == status
        assert upstream.isolation(CHAT, HELLO | fields) == NO_CACHE


def test_an_upstream_that_refuses_unknown_fields_gets_the_tag(upstream, proxy):
    def azure(body):
        error = b'{"error":{"message":"Unrecognized request argument supplied: cache_salt"}}'
        return Script([error], 400, JSON) if "cache_salt" in body else Script(chat("hi"))

    body = HELLO | {"model": upstream.will(azure)}
    assert CLIENT.post(proxy.url + CHAT, json=body).status_code == 200
    assert TAG.match(upstream.requests[-1][1]["messages"][0]["content"])


def user(content, **more):
    return {"role": "user", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def by(role, content):
    return {"role": role, "content": content}


def part(text, kind="text"):
    return {"type": kind, "text": text}


@pytest.mark.parametrize(
    ("api", "asked", "sent"),
    [
        ("completions", {"prompt": ["a", "b"]}, {"prompt": ["Ta", "Tb"]}),
        (
            "chat",
            {"messages": [system("s"), user("a"), user("b")]},
            {"messages": [system("Ts"), user("Ta"), user("b")]},
        ),
        (
            "chat",
            {"messages": [by("developer", "d"), system("s"), user("a"), system("t")]},
            {"messages": [by("developer", "Td"), system("Ts"), user("Ta"), system("Tt")]},
        ),
        (
            "chat",
            {"messages": [by("context", "c"), user("a"), by("assistant", "b")]},
            {"messages": [by("context", "Tc"), user("Ta"), by("assistant", "b")]},
        ),
        (
            "chat",
            {"functions": [{"name": "f"}]},
            {"functions": [{"name": "f", "description": "T"}]},
        ),
        (
            "responses",
            {"tools": [{"type": "web_search"}, {"type": "function", "name": "f"}]},
            {
                "tools": [
                    {"type": "web_search"},
                    {"type": "function", "name": "f", "description": "T"},
                ]
            },
        ),
        (
            "responses",
            {"input": [{"type": "function_call_output", "output": "o"}]},
            {"input": [{"type": "function_call_output", "output": "To"}]},
        ),
        (
            "chat",
            {"messages": [user([{"type": "image_url"}])]},
            {"messages": [user([part("T"), {"type": "image_url"}])]},
        ),
        (
            "chat",
            {"tools": [{"function": {"name": "f", "parameters": {}}}, {}]},
            {"tools": [{"function": {"name": "f", "description": "T", "parameters": {}}}, {}]},
        ),
        (
            "messages",
            {"system": [part("s")], "messages": [user("a")], "tools": [{"type": "bash"}]},
            {
                "system": [part("T"), part("s")],
                "messages": [user("Ta")],
                "tools": [{"type": "bash"}],
            },
        ),
        (
            "messages",
            {"tools": [{"type": "other", "description": "d"}, {}, {}]},
            {"tools": [{"type": "other", "description": "Td"}, {"description": "T"}, {}]},
        ),
        ("responses", {"instructions": "s", "input": "a"}, {"instructions": "Ts", "input": "Ta"}),
        ("responses", {"input": [user([])]}, {"input": [user([part("T", "input_text")])]}),
        (
            "responses",
            {"input": [{"type": "reasoning"}]},
            {"input": [user("T"), {"type": "reasoning"}]},
        ),
        (
            "ollama-chat",
            {"messages": [user("a", images=["i"])]},
            {"messages": [user("T"), user("a", images=["i"])]},
        ),
        (
            "ollama-chat",
            {"Messages": [{"Role": "user", "Content": "a"}]},
            {"Messages": [{"Role": "user", "Content": "Ta"}]},
        ),
        ("ollama-generate", {"system": "s", "prompt": "a"}, {"system": "Ts", "prompt": "Ta"}),
        ("ollama-generate", {"prompt": "", "keep_alive": 0}, {"prompt": "", "keep_alive": 0}),
    ],
)
def test_whatever_a_template_may_put_first_starts_with_the_tag(api, asked, sent):
    assert tag_prompt(asked, APIS[api], "T")
    assert json.dumps(asked) == json.dumps(sent)  # a template prints keys in their order
