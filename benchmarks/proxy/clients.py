"""The vendors' clients against a real engine, with and without the proxy at its defaults.

    python -m benchmarks.proxy.clients llama-cpp llama-cpp-embeddings ollama [URL] [--only WORD]

A URL is a server of your own that has the model `lab` and takes the key `key-a`. Where the proxy
tags a prompt, the request without it is given the same tag.
"""

import argparse
import json
import os
import socket
from contextlib import nullcontext
from urllib.parse import urlsplit

import anthropic
import httptools
import httpx
import httpx2
import ollama
import openai

from benchmarks.proxy.loopback_rig import Seen
from benchmarks.proxy.real_engines import ENGINES
from sidelight.proxy.launch import running
from sidelight.proxy.policy.isolation.marks import Marks
from sidelight.proxy.policy.rewriting import Policy, Rules, rewrite
from sidelight.proxy.policy.routes import Routes
from sidelight.proxy.policy.tenants import identify

KEY, SECRET = "key-a", "a secret for this benchmark"
TENANT = identify(SECRET.encode(), [(b"api-key", KEY.encode())], None, "")
PROMPT = "What is the weather in Paris?"
ASK = {"model": "lab", "messages": [{"role": "user", "content": PROMPT}]}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOL = {"name": "weather", "description": "Gives the weather."}
FUNCTIONS = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
# Ollama has no tool_choice, so a schema makes this small model write the call.
CALL = {"type": "object", "properties": {"name": {"enum": ["weather"]}, "arguments": CITY}}
CALL["required"] = ["name", "arguments"]


def chat(c, stream, tools):
    ask = ASK | {"temperature": 0, "max_tokens": 48 if tools else 8}
    if tools and c.is_ollama:
        schema = {"type": "json_schema", "json_schema": {"name": "call", "schema": CALL}}
        ask |= {"tools": FUNCTIONS, "response_format": schema}
    elif tools:
        ask |= {"tools": FUNCTIONS, "tool_choice": "required"}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in c.openai.chat.completions.create(**ask, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
    answer = (
        state.current_completion_snapshot if stream else c.openai.chat.completions.create(**ask)
    )
    (choice,) = answer.choices
    calls = [(t.function.name, t.function.arguments) for t in choice.message.tool_calls or []]
    return choice.message.content, calls, choice.finish_reason, answer.usage.total_tokens


def completions(c, stream, _):
    ask = {"model": "lab", "prompt": PROMPT, "temperature": 0, "max_tokens": 8, "stream": stream}
    answer = c.openai.completions.create(**ask)
    choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    return "".join(choice.text for choice in choices), [], choices[-1].finish_reason


def responses(c, stream, tools):
    ask = {
        "model": "lab",
        "input": PROMPT,
        "temperature": 0,
        "max_output_tokens": 48 if tools else 8,
    }
    if tools:
        ask["tools"] = [{"type": "function", **TOOL, "parameters": CITY}]
        schema = {"format": {"type": "json_schema", "name": "call", "schema": CALL}}
        ask |= {"text": schema} if c.is_ollama else {"tool_choice": "required"}
    answer, deltas = c.openai.responses.create(**ask, stream=stream), ""
    if stream:
        *events, last = answer
        answer, deltas = last.response, "".join(getattr(event, "delta", "") for event in events)
    calls = [(item.name, item.arguments) for item in answer.output if item.type == "function_call"]
    return answer.output_text, calls, deltas, answer.status, answer.usage.total_tokens


def messages(c, stream, tools):
    ask = ASK | {"max_tokens": 48 if tools else 8, "extra_body": {"temperature": 0}}
    if tools:
        ask |= {"tools": [TOOL | {"input_schema": CITY}], "tool_choice": {"type": "any"}}
    if stream:
        with c.anthropic.messages.stream(**ask) as events:
            answer = events.get_final_message()
    else:
        answer = c.anthropic.messages.create(**ask)
    text = "".join(block.text for block in answer.content if block.type == "text")
    calls = [(block.name, block.input) for block in answer.content if block.type == "tool_use"]
    read = answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0)
    return text, calls, answer.stop_reason, read, answer.usage.output_tokens


def ollama_chat(c, stream, tools):
    more = {"tools": FUNCTIONS, "format": CALL} if tools else {}
    options = {"temperature": 0, "num_predict": 48 if tools else 8}
    answer = c.ollama.chat(**ASK, **more, options=options, stream=stream)
    parts = list(answer) if stream else [answer]
    calls = [call.function for part in parts for call in part.message.tool_calls or []]
    totals = [parts[-1][name] for name in ("done_reason", "prompt_eval_count", "eval_count")]
    return "".join(part.message.content for part in parts), calls, totals


