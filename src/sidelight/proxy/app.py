"""The ASGI application: admits a request, hands it on, and ends it when either side goes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route as Path
from starlette.types import Receive, Scope, Send

from sidelight.protocols.wire_json import error_body
from sidelight.proxy import delivery
from sidelight.proxy.delivery import Client
from sidelight.proxy.http import headers
from sidelight.proxy.http.incoming import Incoming, Refusal, read_body
from sidelight.proxy.http.reply import UpstreamError
from sidelight.proxy.http.upstream import Upstream
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.policy.admission import Admission
from sidelight.proxy.policy.routes import Route, Routes
from sidelight.proxy.relay import Relay
from sidelight.proxy.settings import Settings

log = logging.getLogger("sidelight.proxy")

_UNREMARKABLE = ("ok", "client_gone", "upstream_status", "overloaded", "route_closed")


class Gate:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._routes = Routes(settings.origin.base_path, settings.open_routes)
        self._admission = Admission(settings.max_streams)
        self._upstream = Upstream(settings.origin, settings.idle_timeout_s, settings.upstream_ca)
        self.relay = Relay(settings, self._upstream, metrics, self._admission)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"].decode("latin-1")
        route, client = self._routes.find(scope["method"], path), Client(send)
        try:
            outcome = await self._admit(Request(scope, receive), path, route, client)
        except Refusal as refusal:
            outcome = refusal.code
            if not client.started:
                retry = [(b"retry-after", b"1")] if refusal.status == 503 else []
                body = error_body(refusal.code, str(refusal))
                await client.whole(refusal.status, headers.JSON + retry, body)
        except ClientDisconnect:
            outcome = "client_gone"
        except asyncio.CancelledError:  # uvicorn's last step in a shutdown; it drops the connection
            outcome = "shutdown"
        name = route.name if route else "closed"
        self._metrics.requests.labels(name, outcome).inc()
        if outcome not in _UNREMARKABLE:
            log.warning("route=%s outcome=%s", name, outcome)

    async def _admit(self, request: Request, path: str, route: Route | None, client: Client) -> str:
        if route is None:
            message = "this route is closed, since it is not shaped and isolated (see --open-route)"
            raise Refusal(403, "route_closed", message)
        if not self._admission.has_room():
            raise Refusal(503, "overloaded", "too many streams are in progress; try again")
        self._admission.active += 1
        self._metrics.streams.inc()
        try:
            incoming = Incoming(
                request,
                await read_body(request, self._settings.max_body_bytes),
                path=self._routes.within_base(path),
                opened=self._routes.is_opened(path),
            )
            return await self._while_connected(request.receive, incoming, route, client)
        finally:
            self._admission.active -= 1
            self._metrics.streams.dec()

    async def _while_connected(
        self, receive: Receive, incoming: Incoming, route: Route, client: Client
    ) -> str:
        serve = self.relay.generate if route.generates else self._forward
        serving = asyncio.ensure_future(serve(incoming, route, client))
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        timeout_s = self._settings.timeout_s
        try:
            await asyncio.wait(
                (serving, gone), timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            if serving.done() or client.finished:
                return await asyncio.wait_for(serving, self._settings.idle_timeout_s)
            if gone.done():
                return "client_gone"
            raise TimeoutError
        except TimeoutError:
            raise Refusal(504, "timeout", f"no end after {timeout_s:g} s (see --timeout)") from None
        finally:
            serving.cancel()
            gone.cancel()

    async def _forward(self, incoming: Incoming, route: Route, client: Client) -> str:
        fields = headers.to_upstream(incoming.headers)
        try:
            reply = await self._upstream.send(
                incoming.method, incoming.target, fields, incoming.take_body()
            )
            with closing(reply):
                await reply.head()
                await delivery.untouched(reply, client)
        except UpstreamError as error:
            status = 504 if error.code == "upstream_timeout" else 502
            raise Refusal(status, error.code, str(error)) from error
        return "ok" if reply.status < 400 else "upstream_status"


def create_app(settings: Settings, metrics: Metrics) -> Starlette:
    gate = Gate(settings, metrics)

    async def health(_: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            await gate.relay.engines.find([])
        except UpstreamError as error:
            log.warning("%s; requests get 502 until it does", error)
        yield

    routes = [Path("/health", health), Path("/healthz", health), Path("/{rest:path}", gate)]
    return Starlette(routes=routes, lifespan=lifespan)
