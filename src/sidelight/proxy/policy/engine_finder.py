"""Which engine is upstream, and what to assume until that is known."""

import asyncio
import logging
import re
from contextlib import closing
from dataclasses import replace

from sidelight.engines import ENGINES, Engine, recognise
from sidelight.protocols.wire_json import load_object
from sidelight.proxy.http.errors import UpstreamError
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.upstream import Upstream
from sidelight.proxy.policy.isolation import PLAIN, UNIDENTIFIED, UNKNOWN, Mode, describe

log = logging.getLogger("sidelight.proxy")

_PROBE_S = 5
_PAGE_BYTES = 2**22


class EngineFinder:
    """Asks the upstream's model list once, and again after the upstream has been away."""

    def __init__(self, upstream: Upstream, name: str, mode: Mode, *, caps_drafts: bool) -> None:
        self._upstream, self._mode, self._caps_drafts = upstream, mode, caps_drafts
        self._named = next((e for e in (*ENGINES.values(), PLAIN) if e.flag == name), None)
        self._found: Engine | None = None
        self._announced: Engine | None = None
        self._lock = asyncio.Lock()

    async def find(self, credentials: Headers) -> Engine:
        if self._found is None:
            async with self._lock:
                self._found = self._found or self._named or await self._probe(credentials)
                self._announce(self._found or UNIDENTIFIED)
        return self._found or UNIDENTIFIED

    def forget(self) -> None:
        self._found = None

    async def _probe(self, credentials: Headers) -> Engine | None:
        """None if the upstream would not say yet: it is loading, or wants another key."""
        engine = None
        try:
            async with asyncio.timeout(_PROBE_S):
                status, server, page = await self._get("/v1/models", credentials)
                engine = recognise(server, load_object(page))
                if not engine and status in (200, 404, 405, 501):
                    engine = UNKNOWN
                    engine = await self._by_other_pages(credentials) or UNKNOWN
                if engine and engine.all_salted_since:
                    engine = await self._by_version(engine, engine.all_salted_since, credentials)
        except (TimeoutError, UpstreamError) as error:
            if isinstance(error, UpstreamError) and error.code == "upstream_unreachable":
                raise
        return engine

    async def _by_other_pages(self, credentials: Headers) -> Engine | None:
        for engine in ENGINES.values():
            if engine.banner and (await self._get("/", credentials))[2] == engine.banner.encode():
                return engine
            if engine.info:
                route, field, value = engine.info
                if (load_object((await self._get(route, credentials))[2]) or {}).get(
                    field
                ) == value:
                    return engine
        return None

    async def _by_version(
        self, engine: Engine, since: tuple[int, int], credentials: Headers
    ) -> Engine:
        page = load_object((await self._get("/version", credentials))[2]) or {}
        found = re.match(r"(\d{1,4})\.(\d{1,4})\.", str(page.get("version")))
        recent = found and (int(found[1]), int(found[2])) >= since
        return replace(engine, unsalted_apis=()) if recent else engine

    async def _get(self, route: str, credentials: Headers) -> tuple[int, str, bytearray]:
        path = self._upstream.origin.base_path.removesuffix("/v1") + route
        with closing(
            await self._upstream.ask("GET", path.encode(), credentials, bytearray())
        ) as reply:
            page = await reply.read_all(_PAGE_BYTES)
            return reply.status, reply.header(b"server").decode("latin-1"), page

    def _announce(self, engine: Engine) -> None:
        if engine == self._announced:
            return
        self._announced = engine
        isolation, warning = describe(self._mode, engine)
        log.info("engine=%s isolation=%s", engine.flag, isolation)
        if warning:
            log.warning(warning)
        if self._caps_drafts and not engine.takes_draft_cap:
            log.warning("--max-draft is sent, but this engine may only take the cap at its start")
