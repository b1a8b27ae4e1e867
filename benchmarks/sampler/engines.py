"""A real engine with and without the constant-time sampler, as the `openai` client sees it.

    python benchmarks/sampler/engines.py llama-cpp llama-server -m MODEL.gguf -np 1
    python benchmarks/sampler/engines.py vllm vllm serve MODEL

Both servers run at once, and requests take turns, so that a noisy machine slows both alike. A
quantised model's logits in llama.cpp move with the batch, hence its one slot.
"""

import argparse
import json
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import openai
import psutil
from scipy import stats

from sidelight.probes.process import launched

PROMPT = "My favourite colour is"
CHATS = ["Name three rivers.", "Repeat: red green blue red green blue red green", "What is a cat?"]
LISTED = 20
"""The most logprobs that vLLM gives. Each setting keeps only tokens among them."""
SETTINGS = [
    {"temperature": 1.0, "top_p": 0.45, "top_k": 0, "min_p": 0.0},
    {"temperature": 1.5, "top_p": 0.8, "top_k": 12, "min_p": 0.0},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 20, "min_p": 0.1},
]
TIMED = {
    "llama-cpp": {"default chain": {}, "top-k off": {"top_k": 0, "top_p": 0.9, "min_p": 0}},
    "vllm": {"defaults": {}, "top-p 0.9": {"top_p": 0.9}},
}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "bright": {"type": "boolean"}},
    "required": ["colour", "bright"],
    "additionalProperties": False,
}


@dataclass
class Server:
    client: openai.OpenAI
    model: str
    process: psutil.Process

    def complete(self, tokens: int, prompt: str = PROMPT, **settings):
        return self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=tokens, extra_body=settings
        )

    def chat(self, text: str, **settings):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, **{"max_tokens": 24} | settings
        ).choices[0]

    def cpu_s(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)


@contextmanager
def serving(commands: list[list[str]]) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        started = []
        for command in commands:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            line = [*command, "--host", "127.0.0.1", "--port", str(port)]
            process = stack.enter_context(launched("the engine", line, grace_s=10))
            key = os.environ.get("OPENAI_API_KEY", "none")
            client = openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0
            )
            started.append((process, client))
        servers = []
        for process, client in started:
            model = process.wait_for(lambda client=client: model_of(client), 900)
            said = [line for line in process.output().splitlines() if "constant-time" in line]
            print("It says:", said, flush=True)
            servers.append(Server(client, model, psutil.Process(process.pid)))
        yield servers


def model_of(client: openai.OpenAI) -> str | None:
    with suppress(openai.APIError):
        return client.models.list().data[0].id
    time.sleep(1)
    return None


def best_tokens(server: Server) -> dict[str, float]:
    server.complete(1)  # they move with the cache too, and the draws will find the prompt in it
    logprobs = server.complete(1, temperature=0, logprobs=LISTED).choices[0].logprobs
    listed = (
        logprobs.top_logprobs[0]
        if logprobs.top_logprobs
        else {entry["token"]: entry["logprob"] for entry in logprobs.content[0]["top_logprobs"]}
    )
    return dict(sorted(listed.items(), key=lambda item: -item[1]))


def exact(engine: str, logprobs: np.ndarray, temperature, top_p, top_k, min_p) -> np.ndarray:
    """Each listed token's chance, with the steps in the engine's order."""
    early = engine == "vllm"
    weights = np.exp(logprobs / (temperature if early else 1))
    likely = weights >= min_p * weights[0]
    weights = weights * (np.arange(len(weights)) < (top_k or len(weights))) * (likely | (not early))
    total = weights.sum() if top_k else 1
    assert top_k or weights.sum() > top_p, "the nucleus must lie among the listed tokens"
    kept = (np.cumsum(weights) - weights < top_p * total) & likely & (weights > 0)
    chances = np.exp(logprobs / temperature) * kept
    return chances / chances.sum()


