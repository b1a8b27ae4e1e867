"""Use the core of an installed Sidelight: the kernel, two audits and the proxy, all on loopback."""

import json
import random
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path

import numpy as np

from sidelight.sampling import top_p_filter

SIDELIGHT = [sys.executable, "-m", "sidelight"]
WORDS = ["a", "tidy", "internationalisation", "of", "seventeen", "ox", "carts", "remained"]
ANSWER_WORDS, WORD_S = 64, 0.02


class Upstream(BaseHTTPRequestHandler):
    """A simulated engine that streams random words on the chat API, one to a chunk."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        found = self.path == "/v1/models"
        body = b'{"data": [{"id": "words"}]}' if found else b"{}"
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/v1/chat/completions":
            self.do_GET()
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        words = random.choices(WORDS, k=ANSWER_WORDS)
        choices = [{"delta": {"content": f" {word}"}, "finish_reason": None} for word in words]
        choices.append({"delta": {}, "finish_reason": "stop"})
        chunks = [
            {"object": "chat.completion.chunk", "choices": [{"index": 0} | c]} for c in choices
        ]
        for data in [*map(json.dumps, chunks), "[DONE]"]:
            event = f"data: {data}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            time.sleep(WORD_S)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


def verdict(*arguments):
    command = [*SIDELIGHT, "audit", *arguments, "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout, done.stderr
    finding = json.loads(done.stdout)["findings"][0]
    print(f"{finding['verdict']}: {finding['summary']}")
    return finding["verdict"]


def wait_for(port):
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise TimeoutError("the proxy did not start")


def main():
    assert files("sidelight").joinpath("py.typed").is_file()
    assert top_p_filter(np.log([0.6, 0.1, 0.3]), 0.8)[1] == -np.inf
    if sys.platform == "linux":
        maps = [*SIDELIGHT, "preload", "--", "cat", "/proc/self/maps"]
        assert "libsidelight_preload.so" in subprocess.check_output(maps, text=True)
    examples = Path(__file__).parents[1] / "examples"
    assert verdict("timings", str(examples / "comparison-before.csv")) == "leak"

    upstream = ThreadingHTTPServer(("127.0.0.1", 0), Upstream)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{upstream.server_port}"
    assert verdict("endpoint", url, "--checks", "token-length") == "leak"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    listen = f"127.0.0.1:{port}"
    with subprocess.Popen([*SIDELIGHT, "proxy", "--upstream", url, "--listen", listen]) as proxy:
        try:
            wait_for(port)
            assert verdict("endpoint", f"http://{listen}", "--checks", "token-length") == "clear"
        finally:
            proxy.terminate()
    print("The core works.")


if __name__ == "__main__":
    main()
