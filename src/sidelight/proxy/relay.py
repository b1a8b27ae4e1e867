"""One shaped request, from the client's body to the last byte of the answer."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from sidelight.engines import Engine
from sidelight.protocols import APIS
from sidelight.protocols.counters import Drafts
from sidelight.protocols.wire_json import dump, error_body
from sidelight.proxy.delivery import Shaped, Unshaped
from sidelight.proxy.http import headers
from sidelight.proxy.http.connection import Connection, Request
from sidelight.proxy.http.errors import Refusal, UpstreamError
from sidelight.proxy.http.reply import Reply
from sidelight.proxy.http.upstream import KEEP_BODY_S, SMALL_BYTES, Upstream
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.offload import Offload
from sidelight.proxy.policy.alerts import ACCEPTANCE, SWEEP_VARIANTS, Alerts
from sidelight.proxy.policy.engine_finder import EngineFinder
from sidelight.proxy.policy.isolation import Isolation, Mode, is_guessed, isolation_of
from sidelight.proxy.policy.rewriting import Rules, rewrite
from sidelight.proxy.policy.routes import Route, Routes
from sidelight.proxy.policy.tenants import KEY_HEADERS, Tenant
from sidelight.proxy.settings import Settings
from sidelight.proxy.shaping.answer import Answer
from sidelight.proxy.shaping.cleaning import Cleaner, clean_whole
from sidelight.proxy.shaping.framing import EventStream, Framing, JsonLines, framing_of
from sidelight.proxy.shaping.pacing import Metronome

log = logging.getLogger("sidelight.proxy")

_random = random.SystemRandom()
# As OpenAI, Azure, Anthropic and pydantic say it.
_UNKNOWN_FIELD = re.compile(
    rb"(?i)unrecogni[sz]ed|unknown|unsupported|extra[ _]|not (permit|allow)"
)


@dataclass
class Incoming:
    request: Request
    route: Route
    tenant: Tenant
    body: bytearray
    uploaded: Callable[[], None]
    """Gives the body's share of memory back."""

    def forget_body(self) -> None:
        self.body = bytearray()


class _Asked(NamedTuple):
    """What reading an answer takes from its request."""

    cleaner: Cleaner
    idle_line: bytes = b""
    frame_scale: int = 1


