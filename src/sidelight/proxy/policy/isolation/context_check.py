"""Finds out whether a prompt fits the context, where the route that it came on would cut it.

Ollama's OpenAI-style and Anthropic-style routes cut the start off a prompt that is too long, tag
and all, and take no field that forbids it. Its own routes do take one. So if the upstream has those
routes, the proxy first asks them for one token, and the real request then finds its prompt cached.
"""

import asyncio
import hashlib
import re
from contextlib import closing
from typing import NamedTuple

from sidelight.protocols.api import objects
from sidelight.protocols.requests.as_ollama import chat_of
from sidelight.protocols.wire_json import Body, Json, dump, load_object
from sidelight.proxy.http.errors import UpstreamError
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.upstream import Upstream
from sidelight.proxy.offload import Offload
from sidelight.proxy.policy.isolation.recent import REMEMBERED_S, Recent

_RETRY_S = 5
_LISTING_S = 2
_REPLY_BYTES = 2**20
_QUOTED_CHARACTERS = 300
_HOSTED_MODELS = ("-cloud", ":cloud")
"""Ollama only forwards these, and a trial would be billed."""
_UNSETTLED_STATUSES = (408, 429, 500, 502, 503, 504)
_TOO_LONG = re.compile("context (length|size|window)")


class Trial(NamedTuple):
    """The request that measures a prompt."""

    path: str
    bodies: list[bytearray]
    """The whole prompt and then, if that is less, the part of it that Ollama never drops."""
    head_digest: bytes
    """Identifies the model, the system text and the tools."""
    most_other_tokens: int | None
    """The most tokens that the rest of that part can take, or None if its bytes do not say."""


def trial_of(body: Body, api: str) -> Trial:
    """Restate a request for Ollama's own routes.

    Ollama drops old messages before it cuts tokens, and keeps the tools, the system messages and
    the last turn. It underestimates images when it does so, so with images every message counts.
    """
    request = load_object(body) or {}
    head: Json = {"model": request.get("model")}
    if api == "completions":
        last = [{name: request.get(name) for name in ("prompt", "suffix")}]
        path, asked, is_plain = "/api/generate", last, True
    else:
        path, chat = "/api/chat", chat_of(request, api)
        system = [message for message in chat["messages"] if message["role"] == "system"]
        turns = [message for message in chat["messages"] if message["role"] != "system"]
        answers = [n for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        last = turns[answers[-1] + 1 if answers else 0 :] or turns[-1:]
        has_images = any(message["images"] for message in chat["messages"])
        head |= chat | {"messages": system}
        asked = [chat] if has_images or last == turns else [chat, {"messages": system + last}]
        is_plain = not (has_images or any(turn["tool_calls"] for turn in last))
    settings = {"stream": False, "truncate": False, "options": {"num_predict": 1}}
    return Trial(
        path,
        [bytearray(dump(head | each | settings)) for each in asked],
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
        self._cuts = self._has_cut = False
        self._asked, self._free_tokens = Recent[int](), Recent[int]()

    async def check(self, body: Body, api: str, model: str, asker: Asker) -> None:
        """Raise `UpstreamError` unless the upstream will read the whole start of the prompt."""
        if model.endswith(_HOSTED_MODELS) or not await self._may_cut(asker):
            return
        trial = await self._offload.run(asker.tenant, trial_of, body, api)
        key, most = (asker.tenant, trial.head_digest), trial.most_other_tokens
        if most is not None and most <= (self._free_tokens.get(key) or 0):
            return
        for asked in trial.bodies:
            status, reply = await self._ask("POST", trial.path, asked, asker)
            said = str(reply.get("error"))[:_QUOTED_CHARACTERS]
            if not _TOO_LONG.search(said):
                break
        _, loaded = await self._loaded_models(asker)
        if status != 200:
            raise _refusal(status, said)
        context = _context_tokens(loaded, model)
        if context and type(used := reply.get("prompt_eval_count")) is int:
            self._free_tokens.put(key, context - used)

    async def _may_cut(self, asker: Asker) -> bool:
        """Ask once in a while for each tenant, since the answer may depend on its key.

        Once any tenant has found Ollama's routes, only a 404 turns the check off. That may come
        from a gateway while Ollama restarts, so the proxy then goes on asking every few seconds.
        """
        if not (self._cuts or self._asked.get(asker.tenant)):
            status, _ = await self._loaded_models(asker)
            is_settled = not (self._has_cut or status in _UNSETTLED_STATUSES)
            self._asked.put(asker.tenant, status, REMEMBERED_S if is_settled else _RETRY_S)
        return self._cuts

    async def _loaded_models(self, asker: Asker) -> tuple[int, list[Json]]:
        """Return the status and the list, and note whether the upstream lists as Ollama does."""
        try:
            async with asyncio.timeout(_LISTING_S):
                status, reply = await self._ask("GET", "/api/ps", bytearray(), asker)
        except (TimeoutError, UpstreamError):
            return 502, []
        if status == 200 and "models" in reply and "data" not in reply:
            self._cuts = self._has_cut = True
        elif status == 404 and self._cuts:  # another engine may have taken Ollama's place
            self._cuts, self._asked = False, Recent()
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
