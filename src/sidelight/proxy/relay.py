"""Relays one shaped request: rewrites it, sends it upstream, then cleans and delivers the reply."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sidelight.protocols import APIS
from sidelight.protocols.counters import Drafts
from sidelight.protocols.errors import error_body
from sidelight.protocols.wire_json import dump
from sidelight.proxy.delivery import Shaped, Unshaped
from sidelight.proxy.http import headers
from sidelight.proxy.http.client import Client, HttpRequest
from sidelight.proxy.http.compression import accepts_gzip, padded_gzip
from sidelight.proxy.http.connection import Connection
from sidelight.proxy.http.errors import Refusal, UpstreamError
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.reply import Reply
from sidelight.proxy.http.upstream import SMALL_BYTES, Upstream
from sidelight.proxy.link.delivery import Linked
from sidelight.proxy.link.inner_client import InnerClient
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.offload import Offload
from sidelight.proxy.policy.alerts import ACCEPTANCE, SWEEP_VARIANTS, Alerts, sketch
from sidelight.proxy.policy.capacity import Claim
from sidelight.proxy.policy.forms import rewrite_form
from sidelight.proxy.policy.isolation.context_check import Asker, ContextCheck
from sidelight.proxy.policy.isolation.embedding_times import EmbeddingTimes
from sidelight.proxy.policy.isolation.marks import Marks
from sidelight.proxy.policy.isolation.optional_fields import REFUSING_STATUSES, Refusals, refused_in
from sidelight.proxy.policy.isolation.state import State
from sidelight.proxy.policy.isolation.stored import Owners
from sidelight.proxy.policy.rewriting import Isolated, Rewritten, Rules, rewrite, without_a_body
from sidelight.proxy.policy.routes import ProxyRoute, Routes
from sidelight.proxy.policy.shared_keys import SharedKeys
from sidelight.proxy.policy.tenants import Tenant
from sidelight.proxy.settings import ProxySettings
from sidelight.proxy.shaping.cleaning import Cleaned, Cleaner, clean_whole
from sidelight.proxy.shaping.framing import EventStream, Framing, JsonLines, framing_of
from sidelight.proxy.shaping.route_cleaners import ItemCleaner, TranscriptCleaner, clean_events
from sidelight.proxy.shaping.scheduler import Scheduler
from sidelight.proxy.shaping.streamed_response import StreamedResponse

log = logging.getLogger("sidelight.proxy")

_random = random.SystemRandom()
_Delivery = Shaped | Unshaped | Linked
_KEYED_PATH = re.compile("/(v1|api|openai)/")
_GZIP = (b"content-encoding", b"gzip")


@dataclass
class Incoming:
    request: HttpRequest
    route: ProxyRoute
    tenant: Tenant
    claim: Claim
    body: bytearray = field(default_factory=bytearray)
    on_link: bool = False
    _sent: bytearray = field(default_factory=bytearray)

    def sending(self, body: bytearray) -> Callable[[], None] | None:
        """Keep the rewritten `body`. Return a callback that frees both copies, if one is large."""
        self._sent = body
        return self.forget_body if self.claim.is_uploading or len(body) > SMALL_BYTES else None

    def forget_body(self) -> None:
        """Free both copies of the request's body, and release their share of memory."""
        self.body = bytearray()
        self._sent.clear()
        self.claim.end_upload()


class _Asked(NamedTuple):
    """The details of a sent request that are needed to process its response."""

    isolated: Isolated
    model: str
    cleaner: Cleaner
    idle_line: bytes
    frame_scale: int
    sent_at_s: float
    is_raw: bool


