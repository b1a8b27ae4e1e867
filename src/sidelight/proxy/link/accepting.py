"""Accepts WebSocket links from `sidelight connect`, and serves the requests that they carry."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from websockets.datastructures import Headers as WebSocketHeaders
from websockets.http11 import Request as Handshake
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from sidelight.proxy.http.client import Client, HttpRequest
from sidelight.proxy.http.connection import Connection
from sidelight.proxy.http.errors import Refusal
from sidelight.proxy.http.headers import Headers, to_upstream, value_of
from sidelight.proxy.link import rates
from sidelight.proxy.link.clock import link_scheduler
from sidelight.proxy.link.history import Store, zstd
from sidelight.proxy.link.inner_client import Forgotten, InnerClient
from sidelight.proxy.link.overload import LinkLimit
from sidelight.proxy.link.streams import Kind, LinkError, LinkStream, Streams
from sidelight.proxy.link.wire import FRAME_HEADER, SUBPROTOCOL, Wire
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.policy.admission import Shares
from sidelight.proxy.policy.tenants import KEY_HEADERS
from sidelight.proxy.settings import ProxySettings
from sidelight.proxy.shaping.scheduler import Scheduler

log = logging.getLogger("sidelight.proxy")

_HEAD_S = 60
_GUARD_S = 0.0012
_FIRST_FRAME_S = 0.4 * rates.TICK_MS / 1000
"""The delay before the proxy's first frame.

It makes the two ends' frames alternate, so that a quick reply need not wait for a whole tick.
"""
_OF_THE_HANDSHAKE = re.compile(
    b"^(?:%s)$" % b"|".join([b"user-agent", FRAME_HEADER.encode(), *KEY_HEADERS])
    + rb"|^sec-websocket-|request-?id|correlation|trace|baggage|x-b3-|^b3$|cf-ray"
)
"""Matches headers that describe only the handshake, and are not copied to inner requests.

