"""Finds out whether a prompt fits the context, where the route that it came on would cut it.

Ollama's OpenAI-style and Anthropic-style routes cut the start off a prompt that is too long, tag
and all, and take no field that forbids it. Its own routes do take one. So if the upstream has those
routes, the proxy first asks them for one token, and the real request then finds its prompt cached.
"""

import asyncio
import hashlib
import re
import time
from collections import OrderedDict
from contextlib import closing
from typing import NamedTuple

from sidelight.protocols.api import objects
from sidelight.protocols.requests.as_ollama import chat_of
from sidelight.protocols.wire_json import Body, Json, dump, load_object
from sidelight.proxy.http.errors import UpstreamError
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.upstream import Upstream
from sidelight.proxy.offload import Offload

_REMEMBERED_S, _RETRY_S = 600, 5
_REMEMBERED_ENTRIES = 4096
_LISTING_S = 2
_REPLY_BYTES = 2**20
_QUOTED_CHARACTERS = 300
_TOO_LONG = re.compile("context (length|size|window)")


class Trial(NamedTuple):
    """The request that measures a prompt."""

    path: str
    body: bytearray
    head_digest: bytes
    """Identifies the model, the system text and the tools."""
    most_other_tokens: int | None
    """The most tokens that the rest can take, or None if its bytes do not bound that."""


def trial_of(body: Body, api: str) -> Trial:
    """Restate the part of a request that Ollama would cut, and not drop whole, if it were too long.

    Ollama drops old messages first, and keeps the tools, the system messages and the last message.
    It underestimates images when it does so, and so with images every message counts.
    """
    request = load_object(body) or {}
    head: Json = {"model": request.get("model")}
    if api == "completions":
        path, last = "/api/generate", {name: request.get(name) for name in ("prompt", "suffix")}
        asked, is_plain = last, True
    else:
        path, asked = "/api/chat", chat_of(request)
        messages = asked["messages"]
        last = messages[-1] if messages else {}
        system = [message for message in messages[:-1] if message["role"] == "system"]
        has_images = any(message["images"] for message in messages)
        if not has_images:
            asked["messages"] = system + messages[-1:]
        head |= asked | {"messages": system}
        is_plain = not (has_images or last.get("tool_calls"))
    settings = {"stream": False, "truncate": False, "options": {"num_predict": 1}}
    return Trial(
        path,
        bytearray(dump(head | asked | settings)),
        hashlib.sha256(dump(head)).digest(),
        len(dump(last)) if is_plain else None,
    )


class Asker(NamedTuple):
    tenant: str
    headers: Headers


class ContextCheck:
    def __init__(self, upstream: Upstream, offload: Offload) -> None:
        self._upstream, self._offload = upstream, offload
        self._root = upstream.origin.base_path.removesuffix("/v1")
        self._cuts = False
        self._asked, self._free_tokens = _Recent(), _Recent()

    async def check(self, body: Body, api: str, model: str, asker: Asker) -> None:
        """Raise `UpstreamError` unless the upstream will read the whole start of the prompt."""
        if not await self._may_cut(asker):
            return
        trial = await self._offload.run(asker.tenant, trial_of, body, api)
        key, most = (asker.tenant, trial.head_digest), trial.most_other_tokens
        if most is not None and most <= (self._free_tokens.get(key) or 0):
            return
        status, reply = await self._ask("POST", trial.path, trial.body, asker)
        if status != 200:
            raise _refusal(status, str(reply.get("error"))[:_QUOTED_CHARACTERS])
        _, loaded = await self._loaded_models(asker)
        context = _context_tokens(loaded, model)
        if context and type(used := reply.get("prompt_eval_count")) is int:
            self._free_tokens.put(key, context - used, _REMEMBERED_S)

    async def _may_cut(self, asker: Asker) -> bool:
        """Ask once in a while for each tenant, since the answer may depend on its key.

        Once any tenant has found Ollama's routes, no failure to find them turns the check off.
        """
        if not (self._cuts or self._asked.get(asker.tenant)):
            status, _ = await self._loaded_models(asker)
            is_settled = status < 500 or status == 501  # or else the upstream may be starting
            self._asked.put(asker.tenant, status, _REMEMBERED_S if is_settled else _RETRY_S)
        return self._cuts

    async def _loaded_models(self, asker: Asker) -> tuple[int, list[Json]]:
        """Return the status and the list, and note whether the upstream lists as Ollama does."""
        try:
            async with asyncio.timeout(_LISTING_S):
                status, reply = await self._ask("GET", "/api/ps", bytearray(), asker)
        except (TimeoutError, UpstreamError):
            return 502, []
        if status == 200 and "models" in reply and "data" not in reply:
            self._cuts = True
        elif status == 404:  # another engine has taken Ollama's place
            self._cuts = False
        return status, objects(reply.get("models"))

    async def _ask(self, method: str, path: str, body: bytearray, asker: Asker) -> tuple[int, Json]:
        fields = [field for field in asker.headers if field[0] != b"origin"]
        target = (self._root + path).encode()
        with closing(await self._upstream.ask(method, target, fields, body, asker.tenant)) as reply:
            status, content = reply.status, await reply.read_all(_REPLY_BYTES)
        return status, load_object(content) or {}


def _context_tokens(loaded: list[Json], model: str) -> int | None:
    names = (model.lower(), f"{model.lower()}:latest")
    sizes = (
        each.get("context_length") for each in loaded if str(each.get("name")).lower() in names
    )
    return min((size for size in sizes if type(size) is int), default=None)


def _refusal(status: int, said: str) -> UpstreamError:
    if _TOO_LONG.search(said):
        message = (
            "the prompt is longer than the model's context, and the upstream would cut off its "
            "start; shorten it, or ask the operator to raise OLLAMA_CONTEXT_LENGTH"
        )
        return UpstreamError("context_length_exceeded", message, 400)
    message = f"the upstream answered {status} when asked whether the prompt fits: {said}"
    return UpstreamError("upstream_status", message, status if status >= 400 else None)


class _Recent:
    """A bounded map of numbers that expire, since the upstream's settings may change."""

    def __init__(self) -> None:
        self._entries: OrderedDict[object, tuple[float, int]] = OrderedDict()

    def get(self, key: object) -> int | None:
        until_s, value = self._entries.get(key, (0, 0))
        return value if time.monotonic() < until_s else None

    def put(self, key: object, value: int, for_s: float) -> None:
        self._entries[key] = time.monotonic() + for_s, value
        if len(self._entries) > _REMEMBERED_ENTRIES:
            self._entries.popitem(last=False)
