"""The server's side of HTTP/1.1, on a mock transport."""

import asyncio
import gzip
import random

import pytest

from sidelight.proxy.http import compression
from sidelight.proxy.http.errors import Refusal
from testbed.http_fuzzing import requests, responses
from testbed.http_fuzzing.requests import CODINGS, connected
from testbed.http_fuzzing.transport import in_pieces

GET = b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"


def post(fields, body=b""):
    return b"POST / HTTP/1.1\r\nHost: h\r\n%s\r\n\r\n%s" % (fields, body)


def chunked(body):
    return post(b"Transfer-Encoding: chunked", body)


async def echo(request, client):
    body = b""
    while (part := await client.body_part()) is not None:
        body += part
    client.answer(200, [], b"<%s|%s>" % (request.target, body))


def served(*pieces, handle=echo):
    """What was written, and whether the connection can take no more requests."""

    async def run():
        async with connected(handle) as client:
            for piece in pieces:
                await client.send(piece)
            transport = client.transport
            return transport.written, transport.closed or transport.ended_writing

    return asyncio.run(run())


VALID = {
    "no body": (GET, b"</|>"),
    "a length": (post(b"Content-Length: 2", b"ab"), b"</|ab>"),
    "a length with zeros and spaces": (post(b"content-LENGTH:  002 ", b"ab"), b"</|ab>"),
    "chunks": (chunked(b"1\r\na\r\nA\r\n0123456789\r\n0\r\n\r\n"), b"</|a0123456789>"),
    "an extension and a trailer": (chunked(b"1;x=y\r\na\r\n0\r\nT: v\r\n\r\n"), b"</|a>"),
    "a line end first": (b"\r\n\r\n" + GET, b"</|>"),
    "a line end after the body": (post(b"Content-Length: 1", b"a\r\n"), b"</|a>"),
    "an absolute target": (GET.replace(b" / ", b" HTTP://h:1/a?b "), b"</a?b|>"),
    "an absolute target with no path": (GET.replace(b" / ", b" https://h?b "), b"</?b|>"),
    "an offer to upgrade": (
        post(b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1", b"a"),
        b"</|a>",
    ),
    "a body that looks like a request": (post(b"Content-Length: 27", GET), b"</|%s>" % GET),
    "an empty header, and one in UTF-8": (post("A:\r\nB: é".encode()), b"</|>"),
}


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(("request_", "said"), VALID.values(), ids=VALID)
def test_a_valid_request_is_served_and_so_is_the_next(request_, said, size):
    written, closed = served(*in_pieces(request_ * 2, size))
    assert (written.count(b"HTTP/1.1 200 OK"), written.count(said), closed) == (2, 2, False)


INVALID = {
    "a length and chunks": post(b"Content-Length: 5\r\nTransfer-Encoding: chunked", b"0\r\n\r\n"),
    "chunks and a length": post(b"Transfer-Encoding: chunked\r\nContent-Length: 0", b"0\r\n\r\n"),
    "an empty coding and a length": post(b"Transfer-Encoding:\r\nContent-Length: 0"),
    "two lengths": post(b"Content-Length: 0\r\nContent-Length: 27"),
    "a length with many zeros": post(b"Content-Length: %s1" % (b"0" * 20), b"a"),
    "a list of lengths": post(b"Content-Length: 0, 0"),
    "a signed length": post(b"Content-Length: +0"),
    "a length in hex": post(b"Content-Length: 0x0"),
    "an enormous length": post(b"Content-Length: " + b"9" * 5000),
    "another coding": post(b"Transfer-Encoding: gzip, chunked", b"0\r\n\r\n"),
    "chunked twice": post(b"Transfer-Encoding: chunked\r\n" * 2 + b"A: b", b"0\r\n\r\n"),
    "chunks in HTTP/1.0": chunked(b"0\r\n\r\n").replace(b"1.1", b"1.0"),
    "a space before the colon": post(b"Content-Length : 27"),
    "a folded header": post(b"A: b\r\n Content-Length: 27"),
    "a bare line feed": post(b"A: b\nContent-Length: 27"),
    "a bare carriage return": post(b"A: b\rContent-Length: 27"),
    "a null": post(b"A: \0"),
    "no host": b"GET / HTTP/1.1\r\n\r\n",
    "two hosts": post(b"Host: other"),
    "a chunk size that is not hex": chunked(b"zz\r\n"),
    "a chunk longer than its size": chunked(b"1\r\nab\r\n0\r\n\r\n"),
    "a chunk with a bare line feed": chunked(b"1\r\na\n0\r\n\r\n"),
    "a space in the target": b"GET /a b HTTP/1.1\r\nHost: h\r\n\r\n",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "HTTP/0.9": b"GET /\r\n\r\n",
    "a thousand headers": post(b"A: b\r\n" * 1000 + b"A: b"),
    "long headers in one read": post(b"A: " + b"a" * 70_000),
}


@pytest.mark.parametrize("request_", INVALID.values(), ids=INVALID)
def test_an_invalid_request_is_refused_and_nothing_after_it_is_read(request_):
    written, closed = served(request_ + GET)
    assert written.startswith(b"HTTP/1.1 400 ")
    assert (written.count(b"HTTP/1.1 "), b"connection: close" in written, closed) == (1, True, True)


@pytest.mark.parametrize("request_", [b"GET / HTTP/1.0\r\n\r\n", post(b"Connection: x, Close")])
def test_a_client_that_asks_for_it_has_its_connection_closed(request_):
    written, closed = served(request_ + GET)
    assert (written.count(b"200 OK"), closed) == (1, True)


def test_100_continue_is_sent_only_when_the_body_is_wanted():
    async def refuse(request, client):
        client.refuse(Refusal(403, "closed", ""))

    head = post(b"Expect: 100-continue\r\nContent-Length: 1")
    assert served(head)[0] == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert served(head, b"a")[0].endswith(b"</|a>")
    written, closed = served(head, handle=refuse)
    assert (written[:12], closed) == (b"HTTP/1.1 403", True)


@pytest.mark.parametrize(
    ("request_", "status", "finishes", "body", "closed"),
    [
        (GET, 200, True, b"1\r\na\r\n0\r\n\r\n", False),
        (GET, 200, False, b"1\r\na\r\n", True),
        (GET, 204, True, b"", False),
        (GET.replace(b"GET", b"HEAD"), 200, True, b"", False),
        (b"GET / HTTP/1.0\r\n\r\n", 200, True, b"a", True),
    ],
)
def test_a_response_of_unknown_length_is_framed(request_, status, finishes, body, closed):
    async def stream(request, client):
        client.start(status, [])
        client.write(b"")
        client.write(b"a")
        if finishes:
            client.finish()

    written, is_closed = served(request_, handle=stream)
    assert (written.partition(b"\r\n\r\n")[2], is_closed) == (body, closed)


def test_a_fault_in_the_proxy_is_a_500():
    async def fail(request, client):
        raise KeyError("secret")

    written, closed = served(GET, handle=fail)
    assert (written[:12], b"secret" in written, closed) == (b"HTTP/1.1 500", False, True)


@pytest.mark.parametrize(
    ("head", "held"), [(post(b"Content-Length: 9000000"), "paused"), (GET, "aborted")]
)
def test_bytes_that_nobody_reads_are_bounded(head, held):
    async def run():
        async with connected(lambda *_: asyncio.Event().wait()) as client:
            client.connection.data_received(head)
            await asyncio.sleep(0)
            client.connection.data_received(b"x" * 2**21)
            return getattr(client.transport, held)

    assert asyncio.run(run())


def test_a_shutdown_waits_until_the_client_has_read_its_response():
    async def run():
        async with connected(echo) as client:
            await client.send(GET)
            client.transport.unsent = 1
            await client.server.finish(0)
            await asyncio.sleep(0.05)
            assert not client.transport.closed
            client.transport.unsent = 0
            await client.task
            assert (client.transport.closed, client.transport.aborted) == (True, False)

    asyncio.run(run())


@pytest.mark.parametrize("coding", CODINGS)
def test_a_compressed_body_comes_in_slices_and_a_cut_one_is_refused(coding):
    body = random.Random(0).randbytes(100_000) + b" " * 3_000_000
    packed = CODINGS[coding](body)
    parts = list(compression.decompressed(packed, coding))
    assert (b"".join(parts) == body, max(map(len, parts)) <= 2**18) == (True, True)
    with pytest.raises(Refusal, match="truncated"):
        list(compression.decompressed(packed[:-3], coding))


@pytest.mark.parametrize("size", [0, 1, 2020, 2024, 2025, 65_535, 65_536, 200_000])
def test_a_padded_gzip_has_its_buckets_size_and_holds_the_body(size):
    body = random.Random(size).randbytes(size)
    padded = compression.padded_gzip(body, lambda n: max(2048, 1 << (n - 1).bit_length()))
    assert (gzip.decompress(padded), len(padded).bit_count()) == (body, 1)


def mutated(seeds, rng):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.randrange(3)):
        at, other = rng.randrange(len(data)), rng.choice(seeds)
        start = rng.randrange(len(other))
        data[at : at + rng.randrange(4)] = other[start : start + rng.randrange(12)]
    return bytes(data)


@pytest.mark.parametrize("target", [requests, responses], ids=["requests", "responses"])
def test_the_fuzzers_checks_hold_near_their_seeds(target):
    async def run():
        rng = random.Random(0)
        for data in [*target.SEEDS, *(mutated(target.SEEDS, rng) for _ in range(300))]:
            await target.check(data)

    asyncio.run(run())