class Relay:
    def __init__(
        self,
        settings: Settings,
        routes: Routes,
        upstream: Upstream,
        metrics: Metrics,
        metronome: Metronome | None,
    ) -> None:
        self._settings, self._routes, self._upstream = settings, routes, upstream
        self._metrics, self._metronome, self._alerts = metrics, metronome, Alerts()
        self._warned_of_fields = False
        self.offload = Offload()
        self.engines = EngineFinder(
            upstream,
            settings.engine,
            settings.isolation,
            caps_drafts=settings.max_draft is not None,
        )

    async def serve(self, incoming: Incoming, client: Connection) -> str:
        """Returns the outcome, for the metrics."""
        jitter_s = _random.uniform(*self._settings.jitter_ms) / 1000
        delivery = (
            Shaped(client, self._metronome, self._metrics, jitter_s)
            if self._metronome
            else Unshaped(client, jitter_s)
        )
        try:
            return await self._relay(incoming, delivery)
        except UpstreamError as error:
            if error.code == "upstream_unreachable":
                self.engines.forget()
            ollama = self._routes.is_ollamas(incoming.request.path)
            body = error_body(error.code, str(error), ollama=ollama)
            await delivery.whole(error.status, headers.JSON, body, brief=True)
            return error.code
        finally:
            delivery.leave()

    async def _relay(self, incoming: Incoming, delivery: Shaped | Unshaped) -> str:
        settings, tenant = self._settings, incoming.tenant
        engine = await self._engine(incoming)
        modes = [settings.isolation]
        if settings.isolation == "auto" and is_guessed(engine) and incoming.route.cached:
            modes.append("prefix")  # for an upstream that refuses fields it does not know
        for mode in modes:
            rules = self._rules(incoming, engine, mode)
            reply, asked = await self._ask(incoming, rules, delivery, last=mode == modes[-1])
            with closing(reply):
                if reply.status not in (400, 422):
                    incoming.forget_body()
                framing = framing_of(reply.header(b"content-type"), asked.idle_line)
                if framing and reply.status < 300:
                    answer = self._answer(framing, asked)
                    answer = await delivery.stream(reply, answer, asked.frame_scale)
                    self._watch_acceptance(tenant, answer.drafts)
                    return answer.failure or "ok"
                fields = headers.to_client(reply.headers)
                delivery.heard(reply.status, fields)
                body = await reply.read_all(settings.max_body_bytes)
            if not (incoming.body and self._refuses_fields(body)):
                break
        cleaned, is_json, drafts = await self.offload.run(
            tenant.label, clean_whole, body, asked.cleaner
        )
        body.clear()
        if reply.status == 200 and b"json" in reply.header(b"content-type") and not is_json:
            raise UpstreamError("upstream_invalid", "the upstream's answer is not whole JSON")
        self._watch_acceptance(tenant, drafts)
        await delivery.whole(reply.status, fields, cleaned, brief=incoming.route.api is None)
        return "ok" if reply.status < 400 else "upstream_status"

    async def _engine(self, incoming: Incoming) -> Engine:
        request, routes = incoming.request, self._routes
        engine = await self.engines.find([h for h in request.headers if h[0] in KEY_HEADERS])
        unsafe = routes.within_base(request.path) in engine.unsafe_paths
        if unsafe and not routes.is_opened(request.path):
            message = f"this route cannot be isolated on {engine.flag} (see --open-route)"
            raise Refusal(403, "route_closed", message)
        return engine

    def _rules(self, incoming: Incoming, engine: Engine, mode: Mode) -> Rules:
        settings, route, tenant = self._settings, incoming.route, incoming.tenant
        api = APIS[route.api] if route.api else None
        isolation = isolation_of(mode, engine, api, tenant.salt) if route.cached else Isolation({})
        return Rules(
            api=route.api,
            isolation=isolation,
            tag=tenant.tag if isolation.tagged else "",
            keeps_cache_fields=mode == "off",
            needs_padding=settings.require_padding,
            max_draft=settings.max_draft,
            sketched=settings.alerts,
        )

    async def _ask(
        self, incoming: Incoming, rules: Rules, delivery: Shaped | Unshaped, *, last: bool
    ) -> tuple[Reply, _Asked]:
        request, tenant = incoming.request, incoming.tenant
        asked_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        sent = await self.offload.run(tenant.label, rewrite, incoming.body, rules)
        incoming.uploaded()
        if last:  # a long answer should not keep a large request in memory
            incoming.forget_body()
        elif len(incoming.body) > SMALL_BYTES:
            asyncio.get_running_loop().call_later(KEEP_BODY_S, incoming.forget_body)
        if sent.sketch is not None and self._alerts.sweep(
            tenant.label, sent.sketch, time.monotonic()
        ):
            self._alert("sweep", tenant, f"{SWEEP_VARIANTS} or more near-identical requests")
        idle = APIS[rules.api].idle_line if rules.api else None
        idle_line = dump({"model": sent.model, "created_at": asked_at} | idle) if idle else b""
        asked = _Asked(Cleaner(sent.tag, asked_at), idle_line, sent.frame_scale)
        # A browser could not read a response that lacks the upstream's CORS headers.
        if sent.streams and not headers.value_of(request.headers, b"origin"):
            framing = JsonLines(idle_line) if idle else EventStream()
            delivery.expect(lambda: self._answer(framing, asked), sent.frame_scale)
        fields = headers.to_upstream(request.headers, rewritten=True)
        return await self._upstream.ask("POST", request.target, fields, sent.body), asked

    def _answer(self, framing: Framing, asked: _Asked) -> Answer:
        return Answer(framing, asked.cleaner, self._settings.max_event_bytes)

    def _refuses_fields(self, error: bytearray) -> bool:
        named = b"cache_salt" in error or b"cache_prompt" in error
        if not (named and _UNKNOWN_FIELD.search(error[: 2**14])):
            return False
        if not self._warned_of_fields:
            self._warned_of_fields = True
            log.warning("the upstream refuses cache_salt; --isolation prefix spares each retry")
        return True

    def _watch_acceptance(self, tenant: Tenant, drafts: Drafts | None) -> None:
        if not (self._settings.alerts and drafts):
            return
        if self._alerts.acceptance(tenant.label, drafts, time.monotonic()):
            self._alert("acceptance", tenant, f"draft acceptance stays above {ACCEPTANCE:.0%}")

    def _alert(self, kind: str, tenant: Tenant, meaning: str) -> None:
        self._metrics.alerts.labels(kind).inc()
        log.warning("alert=%s tenant=%s %s", kind, tenant.label, meaning)
