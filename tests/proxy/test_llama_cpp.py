"""The proxy in front of the real llama.cpp, and what the proxy assumes of it."""

import openai
import pytest

from sidelight.engines import ENGINES
from sidelight.lab import LabSettings
from sidelight.proxy import launch
from tests.lab.engines import running
from tests.proxy.mock_upstream import CLIENT, QUICK

pytestmark = [pytest.mark.llama_cpp, pytest.mark.models]

TEXT = "red green blue " * 4
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}
REQUESTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def engine():
    with running(LabSettings(engine="llama-cpp", speculation="lookup")) as server:
        yield server


@pytest.fixture(scope="module")
def front(engine):
    with launch.running(engine.url, *QUICK) as proxy:
        yield proxy


def post(server, path, body):
    return CLIENT.post(server.url + path, json=body, timeout=300)


@pytest.mark.parametrize("path", REQUESTS)
def test_turning_the_cache_off_works_on_every_route_that_is_open(engine, path):
    def cached_tokens(cache_prompt):
        usage = post(engine, path, REQUESTS[path] | {"cache_prompt": cache_prompt}).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"]

    cached_tokens(True)
    assert cached_tokens(True) > 0 == cached_tokens(False)
    assert path not in ENGINES["llama.cpp"].unsafe_paths


def test_the_answer_is_the_same_and_its_counters_are_gone(engine, front):
    def answer(server):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", timeout=300) as client:
            chunks = client.chat.completions.create(
                model="lab",
                messages=CHAT["messages"],
                max_tokens=12,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"cache_prompt": False},
            )
            *_, last = chunks = list(chunks)
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        return (text, last.usage.total_tokens), "timings" in last.model_extra

    (direct, had_counters), (shaped, has_counters) = answer(engine), answer(front)
    assert (shaped, had_counters, has_counters) == (direct, True, False)
    assert "engine=llama-cpp" in front.log()


def test_the_native_route_that_renames_counters_is_closed(engine, front):
    body = {"prompt": TEXT, "n_predict": 1, "response_fields": ["timings/cache_n"]}
    assert "timings/cache_n" in post(engine, "/completions", body).json()
    assert post(front, "/completions", body).status_code == 403
