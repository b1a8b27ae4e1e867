"""A client's connection, before there is a request on it.

uvicorn's h11 parser bounds a request's headers, and serves a request that offers an upgrade to
HTTP/2, as Java's client does; its httptools parser does neither. Neither bounds the headers' time.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEAD_BYTES = 64 * 1024


class Connection(H11Protocol):
    """Closes when no whole set of headers has come within the keep-alive timeout."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._head_timer.cancel()
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        self._head_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
