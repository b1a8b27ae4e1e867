"""Sends requests to the upstream.

Each request in flight has its own connection, and closing that connection cancels the generation.
"""

import asyncio
import errno
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from sidelight.errors import SidelightError
from sidelight.proxy.http.errors import UpstreamError, out_of_files
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.pool import Pool
from sidelight.proxy.http.reply import Reply
from sidelight.proxy.http.resolver import Resolver

_KEEP_BODY_S = 3
"""How long a large request stays in memory, in case it must be sent again."""
SMALL_BYTES = 64 * 1024
_CONNECT_S = 10
_CROSSING_S = 0.5
_PRINTABLE = re.compile(r"[!-~]*")
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 8


@dataclass(frozen=True)
class Origin:
    host: str
    port: int
    base_path: str
    tls: bool
    query: str = ""

    @classmethod
    def parse(cls, url: str) -> "Origin":
        advice = "give a URL such as http://127.0.0.1:8080"
        try:
            parts = urlsplit(url)
            port, host = parts.port, (parts.hostname or "").encode("idna").decode()
        except ValueError as error:
            raise SidelightError(f"--upstream has a bad host or port; {advice}") from error
        if parts.username is not None:
            raise SidelightError(
                "--upstream holds a password; remove it, since each client sends its own key"
            )
        if (
            parts.scheme not in ("http", "https")
            or not host
            or not _PRINTABLE.fullmatch(parts.path + parts.query)
        ):
            raise SidelightError(f"--upstream is not an http or https URL; {advice}")
        tls = parts.scheme == "https"
        return cls(host, port or (443 if tls else 80), parts.path.rstrip("/"), tls, parts.query)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    def with_query(self, target: bytes) -> bytes:
        """Return `target` plus the upstream URL's query parameters that the client omitted."""
        if not self.query:
            return target
        path, _, query = target.partition(b"?")
        given = query.split(b"&") if query else []
        names = {pair.partition(b"=")[0] for pair in given}
        ours = [p for p in self.query.encode().split(b"&") if p.partition(b"=")[0] not in names]
        return path + b"?" + b"&".join(given + ours)

    def redirected(self, target: bytes, location: bytes) -> "tuple[Origin, bytes] | None":
        """Return a redirect's origin and target, or None if clients' keys must not follow it.

        They may follow only if it stays on this host and does not drop TLS.
        """
        asked = f"{'https' if self.tls else 'http'}://{self.authority}{target.decode('latin-1')}"
        with suppress(SidelightError, ValueError):
            url = urljoin(asked, location.decode("latin-1"))
            origin, path = Origin.parse(url), urlsplit(url).path or "/"
            if location and origin.host == self.host and origin.tls >= self.tls:
                return origin, f"{path}?{origin.query}".removesuffix("?").encode()
        return None


