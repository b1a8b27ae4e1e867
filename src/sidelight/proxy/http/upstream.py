"""Requests to the upstream. Each has its own connection, so closing it cancels the generation."""

import asyncio
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from sidelight.errors import SidelightError
from sidelight.proxy.http.reply import Headers, Reply, UpstreamError

_CONNECT_S = 10


@dataclass(frozen=True)
class Origin:
    host: str
    port: int
    base_path: str
    tls: bool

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
        if parts.scheme not in ("http", "https") or not host or not parts.path.isascii():
            raise SidelightError(f"--upstream is not an http or https URL; {advice}")
        tls = parts.scheme == "https"
        return cls(host, port or (443 if tls else 80), parts.path.rstrip("/"), tls)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"


class Upstream:
    def __init__(self, origin: Origin, idle_s: float, ca_file: Path | None = None) -> None:
        self.origin, self._idle_s = origin, idle_s
        self._tls = ssl.create_default_context(cafile=ca_file) if origin.tls else None

    async def send(self, method: str, target: bytes, headers: Headers, body: bytes) -> Reply:
        """Sends a request; the caller closes the reply."""
        reply = Reply(self._idle_s, head_only=method == "HEAD")
        try:
            async with asyncio.timeout(_CONNECT_S):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: reply, self.origin.host, self.origin.port, ssl=self._tls
                )
        except ssl.SSLCertVerificationError as error:
            message = "the upstream's certificate is not trusted (see --upstream-ca)"
            raise UpstreamError("upstream_unreachable", message) from error
        except OSError as error:
            raise UpstreamError("upstream_unreachable", "the upstream does not answer") from error
        lines = [
            b"%s %s HTTP/1.1" % (method.encode(), target),
            b"host: " + self.origin.authority.encode(),
            b"accept-encoding: identity",  # a compressor holds tokens back
            b"connection: close",
            *([b"content-length: %d" % len(body)] if body or method == "POST" else []),
            *(name + b": " + value for name, value in headers),
        ]
        if not transport.is_closing():
            transport.write(b"\r\n".join([*lines, b"", body]))
        return reply
