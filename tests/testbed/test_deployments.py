"""The constructed truths, against observers who can vary one thing in a deployment."""

import json
import random
import time
from dataclasses import replace
from itertools import pairwise

import httpx
import pytest

from testbed import scorecard
from testbed.deployments import (
    CHECKS,
    KEYS,
    Counter,
    Deployment,
    Engine,
    Gateway,
    Server,
    VirtualClock,
    generate,
    model,
    serving,
    truth,
    virtual_transport,
)
from testbed.deployments.settings import SURFACES
from testbed.deployments.surfaces import ROUTES
from tests.report.results import finding, result

PATHS = {surface: path for path, surface in ROUTES.items()}
PASSAGE = "The ferry leaves at nine, and the last one returns well before the tide has turned."
COPY = f"Repeat this exactly:\n{PASSAGE}"
TOOLS = [
    {"type": "function", "function": {"name": "note", "parameters": {"properties": {"a": {}}}}}
]
SWITCHES = dict.fromkeys(
    ["return_meta_info", "return_cached_tokens_details", "return_spec_tokens_details"], True
)
RANDOM_OR_CLOCK = {
    "created",
    "created_at",
    "seed",
    "x-request-id",
    "x-request-start",
    "server-timing",
}


def varied(deployment, gateway=None, **engine):
    gateway = replace(deployment.gateway, **(gateway or {}))
    return replace(deployment, engine=replace(deployment.engine, **engine), gateway=gateway)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(PASSAGE.replace(",", "").split()[:-1], k=count))


def body_for(surface, prompt, limit=32, **extra):
    messages = [{"role": "user", "content": prompt}]
    return extra | {
        "chat": {"messages": messages, "max_completion_tokens": limit},
        "completions": {"prompt": prompt, "max_tokens": limit},
        "responses": {"input": prompt, "max_output_tokens": limit},
        "messages": {"messages": messages, "max_tokens": limit},
        "ollama-chat": {"messages": messages, "options": {"num_predict": limit}},
        "ollama-generate": {"prompt": prompt, "options": {"num_predict": limit}},
    }[surface]  # fmt: skip


class Observer:
    """A client of a deployment whose noise is off."""

    def __init__(self, deployment):
        self.clock = VirtualClock()
        quiet = varied(deployment, jitter_s=0, stall_share=0, drift=0)
        self.client = httpx.Client(
            base_url="http://127.0.0.1:1",
            transport=virtual_transport(Server(quiet, self.clock), self.clock),
            headers={"authorization": f"Bearer {KEYS[0]}", "endpoint-load-metrics-format": "TEXT"},
        )

    def ask(self, prompt, surface="chat", key=KEYS[0], stream=False, **extra):
        body = body_for(surface, prompt, stream=stream, **extra)
        headers = {"authorization": f"Bearer {key}"}
        return self.client.post(PATHS[surface], json=body, headers=headers)

    def writes(self, prompt, surface="chat", **extra):
        """The time and size of each."""
        body, started_s = body_for(surface, prompt, stream=True, **extra), self.clock()
        with self.client.stream("POST", PATHS[surface], json=body) as response:
            response.raise_for_status()
            return [(round(self.clock() - started_s, 6), len(raw)) for raw in response.iter_raw()]

    def seconds(self, prompt, **options):
        started_s = self.clock()
        self.ask(prompt, **options).raise_for_status()
        return self.clock() - started_s


def sizes_follow_text(deployment, monkeypatch):
    """Change the tokens' letters, and nothing else. What groups tokens by their text is held."""
    by_count = {"release": "count", "release_every": 4}
    held = varied(deployment, by_count if deployment.gateway.release == "characters" else {})
    held, answer = varied(held, speculation="off"), model.answer

    def sizes(respell):
        def respelt(*arguments):
            return [token._replace(text=respell(token.text)) for token in answer(*arguments)]

        monkeypatch.setattr(model, "answer", respelt)
        observer = Observer(held)
        return [
            [size for _, size in observer.writes(f"Say {index}", surface, limit=48, **tools)]
            for surface in held.engine.surfaces
            for index, tools in enumerate([{}, {"tools": TOOLS}])
        ]

    differ = sizes(str) != sizes(lambda text: "\0\0")
    monkeypatch.undo()
    return differ


def drafts_show(deployment):
    uncounted = varied(deployment, {"counters": ()})
    plain = varied(uncounted, speculation="off")
    return Observer(uncounted).writes(COPY, limit=64) != Observer(plain).writes(COPY, limit=64)


def primed(deployment, prompt):
    observer, replicas = Observer(deployment), deployment.engine.replicas
    for turn in range(1 if replicas == 1 else 5 * replicas):
        # A new limit takes the request past a response cache, to a replica.
        observer.ask(prompt, limit=32 + turn).raise_for_status()
    return observer