def distributions(engine: str, plain: Server, fixed: Server, draws: int, settings: list) -> None:
    """The settings take turns among concurrent requests, so batches are mixed."""
    listed, each = best_tokens(plain), 25 if engine == "vllm" else 1
    gap = max(abs(listed[token] - logprob) for token, logprob in best_tokens(fixed).items())
    print(f"Logprobs differ by at most {gap:.1g}")
    with ThreadPoolExecutor(len(settings)) as pool:
        answers = list(
            pool.map(lambda s: fixed.complete(1, n=each, **s), settings * (draws // each))
        )
    for at, setting in enumerate(settings):
        seen = Counter(c.text for answer in answers[at :: len(settings)] for c in answer.choices)
        chances = exact(engine, np.array(list(listed.values())), **setting)
        counts = np.array([seen[token] for token in listed])[chances > 0]
        fit = stats.chisquare(counts, chances[chances > 0] * counts.sum()).pvalue
        outside = seen.total() - counts.sum()
        drawn = f"{seen.total()} draws, {len(counts)} tokens, {outside} outside"
        print(f"{setting}: {drawn}, p = {fit:.2f}")


def features(plain: Server, fixed: Server, *, with_bias: bool) -> None:
    penalised = {"temperature": 0, "frequency_penalty": 1.5, "presence_penalty": 0.5}
    biased = {"temperature": 0, "logit_bias": {"504": -100, "260": 4}}
    cases = {"greedy": {"temperature": 0}, "with penalties": penalised}
    for name, settings in (cases | ({"with a bias": biased} if with_bias else {})).items():
        pairs = [
            [s.chat(text, **settings).message.content for s in (plain, fixed)] for text in CHATS
        ]
        print(f"The same text, {name}: {sum(a == b for a, b in pairs)} of {len(pairs)}")
    seeded = [fixed.complete(12, seed=seed, top_p=0.9).choices[0].text for seed in (1, 1, 2)]
    print("A seed repeats, and another differs:", seeded[0] == seeded[1] != seeded[2])
    form = {"type": "json_schema", "json_schema": {"name": "colour", "schema": SCHEMA}}
    valid = 0
    for seed in range(6):
        answer = fixed.chat(
            "A colour, in JSON.", response_format=form, top_p=0.9, seed=seed, max_tokens=80
        )
        with suppress(ValueError):
            valid += json.loads(answer.message.content).keys() == SCHEMA["properties"].keys()
    print(f"Valid JSON under a schema: {valid} of 6", flush=True)


def speed(engine: str, servers: list[Server], rounds: int, tokens: int = 16) -> None:
    for name, settings in TIMED[engine].items():
        wall, cpu = np.zeros((2, 2, rounds))
        for turn in range(rounds):
            for which in (0, 1) if turn % 2 else (1, 0):
                server = servers[which]
                began, used = time.perf_counter(), server.cpu_s()
                server.complete(tokens, ignore_eos=True, **settings)
                wall[which, turn] = time.perf_counter() - began
                cpu[which, turn] = server.cpu_s() - used
        rates = tokens / np.median(wall, axis=1)
        print(f"{name}: {rates[0]:.1f} tokens a second without, {rates[1]:.1f} with")
        for clock, (without, fixed) in (("wall", wall), ("CPU", cpu)):
            logs = np.log(without / fixed)
            low, high = np.expm1(stats.t.interval(0.95, rounds - 1, logs.mean(), stats.sem(logs)))
            change = np.expm1(logs.mean())
            print(f"  by {clock} time {change:+.1%} (95%: {low:+.1%} to {high:+.1%})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=600, help="for each setting")
    parser.add_argument("--rounds", type=int, default=100, help="of timed requests")
    parser.add_argument("--drafts", action="store_true", help="leave out what vLLM then refuses")
    parser.add_argument("engine", choices=TIMED)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with_fix = {
        "llama-cpp": [sys.executable, "-m", "sidelight", "preload", "--", *given.command],
        "vllm": [*given.command, "--worker-extension-cls", "sidelight.sampling.vllm.ConstantTime"],
    }
    with serving([given.command, with_fix[given.engine]]) as both:
        features(*both, with_bias=not given.drafts)
        if given.draws:
            usable = [s for s in SETTINGS if not (given.drafts and s["min_p"])]
            distributions(given.engine, *both, given.draws, usable)
        if given.rounds:
            speed(given.engine, both, given.rounds)
