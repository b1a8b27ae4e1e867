"""A running deployment: a callable from a request to an answer with timed writes."""

import collections
import random
import threading
import zlib
from collections.abc import Callable
from typing import NamedTuple

from testbed.deployments import counters, model, timing
from testbed.deployments.caches import PrefixCache, ResponseCache
from testbed.deployments.messages import Answer, Ask, Refusal, Request, read_ask, too_long, whole
from testbed.deployments.settings import Deployment, Engine
from testbed.deployments.surfaces import MODEL, ROUTES, SHAPES, Document
from testbed.deployments.wire import Wire

KEYS = ("sk-simulated-first-tenant", "sk-simulated-other-tenant")
_EPOCH_S = 1_790_000_000
_REPLAY_S = 0.002


def sticky_replica(engine: Engine, key: str) -> int:
    return zlib.crc32(key.encode()) % engine.replicas


class _Work(NamedTuple):
    tokens: list[model.Token]
    first_s: float
    releases: list[timing.Release]
    cached_tokens: int
    accepted_drafts: int


class Server:
    def __init__(self, deployment: Deployment, clock: Callable[[], float]) -> None:
        self._deployment, self._clock = deployment, clock
        self._engine, self._gateway = deployment.engine, deployment.gateway
        self._rng = random.Random(deployment.seed)
        self._lock = threading.Lock()
        self._replicas = [PrefixCache(self._engine) for _ in range(self._engine.replicas)]
        self._responses = ResponseCache(self._gateway.matches_similar)
        self._turn = 0
        self._drained_s = 0.0
        self._totals: collections.Counter[str] = collections.Counter()
        self._spent = {key: collections.Counter() for key in KEYS}

    def __call__(self, request: Request) -> Answer:
        try:
            with self._lock:
                return self._route(request)
        except Refusal as refusal:
            ollama = request.path.startswith("/api/")
            error = refusal.error["message"] if ollama else refusal.error
            return whole({"error": error}, refusal.status)

    def _route(self, request: Request) -> Answer:
        headers = request.headers
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        key = bearer or headers.get("x-api-key") or headers.get("api-key")
        if key not in KEYS:
            raise Refusal(401, "The API key is not valid.", code="invalid_api_key")
        surface = ROUTES.get(request.path)
        if request.method == "POST" and surface in self._engine.surfaces:
            ask = read_ask(surface, request.body, self._engine, self._gateway)
            delay_s, answer = self._limited_s(), self._complete(request, key, ask)
            return answer._replace(wait_s=answer.wait_s + delay_s)
        if request.method == "GET" and request.path in (pages := self._pages()):
            return whole(pages[request.path])
        raise Refusal(405 if surface in self._engine.surfaces else 404, "No such route.")

    def _limited_s(self) -> float:
        now_s, interval_s = self._clock(), self._gateway.limit_interval_s
        behind_s = max(0.0, self._drained_s - now_s)
        self._drained_s = now_s + behind_s + interval_s
        return max(0.0, behind_s - self._gateway.limit_burst * interval_s)

    def _pages(self) -> dict[str, object]:
        listed = {"id": MODEL, "object": "model", "created": _EPOCH_S, "owned_by": "organization"}
        pages = {"/v1/models": {"object": "list", "data": [listed]}, "/health": {"status": "ok"}}
        if "ollama-chat" in self._engine.surfaces:
            pages["/api/tags"] = {"models": [{"name": MODEL, "model": MODEL}]}
        return pages | {
            counter.name: counters.status_page(counter, self._totals[counter.states])
            for counter in self._gateway.counters
            if counter.place == "route"
        }

    def _complete(self, request: Request, key: str, ask: Ask) -> Answer:
        ask, prompt_tokens = self._fitted(ask)
        work = self._through_response_cache(key, ask, prompt_tokens)
        figures = {"cache hits": work.cached_tokens, "drafts": work.accepted_drafts}
        self._totals.update(figures, activity=prompt_tokens)
        figures["activity"] = self._totals["activity"]
        headers, fields = self._decoys(key, prompt_tokens + len(work.tokens))
        for counter in self._gateway.counters:
            value = figures[counter.states]
            if counter.place == "header" and counters.applies(counter, ask, request.headers):
                headers[counter.name] = counters.header_value(counter, value)
            if counter.place == "body" and counters.applies(counter, ask, request.headers):
                fields.append(counters.body_field(counter, value, ask, self._engine, prompt_tokens))

        def state(document: Document) -> Document:
            for path, value in fields:
                counters.put(document, path, value)
            return document

        name, created = f"{self._rng.getrandbits(96):024x}", _EPOCH_S + self._clock()
        shape = SHAPES[ask.surface](
            self._engine, ask, name, created, prompt_tokens, work.tokens, state
        )
        offered = request.headers.get("accept-encoding", "")
        wire = Wire(self._gateway, shape, offered, random.Random(self._rng.random()))
        headers |= wire.headers
        if not ask.streamed:
            body = wire.whole()
            headers |= {"content-type": "application/json", "content-length": str(len(body))}
            return Answer(200, headers, [(0, body)], work.first_s + work.releases[-1][0])
        headers |= {"content-type": shape.content_type, "transfer-encoding": "chunked"}
        silent_s = 0 if self._engine.opens_early else work.first_s
        return Answer(200, headers, wire.stream(work.first_s - silent_s, work.releases), silent_s)

    def _fitted(self, ask: Ask) -> tuple[Ask, int]:
        """The request as it fits the context, and its prompt's length in tokens."""
        tokens, most = model.tokenize(ask.prompt), self._engine.context_tokens
        if len(tokens) + ask.limit <= most:
            return ask, len(tokens)
        if self._engine.overflow != "truncate":
            raise too_long(self._engine, len(tokens), ask.limit)
        limit = min(ask.limit, most // 2)
        kept = tokens[limit - most :]
        return ask._replace(prompt="".join(kept), limit=limit), len(kept)

    def _through_response_cache(self, key: str, ask: Ask, prompt_tokens: int) -> _Work:
        sharing = self._gateway.response_cache
        if sharing == "off":
            return self._generate(key, ask, prompt_tokens)
        scope = (sharing == "shared" or key, ask.surface, ask.limit, ask.temperature, ask.argument)
        sketch = self._responses.sketch(ask.prompt)
        if tokens := self._responses.find(scope, sketch):
            replay = [(0.0, [token]) for token in tokens]
            return _Work(tokens, _REPLAY_S + self._noise_s(), replay, prompt_tokens, 0)
        work = self._generate(key, ask, prompt_tokens)
        self._responses.keep(scope, sketch, work.tokens)
        return work

    def _generate(self, key: str, ask: Ask, prompt_tokens: int) -> _Work:
        engine = self._engine
        cached = self._cached_tokens(key, ask, prompt_tokens)
        seed = zlib.crc32(ask.prompt.encode(errors="replace"), self._deployment.seed)
        sampler = random.Random(self._rng.random() if ask.temperature else seed)
        thinks = engine.reasoning != "off" and ask.surface != "completions"
        tokens = model.answer(engine, ask.prompt, ask.limit, ask.argument, thinks, sampler)
        steps = model.steps(engine, tokens, seed)
        first_s = timing.first_token_s(self._deployment, prompt_tokens - cached) + self._noise_s()
        releases = list(timing.releases(self._deployment, steps, self._noise_s))
        return _Work(tokens, first_s, releases, cached, len(tokens) - len(steps))

    def _cached_tokens(self, key: str, ask: Ask, prompt_tokens: int) -> int:
        engine = self._engine
        if engine.prefix_cache == "off":
            return 0
        self._turn += 1
        replica = {
            "round-robin": self._turn % engine.replicas,
            "random": self._rng.randrange(engine.replicas),
            "sticky": sticky_replica(engine, key),
        }[engine.balancing]
        salt = key if self._gateway.salts_by_key else ask.body.get("cache_salt")
        owner = repr((engine.prefix_cache == "shared" or key, engine.honours_salt and salt))
        return self._replicas[replica].admit(owner, ask.prompt, prompt_tokens)

    def _decoys(self, key: str, tokens: int) -> tuple[dict[str, str], list[tuple[str, int]]]:
        if not self._gateway.decoys:
            return {}, []
        spent = self._spent[key]
        spent.update(requests=1, tokens=tokens)
        headers = {
            "x-request-id": str(self._rng.getrandbits(48)),
            "x-request-start": str(int(1000 * (_EPOCH_S + self._clock()))),
            "x-ratelimit-limit-requests": "100000",
            "x-ratelimit-remaining-requests": str(100_000 - spent["requests"]),
            "x-ratelimit-remaining-tokens": str(10**9 - spent["tokens"]),
        }
        return headers, [("x_gateway.seed", self._rng.getrandbits(31))]

    def _noise_s(self) -> float:
        return timing.noise_s(self._engine, self._clock(), self._rng)
