"""What the link costs, in front of a simulated engine whose times are exact.

python -m benchmarks.link.cost delay
python -m benchmarks.link.cost load [IDLE BUSY]
"""

import asyncio
import json
import random
import sys
import time
from itertools import count
from pathlib import Path
from statistics import median, quantiles

import httpx
import numpy as np
import psutil
import uvloop
from websockets.client import ClientProtocol
from websockets.protocol import State

from benchmarks.proxy.loopback_rig import (
    HEAD,
    characters,
    playing,
    steady_answer,
    upstream_socket,
    watch,
)
from sidelight.proxy.connect import link_uri
from sidelight.proxy.launch import connected, running
from sidelight.proxy.link import history, rates
from sidelight.proxy.link.responses import ResponseReader
from sidelight.proxy.link.streams import Kind, Streams
from sidelight.proxy.link.wire import FRAME_HEADER, SUBPROTOCOL
from sidelight.proxy.server import allow_sockets

BOOK = Path(__file__).parents[3] / "shared" / "data" / "books" / "war-and-peace.txt"
LATE = ("0.002", "0.005", "0.01", "0.02", "+Inf")
STEP = steady_answer(35, first_s=0.2)
"""0.9 s for each step of the agent loop."""


async def agent_loop(url, prompt, key):
    messages, began = [{"role": "user", "content": prompt}], time.monotonic()
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        for step in range(10):
            response = await client.post(
                f"{url}/v1/chat/completions?0",
                json={"stream": True, "messages": messages},
                headers={"authorization": f"Bearer {key}"},
            )
            assert response.text.endswith("[DONE]\n\n")
            result = prompt[step * 700 :][:1000][::-1]
            messages += [
                {"role": "assistant", "content": "ok"},
                {"role": "user", "content": result},
            ]
    return time.monotonic() - began


async def delay():
    script, (sock, engine) = steady_answer(40), upstream_socket()
    with running(engine) as proxy, connected(proxy.url) as (local, _):
        async with playing(sock, [STEP, script]):
            urls = {"direct": engine, "proxy": proxy.url, "link": local}
            seen = {name: [] for name in urls}
            for _ in range(30):
                batch = [watch(url, 1, random.random() * 0.25) for url in urls.values()]
                for name, each in zip(urls, await asyncio.gather(*batch), strict=True):
                    seen[name].append((characters(each.chunks)[1][0], each.at_s))
            for at, moment in enumerate(("first token", "end")):
                direct_s = median(times[at] for times in seen["direct"])
                for name in ("proxy", "link"):
                    added = quantiles([1000 * (t[at] - direct_s) for t in seen[name]], n=10)
                    print(f"{name}, {moment}: +{added[4]:.0f} ms, 90th percentile +{added[8]:.0f}")
            book = BOOK.read_text()
            for kind, prompts in {
                "prose": [book[n * 50_000 :][:50_000] for n in range(1, 3)],
                "random hex": [random.randbytes(25_000).hex() for _ in range(1)],
            }.items():
                for prompt in prompts:
                    loops = [agent_loop(url, prompt, random.random()) for url in urls.values()]
                    direct_s, *others = await asyncio.gather(*loops)
                    ratios = ", ".join(f"{each / direct_s:.2f}×" for each in others)
                    print(f"agent loop, {kind}: {direct_s:.1f} s direct; proxy, link: {ratios}")


class CheapLink(asyncio.Protocol):
    """A `connect` that does as little as it can, so that the other core can run 1,500 of them."""

    def __init__(self, uri):
        self.websocket = ClientProtocol(uri, subprotocols=[SUBPROTOCOL])
        self.streams, self.stream, self.received = Streams(), None, 0
        self.reads, self.is_lost, self.next_frame = [], False, None

    def connection_made(self, transport):
        self.transport, request = transport, self.websocket.connect()
        request.headers[FRAME_HEADER] = str(rates.FRAME_BYTES)
        self.websocket.send_request(request)
        transport.write(b"".join(self.websocket.data_to_send()))

    def data_received(self, data):
        self.received += len(data)
        if self.websocket.state is State.CONNECTING:
            self.websocket.receive_data(data)
        elif self.reads is not None:
            self.reads.append(data)

    def connection_lost(self, _):
        self.is_lost = True

    def ask(self, key):
        body = json.dumps({"stream": True, "messages": [{"role": "user", "content": "Hello"}]})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}"
        request = f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        self.stream = self.streams.open()
        self.stream.write(history.NO_TOKEN + history.new_token() + history.compressed(request, b""))
        self.websocket.send_binary(self.streams.pack(rates.FRAME_BYTES))
        self.next_frame = b"".join(self.websocket.data_to_send())

    async def text(self):
        """What came, read only once the measurement is over."""
        if self.reads:
            self.websocket.receive_data(b"".join(self.reads))
        for event in self.websocket.events_received():
            self.streams.unpack(getattr(event, "data", b""))
        if not self.stream or self.stream.ending is not Kind.END:
            return None
        _, *parts = ResponseReader().feed(await self.stream.read())
        return characters([(0, b"".join(parts))])[0]


