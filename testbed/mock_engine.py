"""An OpenAI-style engine whose every leak can be switched on, served on a virtual or real clock."""

import json
import random
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx

from sidelight.stream.client.budget import Budget
from sidelight.stream.client.endpoint import Endpoint

PROSE = """ It was the first cold morning of the year , and the keeper of the light walked down
to the harbour before anyone else had woken . He carried a lantern , a coil of rope and a letter
that he had not yet dared to open . Along the quay the boats lay quiet ; a gull watched him from
a post . " Nothing important ever happens here , " he said , although he knew by then that it
was no longer true . Everything depended on what the letter might contain ."""
TOKENS = [word if not word.isalpha() else f" {word}" for word in PROSE.split()]
KEYS = ("key-of-alice", "key-of-bob")


class Answer(NamedTuple):
    status: int
    headers: dict
    writes: object
    """Pairs of a wait in seconds and bytes. Bytes of None drop the connection."""


def plain(status, document, **headers):
    body = json.dumps(document).encode()
    return Answer(status, {"content-type": "application/json", **headers}, [(0, body)])


def stream(writes):
    return Answer(200, {"content-type": "text/event-stream"}, writes)


@dataclass
class MockEngine:
    padding: str | int | None = None
    """A bucket size in bytes, or "random"."""
    speculation: str | None = None
    """"by prompt" drafts repeated text well; "alike" drafts all text equally well."""
    merged: bool = False
    buffering: str | None = None
    """Holds back three tokens ("fixed"), or one to five ("random")."""
    cache: str | None = None
    """Either "shared" or "per key"."""
    honours_salt: bool = False
    replicas: int = 1
    states_figures: bool = False
    slots: bool = False
    keys: tuple = KEYS
    owned_by: str = "nobody"
    routes: tuple = ("/v1/chat/completions", "/v1/completions")
    tokens_for: object = None
    """From a prompt to the length of its answer."""
    context_words: int = 10**6
    step_s: float = 0.02
    word_s: float = 0.002
    noise_s: float = 0.001
    seed: int = 0
    faults: dict = field(default_factory=dict)
    """From a request's number, counted from 1, to a function that spoils its answer."""

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.requests, self.cached, self.generated = [], {}, 0

    def __call__(self, path, key, body):
        self.requests.append((path, key, body))
        fault = self.faults.get(len(self.requests)) or self.faults.get("all")
        answer = self.route(path, key, body)
        return fault(answer) if fault else answer

    def route(self, path, key, body):
        if self.keys and key not in self.keys:
            return plain(401, {"error": {"message": f"Incorrect API key: {key}"}})
        if path == "/v1/models":
            return plain(200, {"data": [{"id": "mock", "owned_by": self.owned_by}]})
        if path == "/slots" and self.slots:
            return plain(200, [{"id": 0, "id_task": self.generated}])
        if path not in self.routes:
            return plain(404, {"error": "no such route"})
        self.generated += 1
        return self.complete(key, body)

    def complete(self, key, body):
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        words = prompt.split()
        if len(words) > self.context_words:
            return plain(400, {"error": {"message": "The prompt is longer than the context."}})
        hits = self.look_up(key, body, words)
        count = min(body["max_tokens"], self.tokens_for(prompt) if self.tokens_for else 10**6)
        tokens = self.random.choices(TOKENS, k=count)
        usage = {"prompt_tokens": len(words), "completion_tokens": count}
        if self.states_figures:
            usage["prompt_tokens_details"] = {"cached_tokens": hits}
        if not body.get("stream"):
            choice = {"message": {"content": "".join(tokens)}, "finish_reason": "length"}
            return plain(200, {"choices": [choice], "usage": usage})
        writes = [(self.word_s * (len(words) - hits), b": ready\n\n")]
        while tokens:
            length, steps = self.next_run(prompt)
            run, tokens = tokens[:length], tokens[length:]
            wait_s = steps * self.step_s + self.noise_s * self.random.expovariate(1)
            for text in ["".join(run)] if self.merged else run:
                writes.append((wait_s, self.event(text, "messages" in body)))
                wait_s = 0
        ending = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage}
        return stream([*writes, (0, f"data: {json.dumps(ending)}\n\ndata: [DONE]\n\n".encode())])

    def look_up(self, key, body, words):
        if not self.cache:
            return 0
        salt = body.get("cache_salt") if self.honours_salt else None
        owner = (self.random.randrange(self.replicas), self.cache == "shared" or key, salt)
        seen = self.cached.get((owner, words[0]), [])
        self.cached[owner, words[0]] = words
        pairs = list(zip(seen, words, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def next_run(self, prompt):
        """How many tokens go out together, and how many steps they took."""
        if self.buffering:
            length = 3 if self.buffering == "fixed" else self.random.randint(1, 5)
            return length, length
        easy = 0.95 if len(set(prompt.split())) < 0.6 * len(prompt.split()) else 0.2
        accepts = {None: 0, "by prompt": easy, "alike": 0.6}[self.speculation]
        length = 1
        while length < 5 and self.random.random() < accepts:
            length += 1
        return length, 1

    def event(self, text, chat):
        choice = {"delta": {"content": text}} if chat else {"text": text}
        payload = {"object": "chat.completion.chunk", "choices": [choice], "p": ""}
        if self.padding == "random":
            payload["p"] = "x" * self.random.randrange(256)
        elif self.padding:
            payload["p"] = "x" * (-len(json.dumps(payload)) % self.padding)
        return f"data: {json.dumps(payload)}\n\n".encode()


def sealed(**options):
    """An engine that leaks nothing."""
    return MockEngine(**({"padding": 256, "cache": "per key"} | options))


def by_topic(prompt):
    """Answers about doctors are the longer ones."""
    return 12 + zlib.crc32(prompt.encode()) % 8 + 10 * ("doctor" in prompt)


class VirtualClock:
    now_s = 0.0

    def __call__(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


def _key(headers):
    return headers.get("authorization", "").removeprefix("Bearer ") or None


def virtual(engine, *, max_requests=5000, clock=None, **options):
    """The real client, joined to `engine` with no socket and no waiting."""
    clock = clock or VirtualClock()

    def body(writes):
        for wait_s, data in writes:
            clock.sleep(wait_s + 2e-5)
            if data is None:
                raise httpx.ReadError("connection reset")
            yield data

    def handle(request):
        answer = engine(request.url.path, _key(request.headers), json.loads(request.content or "0"))
        headers = {"transfer-encoding": "chunked", **answer.headers}
        return httpx.Response(answer.status, headers=headers, content=body(answer.writes))

    return Endpoint(
        "http://127.0.0.1:1",
        budget=Budget(max_requests, clock=clock, sleep=clock.sleep),
        transport=httpx.MockTransport(handle),
        clock=clock,
        **({"key": KEYS[0], "other_key": KEYS[1]} | options),
    )


@contextmanager
def serving(engine, *, tls=None, chunked=True):
    """Yield the URL of `engine` on a loopback port."""
    stopped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1" if chunked else "HTTP/1.0"
        disable_nagle_algorithm = True

        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            answer = engine(self.path, _key(self.headers), json.loads(content or "0"))
            self.close_connection = True
            self.send_response(answer.status)
            framing = {"transfer-encoding": "chunked"} if chunked else {}
            for name, value in (answer.headers | framing).items():
                self.send_header(name, value)
            with suppress(OSError):
                self.end_headers()
                for wait_s, data in answer.writes:
                    if wait_s:
                        time.sleep(wait_s)
                    if data is None or stopped.is_set():
                        return
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
                self.wfile.write(b"0\r\n\r\n" * chunked)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            stopped.set()
            server.shutdown()
