"""What each engine honours in a request, and how to tell which one is upstream."""

import asyncio
import logging
from contextlib import closing
from dataclasses import dataclass

from sidelight.protocols.wire_json import load_object
from sidelight.proxy.http.reply import Headers, UpstreamError
from sidelight.proxy.http.upstream import Upstream

log = logging.getLogger("sidelight.proxy")

_PROBE_S = 5


@dataclass(frozen=True)
class Engine:
    name: str
    takes_salt: bool = False
    takes_cache_off: bool = False
    unsafe_paths: tuple[str, ...] = ()
    """Generating routes that the proxy cannot defend on this engine."""
    takes_draft_cap: bool = False
    warning: str = ""


# This route drops the isolating field and reads every tenant's cache; vLLM's did until July 2026.
_MESSAGES = ("/v1/messages", "/messages")
_VERIFY = "check it with `sidelight audit endpoint --checks prompt-cache`"
ENGINES = {
    engine.name: engine
    for engine in (
        # Without /v1, llama.cpp's /completions is its native API, whose counters a client names.
        Engine("llama-cpp", takes_cache_off=True, unsafe_paths=(*_MESSAGES, "/completions")),
        Engine("vllm", takes_salt=True, unsafe_paths=_MESSAGES),
        Engine("sglang", takes_salt=True, unsafe_paths=_MESSAGES),
        Engine("tensorrt-llm", takes_salt=True, unsafe_paths=_MESSAGES),
        Engine("builtin", takes_salt=True, takes_draft_cap=True),
        Engine("ollama", warning="Ollama cannot isolate its prompt cache: run one for each tenant"),
        Engine("plain", warning="no cache isolation is requested from this upstream"),
        Engine(
            "unknown",
            takes_salt=True,
            takes_cache_off=True,
            warning=f"sending both cache_salt and cache_prompt=false; {_VERIFY}, "
            "and pass --engine plain if the upstream refuses those fields",
        ),
    )
}
_UNIDENTIFIED = Engine(
    "an engine that has not identified itself",
    takes_salt=True,
    takes_cache_off=True,
    unsafe_paths=(*_MESSAGES, "/completions"),
    warning="until /v1/models answers, every engine's unsafe routes are closed (see --engine)",
)
_OWNERS = {
    "llamacpp": "llama-cpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "tensorrt_llm": "tensorrt-llm",
    "sidelight": "builtin",
    "library": "ollama",
}


class EngineFinder:
    """Asks the upstream's model list once, and again after the upstream has been away."""

    def __init__(self, upstream: Upstream, name: str, *, caps_drafts: bool) -> None:
        self._upstream, self._caps_drafts = upstream, caps_drafts
        self._named = ENGINES.get(name)
        self._found: Engine | None = None
        self._announced: Engine | None = None
        self._lock = asyncio.Lock()

    async def find(self, credentials: Headers) -> Engine:
        if self._found is None:
            async with self._lock:
                engine = self._found or self._named or await self._probe(credentials)
                if engine is None:
                    self._announce(_UNIDENTIFIED)
                    return _UNIDENTIFIED
                self._found = engine
                self._announce(engine)
        return self._found

    def forget(self) -> None:
        self._found = None

    async def _probe(self, credentials: Headers) -> Engine | None:
        """None if the upstream would not say yet: it is loading, or wants another key."""
        path = self._upstream.origin.base_path.removesuffix("/v1") + "/v1/models"
        try:
            async with asyncio.timeout(_PROBE_S):
                reply = await self._upstream.send("GET", path.encode(), credentials, b"")
                with closing(reply):
                    await reply.head()
                    if reply.header(b"server") == b"llama.cpp":
                        return ENGINES["llama-cpp"]
                    if reply.status not in (200, 404, 405, 501):
                        return None
                    listing = load_object(await reply.read_all(2**22))
        except (TimeoutError, UpstreamError) as error:
            if isinstance(error, UpstreamError) and error.code == "upstream_unreachable":
                raise
            return None
        models = (listing or {}).get("data")
        for model in models if isinstance(models, list) else []:
            if isinstance(model, dict) and (name := _OWNERS.get(str(model.get("owned_by")))):
                return ENGINES[name]
        return ENGINES["unknown"]

    def _announce(self, engine: Engine) -> None:
        if engine is self._announced:
            return
        self._announced = engine
        log.info("engine=%s", engine.name)
        if engine.warning:
            log.warning(engine.warning)
        if self._caps_drafts and not engine.takes_draft_cap:
            log.warning("--max-draft is sent, but this engine may only take the cap at its start")
