"""The upstream's HTTP/1.1 response, collected for the caller to take.

A general client wakes a task for every token, which costs more than the shaping does.
"""

import asyncio
import os
import socket
import zlib
from typing import cast

import httptools

Headers = list[tuple[bytes, bytes]]

_BUFFER_BYTES = 64 * 1024
_HEAD_BYTES = 64 * 1024


class UpstreamError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Reply(asyncio.Protocol):
    """The upstream's response. Bytes that arrived before a failure can still be taken."""

    def __init__(self, idle_s: float, *, head_only: bool = False) -> None:
        self.status = 0
        self.headers: Headers = []
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._inflater: zlib._Decompress | None = None
        self._error: UpstreamError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._polled: socket.socket | None = None
        self._idle_s, self._heard_at = idle_s, self._loop.time()
        self._head_only, self._head_bytes = head_only, 0
        self._complete = self._paused = self._ends_at_close = False

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.headers if key == name), b"")

    @property
    def exhausted(self) -> bool:
        """The response ended in good order, and all of it has been taken."""
        return self._complete and not self._body and (not self._inflater or self._inflater.eof)

    async def head(self) -> None:
        while not self.status:
            await self._wait()

    def poll_only(self) -> None:
        """Leaves arriving bytes in the kernel until `take` asks; `read` no longer works.

        The event loop then wakes once a tick and not once a token. TLS stays with the loop.
        """
        transport = self._transport
        if os.name != "posix" or transport.is_closing() or transport.get_extra_info("sslcontext"):
            return
        if transport.get_write_buffer_size():  # the request is still being sent
            return
        self._polled = transport.get_extra_info("socket").dup()
        transport.abort()

    def take(self, limit: int = _BUFFER_BYTES) -> bytes | None:
        """Up to `limit` bytes that have arrived, perhaps none; None after the last."""
        if self._polled and len(self._body) < limit and not (self._complete or self._error):
            self._poll(self._polled)
        if not self._body and not (self._inflater and self._inflater.unconsumed_tail):
            if self._complete:
                if self._inflater and not self._inflater.eof:
                    raise UpstreamError("upstream_cut", "the upstream's compressed body is cut")
                return None
            self._raise_if_failed()
            return b""
        self._heard_at = self._loop.time()
        data = self._inflate(limit) if self._inflater else self._cut(limit)
        if self._paused and len(self._body) < _BUFFER_BYTES and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()
        return data

    async def read(self, limit: int = _BUFFER_BYTES) -> bytes | None:
        """As `take`, but waits for at least one byte."""
        while (data := self.take(limit)) == b"":
            if not (self._body or self._complete):
                await self._wait()
        return data

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > limit:
                message = f"the upstream's answer is over {limit:,} bytes (see --max-body-bytes)"
                raise UpstreamError("upstream_body_too_large", message)
        return bytes(body)

    def close(self) -> None:
        self._transport.abort()
        if self._polled:
            self._polled.close()

    def _poll(self, sock: socket.socket) -> None:
        try:
            data = sock.recv(_BUFFER_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            return self._closed(in_order=False)
        return self.data_received(data) if data else self._closed(in_order=True)

    def _closed(self, *, in_order: bool) -> None:
        self._complete |= self._ends_at_close and in_order and self._error is None
        message = "the upstream closed the connection before the answer ended"
        self._error = self._error or UpstreamError("upstream_cut", message)
        self._wake()

    def _cut(self, limit: int) -> bytes:
        data = bytes(self._body[:limit])
        del self._body[:limit]
        return data

    def _inflate(self, limit: int) -> bytes:
        assert self._inflater is not None
        try:
            data = self._inflater.unconsumed_tail or self._cut(limit)
            return b"" if self._inflater.eof else self._inflater.decompress(data, limit)
        except zlib.error as error:
            raise UpstreamError("upstream_invalid", "the upstream's gzip is corrupt") from error

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error
        if self._loop.time() - self._heard_at >= self._idle_s:
            message = f"the upstream sent nothing for {self._idle_s:g} s (see --idle-timeout)"
            raise UpstreamError("upstream_timeout", message)

    async def _wait(self) -> None:
        self._raise_if_failed()
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(self._heard_at + self._idle_s - self._loop.time(), self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, code: str, message: str) -> None:
        self._error = self._error or UpstreamError(code, message)
        self.close()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("upstream_invalid", "the upstream's reply is not valid HTTP")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _HEAD_BYTES:
                self._fail("upstream_invalid", "the upstream's headers are too long")
        elif len(self._body) >= _BUFFER_BYTES and not self._transport.is_closing():
            self._paused = True
            self._transport.pause_reading()
        if self._waiter:
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._polled:
            self._closed(in_order=exc is None)

    # httptools' callbacks

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # not a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self.status:
            return
        if self._parser.get_status_code() < 200:
            self.headers.clear()
            return
        self.status, self._complete = self._parser.get_status_code(), self._head_only
        self._ends_at_close = not (
            self.header(b"content-length") or self.header(b"transfer-encoding")
        )
        encoding = self.header(b"content-encoding").lower()
        if encoding in (b"gzip", b"x-gzip", b"deflate") and not self._head_only:
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        elif encoding not in (b"", b"identity") and not self._head_only:
            self._fail("upstream_invalid", "the upstream used a compression that was not offered")

    def on_body(self, body: bytes) -> None:
        if not (self._complete or self._error):
            self._body += body

    def on_message_complete(self) -> None:
        self._complete |= bool(self.status) and self._error is None
