"""Opens the padded WebSocket (link) from `sidelight connect` to the proxy, on demand."""

import asyncio
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field

from websockets.client import ClientProtocol
from websockets.http11 import Response
from websockets.typing import Subprotocol
from websockets.uri import WebSocketURI

from sidelight.protocols.api import inside
from sidelight.protocols.wire_json import load_object
from sidelight.proxy.link import rates
from sidelight.proxy.link.clock import SUBTICK_S, link_scheduler
from sidelight.proxy.link.streams import LinkError, Streams
from sidelight.proxy.link.wire import FRAME_HEADER, SUBPROTOCOL, Wire
from sidelight.text import printable

_OPEN_S = 10
_GUARD_S = 0.005
"""No other work starts this long before a frame. This end serves one link, so it can afford it."""


@dataclass(frozen=True)
class Destination:
    uri: WebSocketURI
    tls: ssl.SSLContext | None
    frame_bytes: int = rates.FRAME_BYTES
    linger_s: int = rates.LINGER_S
    gateway_key: str | None = field(default=None, repr=False)


class Dialer:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._scheduler = link_scheduler(lambda *_: None, _GUARD_S)
        self.send_due_frames: Callable[[], None] = self._scheduler.send_due_frames
        self._wire: Wire | None = None
        self._opening: asyncio.Task[str | None] | None = None

    async def streams(self) -> Streams:
        """Return the open link's streams, opening a link first if necessary.

        Concurrent requests share one attempt to open it.
        """
        if not (self._wire and self._wire.takes_requests):
            if not self._opening or self._opening.done():
                self._opening = asyncio.create_task(self._try_to_open())
            if cause := await asyncio.shield(self._opening):
                raise LinkError(cause)
        if not self._wire or self._wire.over.is_set():
            raise LinkError("it was closed as soon as it opened")
        return self._wire.streams

    def hang_up(self) -> None:
        if self._wire:
            self._wire.end("`sidelight connect` was stopped")

    async def _try_to_open(self) -> str | None:
        """Try to open the WebSocket to the proxy. Return None on success, or else why it failed."""
        try:
            async with asyncio.timeout(_OPEN_S):
                self._wire = await self._open()
            return None
        except LinkError as error:
            return str(error)
        except TimeoutError:
            return f"the proxy did not answer within {_OPEN_S} s"
        except ssl.SSLCertVerificationError as error:
            return f"the proxy's certificate is not trusted ({error.verify_message}; see --ca-file)"
        except ssl.SSLError as error:
            return f"TLS failed ({error.reason}); check that the proxy's address serves https"
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            return f"the proxy cannot be reached ({cause})"

    async def _open(self) -> Wire:
        to = self._destination
        # No compression is offered, since it would give each frame a size of its own.
        websocket = ClientProtocol(
            to.uri, subprotocols=[Subprotocol(SUBPROTOCOL)], max_size=rates.LARGEST_FRAME_BYTES
        )
        request = websocket.connect()
        request.headers["User-Agent"] = "sidelight-connect"
        request.headers[FRAME_HEADER] = str(to.frame_bytes)
        if to.gateway_key:
            request.headers["Authorization"] = f"Bearer {to.gateway_key}"
        websocket.send_request(request)
        wire = Wire(websocket, Streams(), to.frame_bytes, self.send_due_frames, to.linger_s)
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: wire, to.uri.host, to.uri.port, ssl=to.tls
        )
        try:
            transport.write(b"".join(websocket.data_to_send()))
            response = await wire.handshake
            if not response or websocket.handshake_exc or websocket.subprotocol != SUBPROTOCOL:
                raise LinkError(_why_refused(response))
        except BaseException:
            wire.end("it did not open")
            raise
        wire.start(self._scheduler, 2 * SUBTICK_S)
        return wire


def _why_refused(response: Response | None) -> str:
    if response is None:
        return "the server at that address did not answer in HTTP; check the proxy's URL"
    status = response.status_code
    said = inside(inside(load_object(bytes(response.body)), "error"), "message")
    if isinstance(said, str) and said.startswith("sidelight: "):
        return f"it was refused with {status} ({printable(said[:200])})"
    if status in (401, 403):
        return f"it was refused with {status}; if a gateway asks for a key, see --api-key-env"
    if 300 <= status < 400:
        return f"it was redirected with {status}; give the address that serves the proxy itself"
    if status >= 500:
        return f"a gateway answered {status}; check that the proxy behind it is running"
    return f"the server answered {status}, so `sidelight proxy` is probably not at that address"
