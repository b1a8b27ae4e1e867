"""An upstream that plays timed writes, and clients that log the kernel's arrival times. Linux only.

Both are bare sockets in one process, so that they take little from the proxy being measured.
"""

import asyncio
import json
import socket
import struct
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

from sidelight.protocols import sse

SO_TIMESTAMPNS = 35
HELLO = b'{"stream":true,"messages":[{"role":"user","content":"Hello"}]}'
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def steady_answer(tokens, per_second=50, first_s=0.1):
    """Timed writes in llama.cpp's chat envelope; token n reads " n" in four bytes."""

    def event(n, delta, finish=None):
        body = {
            "choices": [{"finish_reason": finish, "index": 0, "delta": delta}],
            "created": 1798227205 + int(n / per_second),
            "id": "chatcmpl-" + "x" * 32,
            "model": "lab",
            "system_fingerprint": "b1-0000000",
            "object": "chat.completion.chunk",
        }
        return b"data: %s\n\n" % json.dumps(body, separators=(",", ":")).encode()

    writes = [event(n, {"content": f" {n % 1000:03}"}) for n in range(tokens)]
    writes[0] = event(0, {"role": "assistant", "content": None}) + writes[0]
    writes.append(event(tokens, {}, "stop") + b"data: [DONE]\n\n")
    return [(first_s + n / per_second, data) for n, data in enumerate(writes)]


class Player(asyncio.Protocol):
    """Plays the script whose index is the request's query string."""

    def __init__(self, scripts):
        self.scripts, self.loop, self.script = scripts, asyncio.get_running_loop(), None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.startswith(b"POST"):
            self.script = self.scripts[int(data.split()[1].partition(b"?")[2])]
            self.began = time.monotonic()
            self.transport.write(HEAD)
            self.loop.call_later(self.script[0][0], self.write, 0)

    def write(self, step):
        if self.transport.is_closing():
            return
        data = self.script[step][1]
        self.transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        if step + 1 < len(self.script):
            wait_s = self.began + self.script[step + 1][0] - time.monotonic()
            self.loop.call_later(wait_s, self.write, step + 1)
        else:
            self.transport.write(b"0\r\n\r\n")


@asynccontextmanager
async def playing(sock, scripts):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Player(scripts), sock=sock.dup(), backlog=4096)
    try:
        yield
    finally:
        server.close()


def upstream_socket():
    sock = socket.create_server(("127.0.0.1", 0), backlog=4096)
    return sock, f"http://127.0.0.1:{sock.getsockname()[1]}"


@dataclass
class Seen:
    """One response. `chunks` holds (seconds since the request, an HTTP chunk)."""

    status: int = 0
    whole: bool = False
    request_bytes: int = 0
    wire_bytes: int = 0
    chunks: list = field(default_factory=list)
    at_s: float = 0
    _part: bytes = b""

    def on_body(self, body):
        self._part += body

    def on_chunk_complete(self):
        if self._part:
            self.chunks.append((self.at_s, self._part))
            self._part = b""

    def on_message_complete(self):
        self.whole = True


async def watch(url, script=0, after_s=0, body=HELLO):
    await asyncio.sleep(after_s)
    loop, seen = asyncio.get_running_loop(), Seen()
    parser, ended = httptools.HttpResponseParser(seen), loop.create_future()
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        head = b"POST /v1/chat/completions?%05d HTTP/1.1\r\nhost: x\r\n" % script
        began_ns = time.time_ns()
        sock.sendall(request := head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
        seen.request_bytes = len(request)

        def readable():
            data, extra, _, _ = sock.recvmsg(65536, 64)
            seconds, nanoseconds = (
                struct.unpack("ll", extra[0][2]) if extra else (0, time.time_ns())
            )
            seen.at_s = (seconds * 10**9 + nanoseconds - began_ns) / 1e9
            seen.wire_bytes += len(data)
            parser.feed_data(data)
            if seen.whole or not data:
                loop.remove_reader(sock.fileno())
                ended.set_result(None)

        loop.add_reader(sock.fileno(), readable)
        await ended
    seen.status = parser.get_status_code()
    return seen


def characters(writes):
    """The answer's text, and the time at which each of its characters could be read."""
    parser, text, times = sse.Parser(), "", []
    for at_s, data in writes:
        for event in parser.feed(data):
            choices = json.loads(event.data).get("choices") if event.data != "[DONE]" else None
            content = choices[0]["delta"].get("content") or "" if choices else ""
            text += content
            times += [at_s] * len(content)
    return text, times
