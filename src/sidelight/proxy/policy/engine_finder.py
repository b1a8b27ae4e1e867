"""Which engine is upstream, and what to assume until that is known."""

import asyncio
import logging
from contextlib import closing
from dataclasses import replace

from sidelight.engines import ENGINES, Engine, recognise
from sidelight.protocols.wire_json import load_object
from sidelight.proxy.http.reply import Headers, UpstreamError
from sidelight.proxy.http.upstream import Upstream

log = logging.getLogger("sidelight.proxy")

_PROBE_S = 5


_PLAIN = Engine(
    name="plain", title="plain", proxy_warning="no cache isolation is requested from this upstream"
)
_UNKNOWN = Engine(
    name="unknown",
    title="unknown",
    takes_salt=True,
    takes_cache_off=True,
    proxy_warning="sending both cache_salt and cache_prompt=false; check it with `sidelight audit "
    "endpoint --checks prompt-cache`, and pass --engine plain if the upstream refuses those fields",
)
_UNIDENTIFIED = replace(
    _UNKNOWN,
    name="an engine that has not identified itself",
    unsafe_paths=tuple(path for engine in ENGINES.values() for path in engine.unsafe_paths),
    proxy_warning="until /v1/models answers, all engines' unsafe routes are closed (see --engine)",
)


class EngineFinder:
    """Asks the upstream's model list once, and again after the upstream has been away."""

    def __init__(self, upstream: Upstream, name: str, *, caps_drafts: bool) -> None:
        self._upstream, self._caps_drafts = upstream, caps_drafts
        self._named = next((e for e in (*ENGINES.values(), _PLAIN) if e.flag == name), None)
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
                    server = reply.header(b"server").decode("latin-1")
                    if reply.status not in (200, 404, 405, 501):
                        return recognise(server, None)
                    listing = load_object(await reply.read_all(2**22))
        except (TimeoutError, UpstreamError) as error:
            if isinstance(error, UpstreamError) and error.code == "upstream_unreachable":
                raise
            return None
        return recognise(server, listing) or _UNKNOWN

    def _announce(self, engine: Engine) -> None:
        if engine is self._announced:
            return
        self._announced = engine
        log.info("engine=%s", engine.flag)
        if engine.proxy_warning:
            log.warning(engine.proxy_warning)
        if self._caps_drafts and not engine.takes_draft_cap:
            log.warning("--max-draft is sent, but this engine may only take the cap at its start")
