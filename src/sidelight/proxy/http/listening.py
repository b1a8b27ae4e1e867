"""Accepts connections, gives each a task, and makes room when file descriptors run out."""

import asyncio
import heapq
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sidelight.proxy.http.connection import Connection, Request
from sidelight.proxy.http.errors import Refusal, out_of_files

log = logging.getLogger("sidelight.proxy")

_ACCEPTS_A_TURN = 8
_RETRY_S = 0.05
_STALE_S = 3
_EVICTIONS = 64


@dataclass
class Server:
    keep_time: Callable[[], None]
    head_timeout_s: float
    tls: ssl.SSLContext | None = None
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _connections: set[Connection] = field(default_factory=set)
    _stopping: bool = False
    _evicted_at: float = 0

    async def accept(
        self, listener: socket.socket, handle: Callable[[Request, Connection], Awaitable[None]]
    ) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                for turn in range(_ACCEPTS_A_TURN):
                    sock, address = listener.accept() if turn else await loop.sock_accept(listener)
                    self._tasks.add(task := loop.create_task(self._serve(sock, address[0], handle)))
                    task.add_done_callback(self._tasks.discard)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # the rest wait in the kernel's queue, and lose nothing
                self.make_room()
                await asyncio.sleep(_RETRY_S)

    def make_room(self) -> None:
        """Closes the connections that have kept the proxy waiting longest."""
        now = asyncio.get_running_loop().time()
        if now - self._evicted_at >= _RETRY_S:
            self._evicted_at = now
            stale = [c for c in self._connections if c.reading and now - c.heard_at > _STALE_S]
            for connection in heapq.nsmallest(_EVICTIONS, stale, key=lambda c: c.heard_at):
                connection.evict(out_of_files())

    async def finish(self, grace_s: float) -> None:
        """Lets the requests in progress end."""
        self._stopping = True
        for connection in self._connections:
            if connection.between_requests:
                connection.transport.close()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)

    async def _serve(
        self,
        sock: socket.socket,
        address: str,
        handle: Callable[[Request, Connection], Awaitable[None]],
    ) -> None:
        self.keep_time()
        loop, client = asyncio.get_running_loop(), Connection(address, self.keep_time)
        try:
            await loop.connect_accepted_socket(lambda: client, sock, ssl=self.tls)
        except OSError:  # a failed handshake
            return sock.close()
        self._connections.add(client)
        try:
            await self._converse(client, handle)
            if not self._stopping:
                await client.linger()
            await client.drain()
        except Exception:
            log.exception("a request failed inside the proxy")
            client.refuse(Refusal(500, "internal_error", "the request failed inside the proxy"))
        finally:
            self._connections.discard(client)
            client.task = None
            client.transport.close()

    async def _converse(
        self, client: Connection, handle: Callable[[Request, Connection], Awaitable[None]]
    ) -> None:
        loop = asyncio.get_running_loop()
        while True:
            timer = loop.call_later(self.head_timeout_s, client.transport.abort)
            try:
                request = await client.request()
            except Refusal as refusal:
                return client.refuse(refusal)
            finally:
                timer.cancel()
            await handle(request, client)
            if self._stopping or not client.reuse():
                return None
            await asyncio.sleep(0)
            await client.drain()
            self.keep_time()