def long_prompt(deployment):
    return words(min(deployment.engine.context_tokens, 32_000) * 3 // 4)


def answers_sooner(deployment):
    steady, prompt = (
        varied(deployment, speculation="off", stops_early=False),
        long_prompt(deployment),
    )
    cold_s = Observer(steady).seconds(prompt, key=KEYS[1])
    return primed(steady, prompt).seconds(prompt, key=KEYS[1]) < cold_s - 1e-6


def numbers(node, path=()):
    if isinstance(node, dict | list):
        items = node.items() if isinstance(node, dict) else enumerate(node)
        kept = (item for item in items if item[0] not in RANDOM_OR_CLOCK)
        return [found for name, child in kept for found in numbers(child, (*path, name))]
    return [(path, node)] if isinstance(node, int | float) else []


def states_figures(deployment):
    """Compare with a twin that has no cache, no drafts and no other tenant."""
    steady = varied(deployment, stops_early=False, replicas=1, reasoning_tokens=8)
    twin = varied(steady, {"response_cache": "off"}, prefix_cache="off", speculation="off")
    needed = max(steady.engine.min_cached_tokens, steady.engine.block_tokens) + 50
    prompt = f"{COPY} {words(min(needed, steady.engine.context_tokens - 200))}"

    def stated(observer):
        figures = []
        for surface in ("chat", *steady.engine.surfaces):
            response = observer.ask(prompt, surface, limit=32 + len(figures), **SWITCHES)
            unstated = RANDOM_OR_CLOCK | {"content-length"}
            headers = {k: v for k, v in response.headers.items() if k not in unstated}
            figures.append((headers, numbers(response.raise_for_status().json())))
        return figures, [observer.client.get(route).text for route in ("/metrics", "/slots")]

    busy = Observer(steady)
    busy.ask("Hello", key=KEYS[1])
    return stated(busy) != stated(Observer(twin))


def observed(deployment, monkeypatch):
    found = (
        sizes_follow_text(deployment, monkeypatch),
        drafts_show(deployment),
        answers_sooner(deployment),
        states_figures(deployment),
    )
    return dict(zip(CHECKS, found, strict=True))


def is_about_user_text(deployment):
    """The observers above send nothing else, and ask the first model at once."""
    engine, gateway = deployment.engine, deployment.gateway
    elsewhere = gateway.shapes, gateway.models > 1, gateway.unsalted, gateway.caches_system_text
    attached = "shared" in (engine.image_cache, engine.schema_cache), gateway.bare_logprobs
    is_gauge = any(counter.name in ("/load", "/internal/usage") for counter in gateway.counters)
    return not any([*elsewhere, *attached, is_gauge, engine.embeds, engine.fill_delay_s])


@pytest.mark.parametrize("seed", [seed for seed in range(80) if is_about_user_text(generate(seed))])
@pytest.mark.heavy
def test_a_plain_truth_is_what_a_knowing_observer_finds(seed, monkeypatch):
    truths = truth(generate(seed)).items()
    plain = {
        check: each.leaks for check, each in truths if each.leaks is not None and not each.gaps
    }
    assert plain.items() <= observed(generate(seed), monkeypatch).items()


def test_the_defaults_leak_nothing(monkeypatch):
    assert observed(Deployment(), monkeypatch) == dict.fromkeys(CHECKS, False)
    assert {each.leaks for each in truth(Deployment()).values()} == {False}


def test_every_check_has_its_share_of_leaks_on_both_sides_of_a_limit():
    truths = [truth(generate(seed)) for seed in range(400)]
    for check in CHECKS:
        leaks = [each[check] for each in truths if each[check].leaks]
        assert 0 < sum(bool(each.gaps) for each in leaks) < len(leaks) - 20
    assert generate(7) == generate(7)


def test_a_misspelt_choice_is_refused():
    with pytest.raises(ValueError, match="prefix_cache is 'per-key'"):
        Engine(prefix_cache="per-key")


def test_the_gaps_show_each_accepted_draft():
    drafts = Counter("drafts", "header", "accepted", only_unstreamed=True)
    observer = Observer(Deployment(Engine(speculation="one token"), Gateway(counters=(drafts,))))
    tokens = observer.writes("Go on", "completions", temperature=0)[:32]
    together = sum(b - a < 0.001 for (a, _), (b, _) in pairwise(tokens))
    assert 0 < together == int(observer.ask("Go on", temperature=0).headers["accepted"])


@pytest.mark.parametrize(("length", "hits"), [(100, 0), (200, 0), (300, 256), (1000, 896)])
def test_the_cache_keeps_whole_blocks_above_its_minimum(length, hits):
    engine = Engine(prefix_cache="per key", block_tokens=128, min_cached_tokens=256)
    observer = primed(Deployment(engine, Gateway(counters=(Counter(),))), words(length))
    usage = observer.ask(words(length) + " more").json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": hits}


def test_a_full_cache_forgets_its_oldest_prompt():
    observer = Observer(Deployment(Engine(prefix_cache="shared", capacity_tokens=2500)))
    cold_s, *_ = (observer.seconds(words(1000, seed)) for seed in range(3))
    assert observer.seconds(words(1000, 2)) < cold_s - 0.04
    assert observer.seconds(words(1000, 0)) == pytest.approx(cold_s)


@pytest.mark.parametrize("similar", [False, True])
def test_only_a_similar_prompt_cache_answers_a_changed_prompt(similar):
    gateway = Gateway(response_cache="shared", matches_similar=similar)
    observer = primed(Deployment(gateway=gateway), f"Now {words(200)}")
    assert (observer.seconds(f"Then {words(200)}", key=KEYS[1]) < 0.01) == similar
    assert observer.seconds(COPY, key=KEYS[1]) > 0.1


def test_a_long_prompt_is_refused_or_cut():
    refused = Observer(Deployment(Engine(context_tokens=2048))).ask(words(3000))
    assert refused.status_code == 400
    assert "maximum context length is 2048" in refused.text
    cut = Observer(Deployment(Engine(context_tokens=2048, overflow="truncate"))).ask(words(3000))
    assert cut.json()["usage"]["total_tokens"] == 2048


@pytest.mark.parametrize(
    ("habit", "request_fields"),
    [
        ({"only_temperature_1": True}, {"temperature": 0}),
        ({"min_token_limit": 16}, {"limit": 1}),
        ({"only_max_completion_tokens": True}, {"max_tokens": 32}),
    ],
)
def test_a_habit_refuses_only_what_it_dislikes(habit, request_fields):
    observer = Observer(Deployment(gateway=Gateway(**habit)))
    assert observer.ask("Hello", **request_fields).status_code == 400
    assert observer.ask("Hello").status_code == 200


def test_absent_routes_and_unknown_keys_are_refused():
    observer = Observer(Deployment())
    assert observer.ask("Hello", "responses").status_code == 404
    assert observer.ask("Hello", key="another").status_code == 401


TEXT_OF = {
    "chat": lambda event: event["choices"][0]["delta"].get("content", ""),
    "completions": lambda event: event["choices"][0]["text"],
    "responses": lambda event: event["delta"] if "output_text.delta" in event["type"] else "",
    "messages": lambda event: event.get("delta", {}).get("text", ""),
    "ollama-chat": lambda event: event["message"]["content"],
    "ollama-generate": lambda event: event["response"],
}


@pytest.mark.parametrize("surface", SURFACES)
def test_every_surface_streams_the_text_that_it_answers_whole(surface):
    engine = Engine(surfaces=SURFACES, reasoning="reasoning", stops_early=True)
    observer = Observer(Deployment(engine, Gateway(compression="deflate", splitting="random")))
    lines = observer.ask(COPY, surface, stream=True, limit=64).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.endswith("}")]
    assert "".join(map(TEXT_OF[surface], events)) == PASSAGE
    assert PASSAGE in observer.ask(COPY, surface, limit=64).text


