"""One end of a link: a WebSocket that sends one frame on every tick, and nothing in between."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import Protocol, Side, State

from sidelight.proxy.link import rates
from sidelight.proxy.link.clock import SUBTICK_S
from sidelight.proxy.link.streams import LinkError, Streams
from sidelight.proxy.shaping.scheduler import Scheduler

PATH = "/v1/sidelight/link"
"""The WebSocket path for `sidelight connect`. It is under /v1, so a gateway's API rules apply."""
SUBPROTOCOL = "sidelight-link.1"
FRAME_HEADER = "sidelight-frame-bytes"

_SILENT_TICKS = 10 * rates.TICKS_A_SECOND
_SPARE_FRAMES, _CLOCK_ERROR = 64, 1.01
_UNSENT_BYTES = 32 * 1024
_MASK_BYTES = 4
_GATHER_S = rates.TICK_MS / 1000 - 2 * SUBTICK_S
"""The time from sending one frame until streams read their upstreams for the next frame."""


class Wire(asyncio.Protocol):
    # A worker touches every link twice a tick, and slots keep a link in few cache lines.
    __slots__ = (
        *("_fragments", "_frame", "_gather_at", "_gathering", "_heard_tick", "_is_server"),
        *("_ladder", "_linger_s", "_loop", "_masked_header", "_opened_at", "_put_off"),
        *("_received", "_sizes", "_stalled", "_ticks", "_transport", "_unparsed_bytes"),
        *("_used_tick", "_websocket", "handshake", "make", "over", "send_due_frames"),
        *("streams", "write"),
    )

    def __init__(
        self,
        websocket: Protocol,
        streams: Streams,
        frame_bytes: int,
        send_due_frames: Callable[[], None],
        linger_s: int | None = None,
    ) -> None:
        """If `linger_s` is given, this end closes the link after it has been idle that long."""
        self.streams, self._websocket, self.send_due_frames = streams, websocket, send_due_frames
        self._loop = asyncio.get_running_loop()
        self.handshake: asyncio.Future[Response | None] = self._loop.create_future()
        """Resolves to the HTTP response to the client's handshake, or to None if none came."""
        self.over = asyncio.Event()
        self._ladder, self._sizes = rates.FrameSizer(frame_bytes), rates.frame_sizes(frame_bytes)
        self._linger_s, self._opened_at = linger_s, self._loop.time()
        self._ticks = self._heard_tick = self._used_tick = self._received = 0
        self._frame = self._fragments = self._put_off = b""
        self._stalled, self._is_server = False, websocket.side is Side.SERVER
        masked = Frame(Opcode.BINARY, bytes(frame_bytes)).serialize(mask=True)
        self._masked_header = masked[: -frame_bytes - _MASK_BYTES]
        self._unparsed_bytes = 0
        """The bytes received so far of a client's frame that has only partly arrived."""
        self._gathering: list[asyncio.Future[None]] = []
        self._gather_at = 0.0
        self.make: Callable[[], None] = self._make
        self.write: Callable[[], int | None] = self._write

    @property
    def takes_requests(self) -> bool:
        return self._websocket.state is State.OPEN and not (
            self.streams.retired or self.over.is_set()
        )

    def start(self, scheduler: Scheduler, first_frame_in_s: float) -> None:
        scheduler.join(self, first_frame_in_s - rates.TICK_MS / 1000)

    def gathering(self) -> asyncio.Future[None]:
        """Return a future that completes shortly before the next frame is built."""
        if not self._gathering and (wait_s := self._gather_at - self._loop.time()) > 0:
            self._loop.call_later(wait_s, self._gather)
        self._gathering.append(self._loop.create_future())
        return self._gathering[-1]

    def end(self, cause: str) -> None:
        """Close the link, and fail every request in flight with `cause`."""
        if not self.over.is_set():
            self.over.set()
            self.make = self.write = _off_the_clock
            self.streams.fail(cause)
            self._transport.abort()
        if not self.handshake.done():
            self.handshake.set_result(None)

    def _gather(self) -> None:
        waiting, self._gathering, self._gather_at = self._gathering, [], 0
        for future in waiting:
            if not future.done():
                future.set_result(None)

    def _make(self) -> None:
        second, tick_in_second = divmod(self._ticks, rates.TICKS_A_SECOND)
        self._ticks += 1
        if self._ticks - self._heard_tick > _SILENT_TICKS:
            return self.end(
                f"nothing came for {_SILENT_TICKS // rates.TICKS_A_SECOND} s from the other end"
            )
        if self.streams:
            self._used_tick = self._ticks
        if self._stalled or self._websocket.state is not State.OPEN:
            return None  # the network is slower than the link, which says nothing of its content
        if not tick_in_second:
            self._ladder.review(second, self.streams.backlog_bytes)
        if not tick_in_second and self._is_due_to_close(second):
            self._websocket.send_close(CloseCode.NORMAL_CLOSURE)
        elif self._is_server:  # its frames are not masked, so all of one size start alike
            header, self._frame = _padding_frame(size := self._ladder.size)
            if not self.streams.has_nothing_to_send:
                self._frame = header + self.streams.pack(size)
            return None
        else:
            self._websocket.send_binary(self.streams.pack(self._ladder.size))
        self._frame = b"".join(self._websocket.data_to_send())
        return None

    def _is_due_to_close(self, second: int) -> bool:
        if self._linger_s is None or self.streams:
            return False
        used_s = self._used_tick / rates.TICKS_A_SECOND
        return self.streams.retired or second >= rates.closes_at_s(used_s, self._linger_s)

    def _write(self) -> int:
        frame, self._frame = self._frame, b""
        if frame and not self._transport.is_closing():
            self._transport.write(frame)
        self._gather_at = self._loop.time() + _GATHER_S
        if self._gathering:
            self._loop.call_later(_GATHER_S, self._gather)
        if self._put_off:
            self._loop.call_soon(self.data_received, b"")
        return len(frame)

    def _on_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.CLOSE:
            raise LinkError("the other end closed it")
        if frame.opcode not in (Opcode.BINARY, Opcode.CONT):
            return
        data = self._fragments + frame.data
        self._fragments = b"" if frame.fin else data
        if frame.fin:
            self._count_frame(len(data))
            self.streams.unpack(data)

    def _count_frame(self, size: int) -> None:
        self._heard_tick, self._received = self._ticks, self._received + 1
        due = (self._loop.time() - self._opened_at) * rates.TICKS_A_SECOND * _CLOCK_ERROR
        if size not in self._sizes or self._received > due + _SPARE_FRAMES:
            raise LinkError(
                "the other end sent frames of the wrong size, or faster than the link's rate"
            )

    def _skip_padding(self, data: bytes) -> bytes:
        """Count the masked padding frames of the smallest size that start `data`. Return the rest.

        Most frames are such, and parsing them would take a quarter of the proxy's time. A worker
        that has fallen behind reads several at once, and must not become slower for it.
        """
        if self._unparsed_bytes or self._fragments:
            return data
        at, size, header = 0, self._sizes[0], self._masked_header
        mask, payload = len(header), len(header) + _MASK_BYTES
        while (
            len(data) - at >= payload + size
            and data.startswith(header, at)
            and data[at + mask] == data[at + payload]  # so the first record is padding
        ):
            self._count_frame(size)
            at += payload + size
        return data[at:]

    def _parse(self, data: bytes) -> None:
        websocket = self._websocket
        websocket.receive_data(data)
        self._unparsed_bytes += len(data)
        if replies := b"".join(websocket.data_to_send()):  # to a gateway's ping, or to a close
            if self._stalled:
                raise LinkError("the other end has stopped reading")
            self._transport.write(replies)
        for event in websocket.events_received():
            if isinstance(event, Frame):
                size = len(event.data)
                self._unparsed_bytes -= size + (6 if size < 126 else 8 if size < 2**16 else 14)
                self._on_frame(event)
            elif isinstance(event, Response) and not self.handshake.done():
                self.handshake.set_result(event)
        if websocket.parser_exc or websocket.handshake_exc:
            raise LinkError("the other end does not speak the link's protocol")

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # On a slow network, padding that is queued for it would delay the requests behind it.
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)
        with suppress(AttributeError, OSError):
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        self.send_due_frames()
        data, self._put_off = self._put_off + data, b""
        if self._frame:  # the work that these bytes start must not move the frame that is due
            self._put_off = data
        elif data and not self.over.is_set():
            try:
                if rest := self._skip_padding(data) if self._is_server else data:
                    self._parse(rest)
            except LinkError as error:
                self.end(str(error))

    def pause_writing(self) -> None:
        self._stalled = True

    def resume_writing(self) -> None:
        self._stalled = False

    def connection_lost(self, exc: Exception | None) -> None:
        self._frame = b""
        self.data_received(b"")
        self.end("its connection was closed")


@lru_cache(8)
def _padding_frame(size: int) -> tuple[bytes, bytes]:
    """Return the header of the proxy's frames of `size` bytes, and a whole frame of padding."""
    frame = Frame(Opcode.BINARY, bytes(size)).serialize(mask=False)
    return frame[:-size], frame


def _off_the_clock() -> None:
    pass