def ollama_generate(c, stream, _):
    options = {"temperature": 0, "num_predict": 8}
    answer = c.ollama.generate("lab", PROMPT, options=options, stream=stream)
    parts = list(answer) if stream else [answer]
    return "".join(part.response for part in parts), [], parts[-1].context


GENERATING = {
    chat: 2,
    completions: 1,
    responses: 2,
    messages: 2,
    ollama_chat: 2,
    ollama_generate: 1,
}
CASES = {
    f"{case.__name__}{', streamed' * stream}{', tools' * tools}": (case, stream, tools)
    for case, ways in GENERATING.items()
    for tools in (False, True)[:ways]
    for stream in (False, True)
} | {
    "embeddings": (lambda c: c.openai.embeddings.create(model="lab", input=PROMPT).data,),
    "ollama_embeddings": (lambda c: c.ollama.embed("lab", PROMPT).embeddings,),
    "ollama_list": (lambda c: c.ollama.list().models,),
    "models": (lambda c: [model.id for model in c.openai.models.list()],),
    "count_tokens": (lambda c: c.anthropic.messages.count_tokens(**ASK).input_tokens,),
}


class Clients:
    def __init__(self, url, is_ollama, tagged=False):
        self.url, self.is_ollama, self.tagged, self.last = url, is_ollama, tagged, None
        options = {"event_hooks": {"request": [self.sending]}, "trust_env": False, "timeout": 600}
        own = {"http_client": httpx2.Client(**options), "max_retries": 0}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, **own)
        self.anthropic = anthropic.Anthropic(base_url=url, auth_token=KEY, **own)
        self.ollama = ollama.Client(url, headers={"authorization": f"Bearer {KEY}"}, **options)

    def sending(self, request):
        self.last, route = request, Routes("", ()).find(request.method, request.url.path)
        if self.tagged and route.generates:
            content = bytes(rewrite(request.content, Rules(Policy(), route, TENANT)).body)
            library = httpx if isinstance(request, httpx.Request) else httpx2
            request.stream = library.ByteStream(content)
            request.headers["content-length"] = str(len(content))

    def result(self, case, *arguments):
        try:
            return case(self, *arguments)
        except (openai.APIStatusError, anthropic.APIStatusError, ollama.ResponseError) as error:
            return f"HTTP {error.status_code}"

    def frame_sizes(self):
        """The last request again, with its chunks read off the socket."""
        seen, body = Seen(), self.last.content
        head = f"POST {self.last.url.path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {KEY}\r\n"
        parser = httptools.HttpResponseParser(seen)
        with socket.create_connection(("127.0.0.1", urlsplit(self.url).port)) as sock:
            sock.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            while not seen.whole and (data := sock.recv(2**16)):
                parser.feed_data(data)
        lines = b"".join(frame for _, frame in seen.chunks).splitlines()
        assert "/api/" not in self.last.url.path or all(map(json.loads, lines))
        return sorted({len(frame) for _, frame in seen.chunks})


def compare(url, is_ollama, only):
    with running(url) as proxy:
        direct, tagged = Clients(url, is_ollama), Clients(url, is_ollama, tagged=True)
        through = Clients(proxy.url, is_ollama)
        for name, case in CASES.items():
            if only not in name or (name.startswith("ollama") and not is_ollama):
                continue
            got, wanted, verdict = through.result(*case), direct.result(*case), "same"
            if got != wanted:
                wanted, verdict = tagged.result(*case), "same as with the tag"
            # The proxy takes the tenant's code off the name of a tool that had to be called.
            if repr(got) != repr(wanted).replace(Marks.of(TENANT.salt).name_prefix, ""):
                verdict = f"DIFFERENT: {got} against {wanted}"
            elif isinstance(got, str):
                verdict += f" ({got})"
            elif case[1:] == (True, False):
                verdict += f"; frames of {through.frame_sizes()}"
            elif case[2:] == (True,):
                verdict += f"; {len(got[1])} calls"
            print(f"  {name}: {verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    os.environ["SIDELIGHT_PROXY_SECRET"] = SECRET
    for name in options.engines:
        print(name, flush=True)
        with ENGINES[name]() if name in ENGINES else nullcontext(name) as url:
            compare(url, name == "ollama", "embed" if "embed" in name else options.only)