class Upstream:
    def __init__(
        self,
        origin: Origin,
        idle_s: float,
        ca_file: Path | None = None,
        send_due_frames: Callable[[], None] = lambda: None,
    ) -> None:
        self.origin, self._idle_s, self._send_due_frames = origin, idle_s, send_due_frames
        self._tls = cache(lambda: ssl.create_default_context(cafile=ca_file))
        self._resolver, self._pool = Resolver(origin.host), Pool()
        if origin.tls:
            self._tls()

    def close(self) -> None:
        self._pool.close()

    async def ask(
        self,
        method: str,
        target: bytes,
        headers: Headers,
        body: bytearray,
        tenant: str | None = None,
        forget: Callable[[], None] | None = None,
    ) -> Reply:
        """Send a request, and return the reply once its headers arrive.

        The caller must close it.

        If `tenant` is given, its connections are reused, and a redirect that cannot be followed is
        an error. If the reply is slow, `forget` is called a few seconds after the body was sent, so
        that the caller can free the body.
        """
        origin, target, size = self.origin, self.origin.with_query(target), len(body)
        for _ in range(_MOST_REDIRECTS):
            head = _head(origin, method, target, headers, size, keep_alive=tenant is not None)
            reply = await self._ask_once(origin, head, body, tenant, forget)
            if reply.status not in _REDIRECTS:
                return reply
            further = origin.redirected(target, reply.header(b"location"))
            if not further and tenant is None:
                return reply
            reply.close()
            if not further:  # a client that followed it would be neither shaped nor isolated
                raise UpstreamError(
                    "upstream_invalid",
                    "the upstream redirected to another host or away from TLS; set --upstream to "
                    "the final address",
                )
            origin, target = further
            if reply.status == 303 and method != "HEAD":
                method, body, size = "GET", bytearray(), 0
            elif len(body) < size:
                raise UpstreamError(
                    "upstream_invalid",
                    "the upstream redirected too late: the proxy had already freed the request's "
                    "body; set --upstream to the final address",
                )
        raise UpstreamError(
            "upstream_invalid", "the upstream redirected too many times; check the --upstream URL"
        )

    async def _ask_once(
        self,
        origin: Origin,
        head: bytes,
        body: bytearray,
        tenant: str | None,
        forget: Callable[[], None] | None,
    ) -> Reply:
        key, loop = (tenant, origin.port, origin.tls), asyncio.get_running_loop()
        keep = None if tenant is None else partial(self._pool.keep, key)
        new_reply = partial(
            Reply,
            self._idle_s,
            self._send_due_frames,
            head_only=head.startswith(b"HEAD "),
            keep=keep,
        )
        if transport := self._pool.take(key):
            transport.set_protocol(reply := new_reply())
            reply.connection_made(transport)
            sent_at_s, size = loop.time(), len(body)
            try:
                return await _exchange(reply, head, body, forget)
            except UpstreamError:
                # The upstream closed an idle connection just as the request was on its way.
                crossed = reply.closed_unanswered and loop.time() - sent_at_s < _CROSSING_S
                if not crossed or len(body) < size:
                    raise
        return await _exchange(await self._connect(origin, new_reply), head, body, forget)

    async def _connect(self, origin: Origin, new_reply: Callable[[], Reply]) -> Reply:
        tried: set[str] = set()
        deadline_s = asyncio.get_running_loop().time() + _CONNECT_S
        try:
            for after_a_failure in (False, True):
                found = await self._resolver.addresses(after_a_failure=after_a_failure)
                untried = [address for address in found if address not in tried]
                for index, address in enumerate(untried):
                    tried.add(address)
                    left_s = deadline_s - asyncio.get_running_loop().time()
                    limit_s = max(1, left_s / (len(untried) - index))
                    if reply := await self._connect_to(address, origin, new_reply, limit_s):
                        self._resolver.prefer(address)
                        return reply
        finally:
            self._send_due_frames()
        if not _has_descriptor():
            self._pool.close()
            raise out_of_files()
        cause = "does not answer" if tried else "has a name that cannot be looked up"
        raise UpstreamError(
            "upstream_unreachable",
            f"the upstream {cause}; check that it is running at the --upstream address",
        )

    async def _connect_to(
        self, address: str, origin: Origin, new_reply: Callable[[], Reply], limit_s: float
    ) -> Reply | None:
        tls, name = (self._tls(), origin.host) if origin.tls else (None, None)
        try:
            async with asyncio.timeout(limit_s):
                _, reply = await asyncio.get_running_loop().create_connection(
                    new_reply, address, origin.port, ssl=tls, server_hostname=name
                )
        except ssl.SSLCertVerificationError as error:
            message = "the upstream's certificate is not trusted (see --upstream-ca)"
            raise UpstreamError("upstream_unreachable", message) from error
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._pool.close()
                raise out_of_files() from error
            return None
        return reply


def _head(
    origin: Origin, method: str, target: bytes, headers: Headers, size: int, *, keep_alive: bool
) -> bytes:
    lines = [
        b"%s %s HTTP/1.1" % (method.encode(), target),
        b"host: " + origin.authority.encode(),
        b"accept-encoding: identity",  # a compressor holds tokens back
        *([] if keep_alive else [b"connection: close"]),
        *([b"content-length: %d" % size] if size or method == "POST" else []),
        *(name + b": " + value for name, value in headers),
    ]
    return b"\r\n".join([*lines, b"\r\n"])


async def _exchange(
    reply: Reply, head: bytes, body: bytearray, forget: Callable[[], None] | None
) -> Reply:
    timer = None
    try:
        if len(body) <= SMALL_BYTES:
            await reply.send(head + body)
        else:
            await reply.send(head)
            await reply.send(body)
        reply.has_whole_request = not reply.status
        if forget:
            timer = asyncio.get_running_loop().call_later(_KEEP_BODY_S, forget)
        await reply.head()
    except BaseException:
        reply.close()
        raise
    finally:
        if timer:
            timer.cancel()
    return reply


def _has_descriptor() -> bool:
    """Return whether a file descriptor is free.

    A DNS lookup that fails for lack of one does not say so.
    """
    try:
        socket.socket().close()
    except OSError:
        return False
    return True
