"""Reads requests out of a client's bytes, with no I/O.

llhttp, through httptools, checks each head. It gets nothing but the head, because httptools skips
the body of a request that offers an upgrade, as Java's client does, and does not say where a
message ended. A body of a stated length is counted off here, and h11 reads a chunked one.
"""

import re

import h11
import httptools

from sidelight.proxy.http.client import HttpRequest
from sidelight.proxy.http.errors import Refusal
from sidelight.proxy.http.headers import Headers

HEAD_BYTES = 64 * 1024
_LENGTH_DIGITS = 20
_MOST_HEADERS = 256
_END_OF_HEAD = re.compile(rb"\n\r?\n")  # llhttp then refuses a line that lacks its CR
_REQUEST_LINE = re.compile(rb"([A-Z-]+) ([!-~]+) HTTP/1\.([01])\r\n")
_ABSOLUTE_FORM = re.compile(rb"https?://[^/?#]+", re.IGNORECASE)
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n"


class RequestParser:
    """Parses the requests on one connection.

    Call `head` until it returns a request, then `body_part` until it returns None, and repeat.
    After a `Refusal`, nothing more can be read from the connection.
    """

    def __init__(self) -> None:
        self.unread = bytearray()
        """Bytes that have not been parsed yet. The caller appends to this what it receives."""
        self.is_http_1_1 = self.keeps_alive = self.expects_continue = False
        self._searched = self._body_bytes = 0
        self._chunks: h11.Connection | None = None

    @property
    def in_body(self) -> bool:
        return bool(self._body_bytes or self._chunks)

    @property
    def has_whole_body(self) -> bool:
        return not self._chunks and len(self.unread) >= self._body_bytes

    def head(self) -> HttpRequest | None:
        """Return the request's line and headers, or None if they have not all arrived yet."""
        unread = self.unread
        if unread.startswith((b"\r", b"\n")):  # some clients send a line end after a body
            unread[:] = unread.lstrip(b"\r\n")
        end = _END_OF_HEAD.search(unread, max(0, self._searched - 2), HEAD_BYTES)
        if end is None:
            if len(unread) >= HEAD_BYTES:
                raise Refusal(400, "invalid_http", "the request's headers are over 64 KiB")
            self._searched = len(unread)
            return None
        head, self._searched = bytes(unread[: end.end()]), 0
        del unread[: len(head)]
        return self._read_head(head)

    def body_part(self) -> bytes | None:
        """Return the body's next bytes: empty if more must arrive first, or None at its end."""
        if self._chunks:
            return self._read_chunk(self._chunks)
        if not self._body_bytes:
            return None
        part = bytes(self.unread[: self._body_bytes])
        del self.unread[: len(part)]
        self._body_bytes -= len(part)
        return part

    def _read_head(self, head: bytes) -> HttpRequest:
        if (line := _REQUEST_LINE.match(head)) is None:
            raise _invalid("its first line is not a request line of HTTP/1.0 or HTTP/1.1")
        headers, self.is_http_1_1 = _headers_of(head), line[3] == b"1"
        self._read_framing(headers)
        target = line[2]
        if not target.startswith(b"/") and (origin := _ABSOLUTE_FORM.match(target)):
            target = b"/" + target[origin.end() :].removeprefix(b"/")
        return HttpRequest(line[1].decode(), target, headers)

    def _read_framing(self, headers: Headers) -> None:
        hosts, codings = 0, []
        self.keeps_alive, self.expects_continue = self.is_http_1_1, False
        for name, value in headers:
            if name == b"host":
                hosts += 1
            elif name == b"content-length":  # llhttp allows only one, and none beside a coding
                if len(value) > _LENGTH_DIGITS:  # other parsers refuse it, or may cut it short
                    raise _invalid("its Content-Length has too many digits")
                self._body_bytes = int(value)
            elif name == b"transfer-encoding":
                codings.append(value.lower())
            elif name == b"connection":
                self.keeps_alive &= b"close" not in value.lower()
            elif name == b"expect":
                self.expects_continue = self.is_http_1_1 and value.lower() == b"100-continue"
        if hosts > 1 or (self.is_http_1_1 and not hosts):
            raise _invalid("it needs exactly one Host header")
        if codings:
            has_length = any(name == b"content-length" for name, _ in headers)
            if codings != [b"chunked"] or has_length or not self.is_http_1_1:
                raise _invalid("its body needs either a Content-Length or the chunked encoding")
            self._chunks = h11.Connection(h11.SERVER, HEAD_BYTES)
            self._chunks.receive_data(_CHUNKED_HEAD)
            self._chunks.next_event()

    def _read_chunk(self, chunks: h11.Connection) -> bytes | None:
        try:
            event = chunks.next_event()
            if event is h11.NEED_DATA and self.unread:
                chunks.receive_data(bytes(self.unread))
                self.unread.clear()
                event = chunks.next_event()
        except h11.RemoteProtocolError as error:
            raise _invalid("its chunked body is malformed") from error
        if isinstance(event, h11.EndOfMessage):
            self.unread[:0], self._chunks = chunks.trailing_data[0], None
            return None
        return bytes(event.data) if isinstance(event, h11.Data) else b""


class _Fields:
    """Collects a request's headers through httptools' callbacks."""

    def __init__(self) -> None:
        self.headers: Headers = []
        self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == _MOST_HEADERS:
            raise ValueError("too many headers")
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.complete = True


def _headers_of(head: bytes) -> Headers:
    fields = _Fields()
    try:
        httptools.HttpRequestParser(fields).feed_data(head)
    except httptools.HttpParserUpgrade:
        pass
    except httptools.HttpParserCallbackError as error:
        raise _invalid(f"it has over {_MOST_HEADERS} headers") from error
    except httptools.HttpParserError as error:
        raise _invalid(str(error)) from error  # llhttp's own fixed words
    if not fields.complete:
        raise _invalid("its headers do not end")
    return fields.headers


def _invalid(cause: str) -> Refusal:
    return Refusal(400, "invalid_http", f"the request is not valid HTTP: {cause}")