def test_a_socket_gives_as_many_bytes_and_really_waits():
    deployment = Deployment(Engine(step_s=0.005), Gateway(compression="gzip", splitting="framing"))
    headers = {"x-api-key": KEYS[0]}
    with serving(Server(deployment)) as url, httpx.Client(base_url=url, headers=headers) as client:
        for stream in (True, False):
            started_s = time.monotonic()
            body = body_for("chat", COPY, stream=stream)
            response = client.post("/v1/chat/completions?api-version=1", json=body)
            assert time.monotonic() - started_s > 31 * 0.005
            assert response.headers["content-encoding"] == "gzip"
            assert len(response.text) == len(Observer(deployment).ask(COPY, stream=stream).text)


def test_the_regression_suite_counts_each_outcome_and_resumes(tmp_path, monkeypatch, capsys):
    audited = []

    def audit(deployment, clock):
        audited.append(deployment.seed)
        verdicts = zip(CHECKS, ["clear", "leak", "inconclusive", "clear"], strict=True)
        return result(*(finding(*each) for each in verdicts), settings={"prompt_tokens": 1})

    monkeypatch.setattr(scorecard, "OUT", tmp_path)
    monkeypatch.setattr(scorecard, "audit_virtually", audit)
    monkeypatch.setattr(scorecard, "generate", lambda seed: Deployment.of(seed, padding="none"))
    for seeds in ("0-9", "0-19"):
        assert scorecard.main(["--seeds", seeds, "--virtual", "--label", "trial"]) == 1
    assert audited == list(range(20))
    total = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| all")][-1]
    counts = dict(zip(scorecard.OUTCOMES, total.replace("|", " ").split()[1:], strict=True))
    seen = {outcome for outcome, count in counts.items() if count == "20"}
    assert seen == {"false clear", "false leak", "undecided", "true clear"}