class Relay:
    def __init__(
        self,
        settings: ProxySettings,
        routes: Routes,
        upstream: Upstream,
        metrics: Metrics,
        scheduler: Scheduler | None,
    ) -> None:
        self._settings, self._routes, self._upstream = settings, routes, upstream
        self._metrics, self._scheduler, self._alerts = metrics, scheduler, Alerts()
        self._offload, self._state = Offload(), State(settings.state_folder)
        self._context = ContextCheck(upstream, self._offload)
        self._refusals, self._shared_keys = Refusals(), SharedKeys()
        self._owners = Owners(self._state, settings.origin.authority)
        self._embedding_times = EmbeddingTimes(self._state, settings.origin.authority)

    def close(self) -> None:
        self._offload.close()
        self._state.close()

    async def serve(self, incoming: Incoming, client: Client) -> str:
        """Relay one request, and return its outcome code for the metrics."""
        incoming.on_link = client.on_link
        delivery = self._delivery(client)
        try:
            return await self._relay(incoming, delivery)
        except UpstreamError as error:
            api = self._routes.api_of(incoming.request.path)
            body = error_body(api, error.status, error.code, str(error))
            await delivery.whole(error.status, headers.JSON, body, brief=True)
            return error.code
        finally:
            delivery.leave()

    def _delivery(self, client: Client) -> _Delivery:
        profile = self._settings.profile
        if isinstance(client, InnerClient):
            return Linked(client, profile)
        jitter_s = _random.uniform(*self._settings.jitter_ms) / 1000
        if profile and self._scheduler and isinstance(client, Connection):
            return Shaped(client, profile, self._scheduler, self._metrics, jitter_s)
        return Unshaped(client, jitter_s)

    async def _relay(self, incoming: Incoming, delivery: _Delivery) -> str:
        """Send the request and deliver the response.

        If the upstream rejects one of the proxy's optional additions, retry without it.
        """
        settings, tenant, path = self._settings, incoming.tenant, incoming.request.path
        known = self._refusals.on(tenant.label, path)
        policy = settings.policy
        if incoming.on_link:  # which hides the request's size
            policy = policy._replace(needs_padding=False)
        rules = Rules(policy, incoming.route, tenant, settings.secret, known)
        await self._check_owner(incoming)
        sent = await self._rewrite(incoming, rules)
        if sent.wants_raw_bytes and isinstance(delivery, Shaped):
            _check_gzip_is_accepted(incoming.request)
        self._watch_sweeps(tenant, sent)
        while True:
            reply, asked = await self._ask(incoming, sent, delivery)
            with closing(reply):
                self._note_status(incoming, sent, reply.status)
                if reply.status not in REFUSING_STATUSES:
                    incoming.forget_body()
                    if reply.status < 300 and rules.refused != known:
                        self._refusals.remember(tenant.label, path, rules.refused)
                    return await self._deliver(incoming, reply, asked, delivery)
                error = await reply.read_all(settings.max_body_bytes)
            refused = refused_in(error, asked.isolated.optional) if incoming.body else ()
            if not refused:
                return await self._deliver_whole(incoming, reply, error, asked, delivery)
            rules = rules._replace(refused=rules.refused | {(asked.model, n) for n in refused})
            sent = await self._rewrite(incoming, rules)

    async def _check_owner(self, incoming: Incoming) -> None:
        """Raise a 404 if the path names a stored id that the tenant does not own.

        The upstream is not asked, so the error is the same whether or not the id exists.
        """
        stored_id = incoming.route.stored_id
        if not stored_id or self._settings.policy.mode == "off":
            return
        if await self._owners.foreign([stored_id], incoming.tenant.owner):
            message = (
                "this id was not found among the responses and conversations that this tenant "
                "created through the proxy"
            )
            raise Refusal(404, "not_found", message)

    def _note_status(self, incoming: Incoming, sent: Rewritten, status: int) -> None:
        route, fields = incoming.route, incoming.request.headers
        # Engines let any key count tokens, and vLLM checks none outside /v1.
        if route.generates or (route.untaggable and _KEYED_PATH.search(incoming.request.path)):
            incoming.claim.note_status(status)
        by_key = self._settings.policy.mode != "off" and not self._settings.tenant_header
        is_watched = by_key and route.generates and status < 300
        if is_watched and self._shared_keys.is_news(incoming.tenant, fields, sent.end_user):
            self._metrics.alerts.labels("shared_key").inc()

    async def _rewrite(self, incoming: Incoming, rules: Rules) -> Rewritten:
        tenant, body = incoming.tenant, incoming.body
        if not incoming.route.api:
            is_off = rules.policy.mode == "off"
            code = None if is_off else await self._owners.code_of(incoming.route.stored_id)
            return without_a_body(code)
        if incoming.route.api == "transcriptions":
            how = rules, headers.value_of(incoming.request.headers, b"content-type")
            return await self._offload.run(tenant.label, rewrite_form, body, how)
        sent = await self._offload.run(tenant.label, rewrite, body, rules)
        ids = sent.isolated.stored_ids
        if ids and (foreign := await self._owners.foreign(ids, tenant.owner)):
            rules = rules._replace(foreign=foreign)
            sent = await self._offload.run(tenant.label, rewrite, body, rules)
        return sent

    async def _ask(
        self, incoming: Incoming, sent: Rewritten, delivery: _Delivery
    ) -> tuple[Reply, _Asked]:
        request, route = incoming.request, incoming.route
        asked_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        idle = APIS[route.api].idle_line if route.generates else None
        idle_line = dump({"model": sent.model, "created_at": asked_at} | idle) if idle else b""
        cleaner = _cleaner_for(route)(sent.isolated.echoes, asked_at)
        asked = _Asked(
            sent.isolated,
            sent.model,
            cleaner,
            idle_line,
            sent.frame_scale,
            time.monotonic(),
            sent.wants_raw_bytes,
        )
        # A browser could not read a response that lacks the upstream's CORS headers.
        if sent.streams and not headers.value_of(request.headers, b"origin"):
            framing = JsonLines(idle_line) if idle else EventStream(route.api)
            delivery.expect(
                lambda: self._streamed_response(incoming, framing, asked), sent.frame_scale
            )
        fields = headers.for_rewritten_body(request.headers, self._settings.policy.allowed_fields)
        if sent.content_type:
            fields.insert(0, (b"content-type", sent.content_type))
        method, target, tenant = request.method, request.target, incoming.tenant.label
        forget = incoming.sending(sent.body)
        if sent.isolated.may_be_cut:
            await self._context.check(sent.body, route.api, sent.model, Asker(tenant, fields))
        reply = await self._upstream.ask(method, target, fields, sent.body, tenant, forget)
        sent.body.clear()
        return reply, asked

    async def _deliver(
        self, incoming: Incoming, reply: Reply, asked: _Asked, delivery: _Delivery
    ) -> str:
        api = incoming.route.api or "responses"  # a stored response can be fetched as a stream
        framing = framing_of(reply.header(b"content-type"), api, asked.idle_line)
        is_held = asked.isolated.inputs is not None
        if framing and reply.status < 300 and not is_held:
            response = self._streamed_response(incoming, framing, asked)
            response = await delivery.stream(
                reply, self._returned(reply), response, asked.frame_scale
            )
            self._watch_acceptance(incoming.tenant, response.drafts)
            return response.failure or "ok"
        # Otherwise keep-alive bytes could spoil the body, or show when the upstream answered.
        if incoming.route.generates:
            delivery.heard(reply.status, self._returned(reply))
        body = await reply.read_all(self._settings.max_body_bytes, incoming.claim.grow_response)
        reply.close()
        return await self._deliver_whole(incoming, reply, body, asked, delivery)

    async def _deliver_whole(
        self,
        incoming: Incoming,
        reply: Reply,
        body: bytearray,
        asked: _Asked,
        delivery: _Delivery,
    ) -> str:
        tenant, took_s = incoming.tenant, time.monotonic() - asked.sent_at_s
        if reply.status >= 400 and len(body) <= SMALL_BYTES:
            incoming.forget_body()
            # An error response does not hold a stream while it waits for its bucket.
            incoming.claim.end_stream()
        fields = self._returned(reply)
        cleaned = await self._clean(incoming, reply, body, asked)
        if cleaned is None:  # audio, plain text or the like, which trailing spaces would change
            cleaned = Cleaned(body, False, None, [])
            if isinstance(delivery, Shaped) and (profile := self._settings.profile):
                _check_gzip_is_accepted(incoming.request)
                sizes = profile.size_bytes.round_up
                padded = await self._offload.run(tenant.label, padded_gzip, body, sizes)
                cleaned, fields = cleaned._replace(body=padded), [*fields, _GZIP]
        if cleaned.body is not body:
            body.clear()
        self._watch_acceptance(tenant, cleaned.drafts)
        if cleaned.stored_ids and (give := self._giving(incoming, asked)):
            give(cleaned.stored_ids)
        if asked.isolated.inputs and reply.status < 300:
            least_s = await self._embedding_times.least_s(
                asked.isolated.inputs, tenant.label, took_s
            )
            await asyncio.sleep(asked.sent_at_s + least_s - time.monotonic())
        await delivery.whole(reply.status, fields, cleaned.body, brief=incoming.route.is_brief)
        return "ok" if reply.status < 400 else "upstream_status"

    async def _clean(
        self, incoming: Incoming, reply: Reply, body: bytearray, asked: _Asked
    ) -> Cleaned | None:
        """Return the body with counters and tags removed.

        Return None for a successful response that is neither JSON nor an event stream.
        """
        run = partial(self._offload.run, incoming.tenant.label)
        kind, succeeded = reply.header(b"content-type").lower(), reply.status < 300
        if succeeded and kind.startswith(EventStream.content_type):
            return await run(clean_events, body, asked.cleaner)
        if succeeded and asked.is_raw and b"json" not in kind:
            return None
        cleaned = await run(clean_whole, body, asked.cleaner)
        if cleaned.is_json or not (succeeded and (body or reply.status == 200)):
            return cleaned
        if b"json" in kind and not asked.is_raw:
            raise UpstreamError(
                "upstream_invalid", "the upstream's response is not complete, valid JSON"
            )
        return cleaned if incoming.route.generates else None

    def _returned(self, reply: Reply) -> Headers:
        return headers.to_client(reply.headers, self._settings.passed_headers)

    def _streamed_response(
        self, incoming: Incoming, framing: Framing, asked: _Asked
    ) -> StreamedResponse:
        give = self._giving(incoming, asked)
        return StreamedResponse(framing, asked.cleaner, self._settings.max_event_bytes, give)

    def _giving(self, incoming: Incoming, asked: _Asked) -> Callable[[list[str]], None] | None:
        """Return a callback that records the tenant as the owner of the ids in its response.

        Return None if the request was not isolated, or if the client could have chosen the ids.
        """
        if not asked.isolated.echoes or incoming.route.repeats_items:
            return None
        tenant = incoming.tenant
        is_new = bool(incoming.route.api) and not incoming.route.stored_id
        return lambda ids: self._owners.give(
            ids, tenant.owner, Marks.of(tenant.salt).code if is_new else ""
        )

    def _watch_sweeps(self, tenant: Tenant, sent: Rewritten) -> None:
        text = sent.sketched_text
        if text and self._alerts.sweep(tenant.label, sketch(text), time.monotonic()):
            self._alert(
                "sweep",
                tenant,
                f"{SWEEP_VARIANTS} or more near-identical requests came from this tenant, which "
                "may be guessing another tenant's text through speculative decoding",
            )

    def _watch_acceptance(self, tenant: Tenant, drafts: Drafts | None) -> None:
        if not (self._settings.policy.sketched and drafts):
            return
        if self._alerts.acceptance(tenant.label, drafts, time.monotonic()):
            self._alert(
                "acceptance",
                tenant,
                f"draft acceptance stays above {ACCEPTANCE:.0%} for this tenant, which may be "
                "guessing another tenant's text through speculative decoding",
            )

    def _alert(self, kind: str, tenant: Tenant, meaning: str) -> None:
        self._metrics.alerts.labels(kind).inc()
        log.warning("alert=%s tenant=%s %s", kind, tenant.label, meaning)


def _cleaner_for(route: ProxyRoute) -> type[Cleaner]:
    if route.repeats_items:
        return ItemCleaner
    return TranscriptCleaner if route.api == "transcriptions" else Cleaner


def _check_gzip_is_accepted(request: HttpRequest) -> None:
    if not accepts_gzip(request.headers):
        message = (
            "audio and plain text are padded inside a gzip wrapper, so the request needs "
            "Accept-Encoding: gzip (with curl, add --compressed)"
        )
        raise Refusal(406, "gzip_needed", message)
