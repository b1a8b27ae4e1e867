"""Thousands of steady streams from one process: both the upstream and the clients. Linux only.

It is one bare loop that parses nothing until the run is over, so that it needs under a core.
"""

import gc
import os
import resource
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import numpy as np

from benchmarks.proxy.loopback_rig import (
    HEAD,
    HELLO,
    SO_TIMESTAMPNS,
    Seen,
    characters,
    steady_answer,
)

SLOTS = 20  # of a millisecond, so each stream has 50 tokens a second


@dataclass
class Client:
    url: str
    after_s: float
    key: str
    reads: list = field(default_factory=list)

    def connect(self):
        sock = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        sock.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"
            b"authorization: Bearer %s\r\ncontent-length: %d\r\n\r\n%s"
            % (self.key.encode(), len(HELLO), HELLO)
        )
        return sock

    def seen(self):
        seen = Seen()
        parser = httptools.HttpResponseParser(seen)
        for data, extra, _, _ in self.reads:
            seconds, nanoseconds = struct.unpack("ll", extra[0][2]) if extra else (0, 0)
            seen.at_s = seconds % 100_000 + nanoseconds / 1e9
            parser.feed_data(data)
        seen.status = parser.get_status_code()
        return seen


def run(listener, clients, tokens, each_second=lambda: None):
    """Serves `tokens` to every request on `listener`, until the last of `clients` has ended."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    writes = [b"%x\r\n%s\r\n" % (len(data), data) for _, data in steady_answer(tokens)]
    writes[0], writes[-1] = HEAD + writes[0], writes[-1] + b"0\r\n\r\n"
    due = deque(sorted(clients, key=lambda client: client.after_s))
    poll, reading, asking, wheel = select.epoll(), {}, {}, [{} for _ in range(SLOTS)]
    poll.register(listener, select.EPOLLIN)
    began, step, served = time.monotonic(), 0, 0
    gc.disable()
    while due or reading:
        step += 1
        time.sleep(max(0, began + step / 1000 - time.monotonic()))
        if step % 1000 == 0:
            each_second()
        playing = wheel[step % SLOTS]
        for sock in [sock for sock, script in playing.items() if not _send(sock, script)]:
            del playing[sock]
            sock.close()
        while due and due[0].after_s * 1000 <= step:
            sock = due[0].connect()
            reading[sock.fileno()] = sock, due.popleft().reads
            poll.register(sock, select.EPOLLIN)
        for fd, _ in poll.poll(0):
            if fd in reading:
                sock, reads = reading[fd]
                reads.append(read := sock.recvmsg(8192, 64))
                if not read[0]:
                    reading.pop(fd)[0].close()
            elif fd in asking:
                if _has_asked(asking[fd]):
                    poll.unregister(fd)
                    served += 1
                    wheel[served % SLOTS][asking.pop(fd)] = iter(writes)
            else:
                sock, _ = listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                asking[sock.fileno()] = sock
                poll.register(sock, select.EPOLLIN)
    gc.enable()
    for sock in [*asking.values(), *(sock for playing in wheel for sock in playing)]:
        sock.close()


def _has_asked(sock):
    try:
        return sock.recv(2**18)[-1:] in (b"", b"}")
    except OSError:
        return True


def _send(sock, script):
    try:
        return sock.send(next(script, b""), socket.MSG_DONTWAIT)
    except OSError:
        return 0


def summary(clients, tokens, tick_ms=80):
    """Tick error is a frame's arrival at the client's kernel against its stream's median phase."""
    seen, (text, _) = [client.seen() for client in clients], characters(steady_answer(tokens))
    served, errors = [s for s in seen if s.status == 200], []
    for stream in served:
        phases = np.array([at_s * 1000 - n * tick_ms for n, (at_s, _) in enumerate(stream.chunks)])
        errors.append(np.abs(phases - np.median(phases)))
    return {
        "served": len(served),
        "refused": sum(s.status == 503 for s in seen),
        "intact": sum(s.whole and characters(s.chunks)[0] == text for s in served),
        "frame_sizes": sorted({len(frame) for s in served for _, frame in s.chunks})[:4],
        "tick_error_ms": {
            p: round(float(np.percentile(np.concatenate(errors), p)), 2) for p in (50, 99, 100)
        },
    }


def cpu_s(pid=None):
    """Of all of a process's threads, as the scheduler counts it."""
    tasks = Path(f"/proc/{pid or os.getpid()}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9