An engine may derive a response's id from a request id.
"""


@dataclass(eq=False)
class _Link:
    address: str
    gateway_headers: Headers
    """Headers that a gateway added to the handshake. They are copied to each inner request."""
    wire: Wire = field(init=False)
    tasks: dict[LinkStream, asyncio.Task[None]] = field(default_factory=dict)


class Links:
    def __init__(
        self,
        settings: ProxySettings,
        metrics: Metrics,
        handle: Callable[[HttpRequest, Client], Awaitable[None]],
        wrote: Callable[[int, float], None],
    ) -> None:
        self._settings, self._metrics = settings, metrics
        self._scheduler = link_scheduler(self._after_frames, _GUARD_S)
        self._handle, self._wrote = handle, wrote
        self._open: set[_Link] = set()
        self._unproven: dict[_Link, None] = {}
        """Links on which no POST has succeeded yet, oldest first. These are evicted when full."""
        self._limit = LinkLimit(settings.max_links)
        self._requests: Store[zstd.ZstdDict] = Store()
        self._in_progress = Shares(2 * settings.max_streams)

    def frame_sender_with(self, other: Scheduler | None) -> Callable[[], None]:
        """Return a callback that sends due frames for both the links' scheduler and `other`."""

        def send_due_frames() -> None:
            if self._open:
                self._scheduler.send_due_frames()
            if other:
                other.send_due_frames()

        return send_due_frames

    async def serve(
        self, request: HttpRequest, client: Connection, stopping: asyncio.Event
    ) -> None:
        """Upgrade the connection to a link, and serve it until it closes."""
        try:
            frame_bytes, accepted = self._accept(request)
        except Refusal as refusal:
            self._metrics.requests.labels("link", refusal.code).inc()
            return client.refuse(refusal)
        added = [f for f in to_upstream(request.headers) if not _OF_THE_HANDSHAKE.search(f[0])]
        link = _Link(client.address, added)
        streams = Streams(lambda s: self._opened(link, s), lambda s: self._closed(link, s))
        websocket = ServerProtocol(state=State.OPEN, max_size=rates.LARGEST_FRAME_BYTES)
        wire = link.wire = Wire(websocket, streams, frame_bytes, client.send_due_frames)
        client.transport.write(accepted)
        wire.data_received(client.take_over(wire))
        wire.start(self._scheduler, _FIRST_FRAME_S)
        retiring = asyncio.create_task(_retire_at(stopping, streams))
        self._open.add(link)
        self._unproven[link] = None
        self._metrics.links.inc()
        try:
            await wire.over.wait()
        finally:
            retiring.cancel()
            wire.end("the proxy stopped")
            self._open.discard(link)
            self._unproven.pop(link, None)
            self._metrics.links.dec()

    def _accept(self, request: HttpRequest) -> tuple[int, bytes]:
        """Validate a WebSocket handshake, and return the frame size and the upgrade response."""
        if not self._settings.max_links:
            raise Refusal(403, "route_closed", "links are turned off (see --max-links)")
        if value_of(request.headers, b"upgrade").lower() != b"websocket":
            message = (
                "this request is not a WebSocket upgrade; a gateway must pass the Upgrade and "
                "Connection headers of a WebSocket"
            )
            raise Refusal(426, "no_upgrade", message)
        # No Origin is allowed, since a page could otherwise go round the upstream's CORS rules.
        protocol = ServerProtocol(origins=[None], subprotocols=[Subprotocol(SUBPROTOCOL)])
        fields = [(n.decode("latin-1"), v.decode("ascii", "ignore")) for n, v in request.headers]
        response = protocol.accept(Handshake(request.path, WebSocketHeaders(fields)))
        size = value_of(request.headers, FRAME_HEADER.encode())[:9]
        frame_bytes = int(size) if size.isdigit() else 0
        if protocol.handshake_exc or not (
            rates.SMALLEST_FRAME_BYTES <= frame_bytes <= rates.LARGEST_FRAME_BYTES
        ):
            message = (
                "the link's handshake is not valid; use `sidelight connect` of the same release "
                "as the proxy"
            )
            raise Refusal(400, "invalid_link", message)
        if len(self._open) >= self._limit.links:
            if not self._unproven:
                raise Refusal(
                    503, "overloaded", "too many links are open (see --max-links and --workers)"
                )
            self._evict(1)
        return frame_bytes, response.serialize()

    def _after_frames(self, size: int, late_s: float) -> None:
        self._wrote(size, late_s)
        if self._limit.review(len(self._open)):
            self._metrics.alerts.labels("link_overload").inc()
            self._evict(len(self._open) - self._limit.links)

    def _evict(self, count: int) -> None:
        for oldest in list(islice(self._unproven, count)):
            del self._unproven[oldest]
            self._open.discard(oldest)
            oldest.wire.end(
                "the proxy had too many links and closed this one, on which no request had "
                "succeeded"
            )

    def _opened(self, link: _Link, stream: LinkStream) -> None:
        client, name = InnerClient(stream, link.wire, link.address, self._requests), str(id(link))
        if self._limit.is_overloaded or not self._in_progress.take(name):
            return client.refuse(Refusal(503, "overloaded", "too many requests; try again"))
        task = link.tasks[stream] = asyncio.create_task(self._answer(link, stream, client))
        return task.add_done_callback(lambda _: self._in_progress.give_back(name))

    def _closed(self, link: _Link, stream: LinkStream) -> None:
        if task := link.tasks.pop(stream, None):
            task.cancel()

    async def _answer(self, link: _Link, stream: LinkStream, client: InnerClient) -> None:
        ending = Kind.CUT
        try:
            with suppress(LinkError, TimeoutError):
                async with asyncio.timeout(_HEAD_S):
                    request = await client.request()
                client.accepted = lambda: self._prove(link, request)
                await self._handle(self._as_from_the_gateway(request, link), client)
        except Forgotten:
            ending = Kind.RESEND
        except Refusal as refusal:
            client.refuse(refusal)
        except Exception:
            log.exception("a request failed inside the proxy")
            client.refuse(
                Refusal(
                    500,
                    "internal_error",
                    "the request failed inside the proxy; its log has the traceback",
                )
            )
        link.tasks.pop(stream, None)
        if not client.finished:
            stream.end(ending)

    def _prove(self, link: _Link, request: HttpRequest) -> None:
        if request.method == "POST":  # model lists and health are often open to anyone
            self._unproven.pop(link, None)

    def _as_from_the_gateway(self, request: HttpRequest, link: _Link) -> HttpRequest:
        """Return the request with the gateway's handshake headers added.

        A gateway cannot check headers inside the link, so a tenant header that the client set is
        dropped.
        """
        trusted = (self._settings.tenant_header or "").lower().encode()
        replaced = {trusted, *(name for name, _ in link.gateway_headers)}
        own = [(name, value) for name, value in request.headers if name not in replaced]
        return request._replace(headers=own + link.gateway_headers)


async def _retire_at(stopping: asyncio.Event, streams: Streams) -> None:
    await stopping.wait()
    streams.tell(Kind.RETIRE)
