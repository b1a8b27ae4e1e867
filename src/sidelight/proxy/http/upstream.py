"""Requests to the upstream. Each has its own connection, so closing it cancels the generation."""

import asyncio
import errno
import logging
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from sidelight.errors import SidelightError
from sidelight.proxy.http.errors import UpstreamError, out_of_files
from sidelight.proxy.http.headers import Headers
from sidelight.proxy.http.reply import Reply

log = logging.getLogger("sidelight.proxy")

KEEP_BODY_S = 3
"""How long a large request stays in memory, in case it must be sent again."""
SMALL_BYTES = 64 * 1024
_CONNECT_S = 10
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
            raise SidelightError("--upstream holds a password; each client sends its own key")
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
        """Adds those of this origin's parameters that the client did not give."""
        if not self.query:
            return target
        path, _, query = target.partition(b"?")
        given = query.split(b"&") if query else []
        names = {pair.partition(b"=")[0] for pair in given}
        ours = [p for p in self.query.encode().split(b"&") if p.partition(b"=")[0] not in names]
        return path + b"?" + b"&".join(given + ours)

    def redirected(self, target: bytes, location: bytes) -> "tuple[Origin, bytes] | None":
        """Where a redirect leads, if clients' keys may follow: to this host, and not out of TLS."""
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
        keep_time: Callable[[], None] = lambda: None,
    ) -> None:
        self.origin, self._idle_s, self._keep_time = origin, idle_s, keep_time
        self._tls = cache(lambda: ssl.create_default_context(cafile=ca_file))
        if origin.tls:
            self._tls()

    async def ask(self, method: str, target: bytes, headers: Headers, body: bytearray) -> Reply:
        """A reply whose headers have come, which the caller closes. `body` may be emptied."""
        origin, target, size = self.origin, self.origin.with_query(target), len(body)
        for _ in range(_MOST_REDIRECTS):
            reply = await self._ask_once(origin, method, target, headers, body)
            if reply.status not in _REDIRECTS:
                return reply
            if not (further := origin.redirected(target, reply.header(b"location"))):
                log.warning("the upstream sends clients to another host, round the proxy")
                return reply
            reply.close()
            origin, target = further
            if reply.status == 303 and method != "HEAD":
                method, body, size = "GET", bytearray(), 0
            elif len(body) < size:
                raise UpstreamError("upstream_invalid", "the upstream redirected too late")
        raise UpstreamError("upstream_invalid", "the upstream redirects in a circle")

    async def _ask_once(
        self, origin: Origin, method: str, target: bytes, headers: Headers, body: bytearray
    ) -> Reply:
        lines = [
            b"%s %s HTTP/1.1" % (method.encode(), target),
            b"host: " + origin.authority.encode(),
            b"accept-encoding: identity",  # a compressor holds tokens back
            b"connection: close",
            *([b"content-length: %d" % len(body)] if body or method == "POST" else []),
            *(name + b": " + value for name, value in headers),
        ]
        reply = Reply(self._idle_s, self._keep_time, head_only=method == "HEAD")
        await self._connect(origin, reply)
        timer = None
        try:
            if len(body) <= SMALL_BYTES:
                await reply.send(b"\r\n".join([*lines, b"", body]))
            else:
                await reply.send(b"\r\n".join([*lines, b"\r\n"]))
                await reply.send(body)
                timer = asyncio.get_running_loop().call_later(KEEP_BODY_S, body.clear)
            await reply.head()
        except BaseException:
            reply.close()
            raise
        finally:
            if timer:
                timer.cancel()
        return reply

    async def _connect(self, origin: Origin, reply: Reply) -> None:
        try:
            async with asyncio.timeout(_CONNECT_S):
                await asyncio.get_running_loop().create_connection(
                    lambda: reply, origin.host, origin.port, ssl=self._tls() if origin.tls else None
                )
        except ssl.SSLCertVerificationError as error:
            message = "the upstream's certificate is not trusted (see --upstream-ca)"
            raise UpstreamError("upstream_unreachable", message) from error
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) or not _has_descriptor():
                raise out_of_files() from error
            raise UpstreamError("upstream_unreachable", "the upstream does not answer") from error
        finally:
            self._keep_time()


def _has_descriptor() -> bool:
    """A name lookup that lacks one says only that it failed."""
    try:
        socket.socket().close()
    except OSError:
        return False
    return True
