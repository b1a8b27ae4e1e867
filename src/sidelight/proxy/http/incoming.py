"""A client's request, read within the limits."""

import asyncio

from starlette.requests import Request

from sidelight.proxy.http.reply import Headers

_BODY_S = 60


class Refusal(Exception):
    """The proxy answers by itself, and the upstream never sees the request."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Incoming:
    def __init__(self, request: Request, body: bytes, *, path: str, opened: bool) -> None:
        query: bytes = request.scope["query_string"]
        self.target: bytes = request.scope["raw_path"] + (b"?" + query if query else b"")
        self.method = request.method
        self.headers: Headers = request.scope["headers"]
        self.address = request.client.host if request.client else ""
        self.path, self.opened = path, opened
        self._body = body

    def take_body(self) -> bytes:
        """The body, once: a long answer should not keep a large request in memory."""
        body, self._body = self._body, b""
        return body


async def read_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, "body_too_large", f"the request is over {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_S):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "body_timeout", f"the request took over {_BODY_S} s to arrive") from None
    return bytes(body)
