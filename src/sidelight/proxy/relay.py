"""One generating request, from the client's body to the last byte of the answer."""

import logging
import random
import time
from contextlib import closing

from sidelight.protocols.counters import Drafts, drafts_in, remove_counters
from sidelight.protocols.wire_json import dump, error_body, load_object
from sidelight.proxy.delivery import Client, Shaped, Unshaped
from sidelight.proxy.http import headers
from sidelight.proxy.http.incoming import Incoming, Refusal
from sidelight.proxy.http.reply import Reply, UpstreamError
from sidelight.proxy.http.upstream import Upstream
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.policy.admission import Admission
from sidelight.proxy.policy.alerts import ACCEPTANCE, SWEEP_VARIANTS, Alerts, sketch
from sidelight.proxy.policy.engine_finder import EngineFinder
from sidelight.proxy.policy.routes import Route, frame_scale
from sidelight.proxy.policy.tenants import KEY_HEADERS, Tenant, cap_draft_window, identify, isolate
from sidelight.proxy.settings import Settings
from sidelight.proxy.shaping.answer import Answer
from sidelight.proxy.shaping.pacing import Metronome, Pacer

log = logging.getLogger("sidelight.proxy")

_random = random.SystemRandom()


class Relay:
    def __init__(
        self, settings: Settings, upstream: Upstream, metrics: Metrics, admission: Admission
    ) -> None:
        self._settings, self._upstream = settings, upstream
        self._metrics, self._admission = metrics, admission
        self._alerts = Alerts()
        self._metronome = Metronome(settings.profile) if settings.profile else None
        self.engines = EngineFinder(
            upstream, settings.engine, caps_drafts=settings.max_draft is not None
        )

    async def generate(self, incoming: Incoming, route: Route, client: Client) -> str:
        """Returns the outcome, for the metrics."""
        settings, delivery = self._settings, self._delivery(client)
        tenant = identify(
            settings.secret, incoming.headers, settings.tenant_header, incoming.address
        )
        try:
            reply, scale = await self._ask(incoming, route, tenant)
            with closing(reply):
                await reply.head()
                streamed = reply.header(b"content-type").lower().startswith(b"text/event-stream")
                if streamed and reply.status < 300:
                    answer = Answer(settings.max_event_bytes)
                    await delivery.stream(reply, answer, scale)
                    self._watch_acceptance(tenant, answer.drafts)
                    return answer.failure or "ok"
                status, fields = reply.status, headers.to_client(reply.headers)
                body = self._clean(await self._whole_body(reply), tenant)
                outcome = "ok" if status < 400 else "upstream_status"
        except UpstreamError as error:
            if error.code == "upstream_unreachable":
                self.engines.forget()
            status = 504 if error.code == "upstream_timeout" else 502
            fields, body, outcome = headers.JSON, error_body(error.code, str(error)), error.code
        await delivery.whole(status, fields, body)
        return outcome

    async def _ask(self, incoming: Incoming, route: Route, tenant: Tenant) -> tuple[Reply, int]:
        request = load_object(incoming.take_body())
        if request is None:
            raise Refusal(400, "invalid_json", "the request's body is not a JSON object")
        engine = await self.engines.find([h for h in incoming.headers if h[0] in KEY_HEADERS])
        if incoming.path in engine.unsafe_paths and not incoming.opened:
            message = f"this route cannot be isolated on {engine.flag} (see --open-route)"
            raise Refusal(403, "route_closed", message)
        if self._settings.alerts and self._alerts.sweep(
            tenant.label, sketch(request), time.monotonic()
        ):
            self._alert("sweep", tenant, f"{SWEEP_VARIANTS} or more near-identical requests")
        isolate(request, engine, tenant)
        if self._settings.max_draft is not None:
            cap_draft_window(request, self._settings.max_draft)
        fields = headers.to_upstream(incoming.headers, also_drop=(b"content-type",)) + headers.JSON
        reply = await self._upstream.send("POST", incoming.target, fields, dump(request))
        return reply, frame_scale(route, request)

    def _delivery(self, client: Client) -> Shaped | Unshaped:
        jitter_s = _random.uniform(*self._settings.jitter_ms) / 1000
        if self._metronome is None:
            return Unshaped(client, jitter_s)
        return Shaped(client, Pacer(self._metronome, jitter_s), self._metrics, self._admission)

    async def _whole_body(self, reply: Reply) -> bytes:
        body = await reply.read_all(self._settings.max_body_bytes)
        claims_json = b"json" in reply.header(b"content-type")
        if reply.status == 200 and claims_json and load_object(body) is None:
            raise UpstreamError("upstream_invalid", "the upstream's answer is not one JSON object")
        return body

    def _clean(self, body: bytes, tenant: Tenant) -> bytes:
        answer = load_object(body)
        if answer is None:
            return body
        self._watch_acceptance(tenant, drafts_in(answer))
        return dump(answer) if remove_counters(answer) else body

    def _watch_acceptance(self, tenant: Tenant, drafts: Drafts | None) -> None:
        if not (self._settings.alerts and drafts):
            return
        if self._alerts.acceptance(tenant.label, drafts, time.monotonic()):
            self._alert("acceptance", tenant, f"draft acceptance stays above {ACCEPTANCE:.0%}")

    def _alert(self, kind: str, tenant: Tenant, meaning: str) -> None:
        self._metrics.alerts.labels(kind).inc()
        log.warning("alert=%s tenant=%s %s", kind, tenant.label, meaning)