class CheapEngine(asyncio.Protocol):
    """Its streams share one timer."""

    def __init__(self, writing, script):
        self.writing, self.chunks = writing, iter(script)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if data.startswith(b"POST"):
            self.transport.write(HEAD)
            self.writing.append(self)


async def every(seconds, work):
    loop = asyncio.get_running_loop()
    began = loop.time()
    for turn in count():
        if (wait_s := began + turn * seconds - loop.time()) > 0 or not turn % 4:
            await asyncio.sleep(wait_s)
        work(turn)


async def load(idle=1000, busy=500, tokens=800):
    allow_sockets(4 * (idle + busy))
    script, (sock, engine) = steady_answer(tokens), upstream_socket()
    chunks = [*(b"%x\r\n%s\r\n" % (len(data), data) for _, data in script), b"0\r\n\r\n"]
    loop, links, writing, written = asyncio.get_running_loop(), [], [], [0]
    await loop.create_server(lambda: CheapEngine(writing, chunks), sock=sock, backlog=4096)
    with running(engine) as proxy:
        uri, worker = link_uri(proxy.url, allow_http=False), psutil.Process(proxy.process.pid)
        masker = ClientProtocol(uri, state=State.OPEN)
        masker.send_binary(bytes(rates.FRAME_BYTES))
        (idle_frame,) = masker.data_to_send()

        def send_frames(turn):
            for link in links[turn % 8 :: 8]:
                if link.websocket.state is State.OPEN and not link.is_lost:
                    link.transport.write(link.next_frame or idle_frame)
                    link.next_frame = None

        def send_tokens(turn):
            for stream in writing[turn % 4 :: 4]:
                if (chunk := next(stream.chunks, None)) and not stream.transport.is_closing():
                    stream.transport.write(chunk)
                    written[0] += 1

        def sample():
            late = [proxy.metric("tick_error_seconds_bucket", le=le) for le in LATE]
            return [time.monotonic(), sum(worker.cpu_times()[:2]), time.process_time(), *late]

        async def samples():
            taken = await asyncio.to_thread(sample)
            return [*taken, sum(link.received for link in links), written[0]]

        clocks = [every(rates.TICK_MS / 8000, send_frames), every(0.005, send_tokens)]
        clocks = list(map(asyncio.create_task, clocks))
        for number in range(idle + busy):
            _, link = await loop.create_connection(lambda: CheapLink(uri), uri.host, uri.port)
            link.reads = [] if number >= idle and not number % 10 else None
            links.append(link)
            await asyncio.sleep(0.001)
        await asyncio.sleep(2)
        for number, link in enumerate(links[idle:]):
            if link.websocket.state is State.OPEN:
                link.ask(number)
            await asyncio.sleep(0.008)
        await asyncio.sleep(1)
        before, _, after = await samples(), await asyncio.sleep(8), await samples()
        memory, streams = worker.memory_info().rss, await asyncio.to_thread(proxy.metric, "streams")
        async with asyncio.timeout(120):  # the load may fall behind its own clock
            while await asyncio.to_thread(proxy.metric, "streams"):
                await asyncio.sleep(1)
        await asyncio.sleep(1)
        for clock in clocks:
            clock.cancel()
        lost, ended = (
            sum(link.is_lost for link in links),
            proxy.metric("requests_total", outcome="ok"),
        )
        for link in links:
            link.transport.abort()
    wall_s, cpu_s, own_s, *late, beats, size, sent = np.subtract(after, before)
    texts = [await link.text() for link in links if link.reads is not None]
    print(f"{len(links)} links, with {streams:.0f} streams: {lost} lost, {ended:.0f} answers ended")
    print(f"  {texts.count(characters(script)[0])} of {len(texts)} sampled answers are intact")
    print(f"  {cpu_s / wall_s:.0%} of a core, {memory / 1e6:.0f} MB")
    print(f"  {sent / wall_s / busy:.0f} tokens a second on each busy link")
    print(f"  the load itself took {own_s / wall_s:.0%} of a core")
    print(f"  {size / wall_s / len(links):,.0f} bytes a second from the proxy on each link")
    print("  beats done within 2, 5, 10, 20 ms:", ", ".join(f"{n / beats:.1%}" for n in late))


if __name__ == "__main__":
    uvloop.run({"delay": delay, "load": load}[sys.argv[1]](*map(int, sys.argv[2:])))
