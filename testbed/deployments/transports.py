"""Two ways to reach a deployment: in process on a virtual clock, or on a loopback port."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from testbed.deployments.messages import Answer, Request
from testbed.deployments.server import Server
from testbed.deployments.settings import Deployment

_WRITE_S = 2e-5


class VirtualClock:
    now_s = 0.0

    def __call__(self) -> float:
        return self.now_s

    def sleep(self, seconds: float) -> None:
        self.now_s += seconds


def virtual_transport(deployment: Deployment, clock: VirtualClock) -> httpx.MockTransport:
    """Reading an answer moves `clock` on, and takes no time."""
    server = Server(deployment, clock)

    def body(answer: Answer) -> Iterator[bytes]:
        for wait_s, data in answer.writes:
            clock.sleep(wait_s + _WRITE_S)
            yield data

    def handle(request: httpx.Request) -> httpx.Response:
        path, query = request.url.path, request.url.query.decode()
        answer = server(Request(request.method, path, query, request.headers, request.content))
        clock.sleep(answer.wait_s)
        response = httpx.Response(answer.status, content=body(answer))
        response.headers = httpx.Headers(answer.headers)
        return response

    return httpx.MockTransport(handle)


@contextmanager
def serving(deployment: Deployment) -> Iterator[str]:
    """Yield the URL of `deployment` on a loopback port."""
    started_s = time.monotonic()
    server = Server(deployment, lambda: time.monotonic() - started_s)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            received_s = time.monotonic()
            path, _, query = self.path.partition("?")
            headers = {name.lower(): value for name, value in self.headers.items()}
            answer = server(Request(self.command, path, query, headers, body))
            # The simulation's own work differs between a hit and a miss, so it comes off the waits.
            self.ahead_s = time.monotonic() - received_s
            self.wait(answer.wait_s)
            self.send_response_only(answer.status)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            chunked = "transfer-encoding" in answer.headers
            for wait_s, data in answer.writes:
                self.wait(wait_s)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
            if chunked:
                self.wfile.write(b"0\r\n\r\n")

        do_GET = do_POST

        def wait(self, seconds: float) -> None:
            # Waits are relative: catching up after a late wake would look like a draft's burst.
            if seconds > self.ahead_s:
                time.sleep(seconds - self.ahead_s)
            self.ahead_s = max(0, self.ahead_s - seconds)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
