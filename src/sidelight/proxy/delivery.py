"""Writes an upstream's reply to the client: in frames, as one padded body, or as it comes."""

import asyncio
from dataclasses import dataclass
from itertools import count

from starlette.types import Send

from sidelight.proxy.http import headers
from sidelight.proxy.http.reply import Headers, Reply, UpstreamError
from sidelight.proxy.metrics import Metrics
from sidelight.proxy.policy.admission import Admission
from sidelight.proxy.shaping.answer import Answer, Piece, encode
from sidelight.proxy.shaping.pacing import Pacer
from sidelight.proxy.shaping.shaper import READ_BYTES_A_TICK, Shaper


class Client:
    """The response side of one request."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = self.finished = False

    async def start(self, status: int, fields: Headers) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def write(self, body: bytes, *, last: bool = False) -> None:
        self.finished = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def whole(self, status: int, fields: Headers, body: bytes) -> None:
        await self.start(status, [*fields, (b"content-length", b"%d" % len(body))])
        await self.write(body, last=True)


@dataclass(frozen=True)
class Shaped:
    """Delivers one answer on its profile's clock."""

    client: Client
    pacer: Pacer
    metrics: Metrics
    admission: Admission

    async def stream(self, reply: Reply, answer: Answer, frame_scale: int) -> None:
        client, pacer, tick_s = self.client, self.pacer, self.pacer.profile.tick_ms / 1000
        shaper, fields = Shaper(pacer.profile, frame_scale), _stream_headers(reply)
        reply.poll_only()
        missed = int((pacer.elapsed_s + pacer.lead_s) / tick_s)  # spent waiting for the headers
        for _ in range(missed):
            shaper.tick()
        late_s = None
        for tick in count(missed + 1):
            await pacer.to_make(tick * tick_s)
            if late_s is not None:
                self._count(shaper, late_s)
            if not (answer.over or shaper.full):
                shaper.add(_arrived(reply, answer, merged=shaper.caught_up))
                if answer.over:
                    shaper.end()
                    reply.close()
            if not (frame := shaper.tick()):
                continue
            await pacer.to_write(tick * tick_s)
            late_s = pacer.elapsed_s - tick * tick_s
            if not client.started:
                await client.start(reply.status, fields)
            # A failed answer also lacks HTTP's last chunk, for clients that ignore error events.
            await client.write(frame, last=shaper.done and not answer.failure)
            if shaper.done:
                self._count(shaper, late_s)
                return

    async def whole(self, status: int, fields: Headers, body: bytes) -> None:
        """Trailing spaces, which JSON ignores, fill the body's bucket."""
        profile, pacer = self.pacer.profile, self.pacer
        padded = body.ljust(profile.size_bytes.round_up(len(body)))
        waits = profile.length_ms if status < 400 else profile.start_ms
        await pacer.to_write(waits.round_up((pacer.elapsed_s + pacer.lead_s) * 1000) / 1000)
        await self.client.whole(status, fields + headers.UNTOUCHED, padded)
        self.metrics.sent_bytes.inc(len(padded))

    def _count(self, shaper: Shaper, late_s: float) -> None:
        self.metrics.sent_bytes.inc(shaper.frame_bytes)
        self.metrics.tick_error.observe(late_s)
        # Anything later is one stream catching up after its client stopped reading.
        self.admission.note_tick(min(late_s, self.pacer.profile.tick_ms / 1000))
        if shaper.full:
            self.metrics.behind.inc()


@dataclass(frozen=True)
class Unshaped:
    """Delivers one answer as it comes, after a wait before its first packet."""

    client: Client
    jitter_s: float

    async def stream(self, reply: Reply, answer: Answer, frame_scale: int) -> None:
        client = self.client
        while not answer.over:
            try:
                data = await reply.read()
                pieces = answer.end() if data is None else answer.feed(data)
            except UpstreamError as error:
                pieces = answer.fail(error.code, str(error))
            if pieces and not client.started:
                await asyncio.sleep(self.jitter_s)
                await client.start(reply.status, _stream_headers(reply))
            for piece in pieces:
                await client.write(encode(piece.event))
            await asyncio.sleep(0)
        if not answer.failure:
            await client.write(b"", last=True)

    async def whole(self, status: int, fields: Headers, body: bytes) -> None:
        await asyncio.sleep(self.jitter_s)
        await self.client.whole(status, fields, body)


async def untouched(reply: Reply, client: Client) -> None:
    await client.start(reply.status, headers.to_client(reply.headers))
    while data := await reply.read():
        await client.write(data)
        await asyncio.sleep(0)
    await client.write(b"", last=True)


def _stream_headers(reply: Reply) -> Headers:
    return headers.to_client(reply.headers) + headers.UNTOUCHED


def _arrived(reply: Reply, answer: Answer, *, merged: bool) -> list[Piece]:
    try:
        data = reply.take(READ_BYTES_A_TICK)
    except UpstreamError as error:
        return answer.fail(error.code, str(error))
    pieces = answer.feed(data or b"", merged=merged)
    return pieces + answer.end() if reply.exhausted else pieces
