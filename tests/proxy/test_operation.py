"""The running proxy on the socket: frames, failures, limits, shutdown, TLS and workers."""

import gzip
import signal
import socket
import ssl
import subprocess
import threading
import time

import httpx
import pytest

from sidelight.proxy.launch import running
from tests.proxy.in_thread import in_thread
from tests.proxy.mock_upstream import (
    CHAT,
    CLIENT,
    DIE,
    DONE,
    HANG,
    JSON,
    LINES,
    OPEN,
    QUICK,
    STOP,
    WORD,
    MockUpstream,
    Script,
    chat,
    eventually,
    read_frames,
    send_raw,
)
from tests.proxy.shaping.test_shaper import spelled_out


def stream(upstream, proxy, script):
    return read_frames(send_raw(proxy.url, {"model": upstream.will(script)}))


@pytest.fixture
def limited(upstream):
    limits = ["--max-body-bytes", "5000", "--max-event-bytes", "1000", "--max-streams", "1"]
    with in_thread(upstream.url, *QUICK, *limits) as proxy:
        yield proxy


@pytest.fixture
def impatient(upstream):
    """Only for tests that expect a timeout, since on a busy machine any request may meet one."""
    with in_thread(upstream.url, *QUICK, "--idle-timeout", "1", second=0.1) as proxy:
        yield proxy


def cut_short(upstream, script, *options):
    """A stream that met a timeout of one "second", long enough here for the stream to start."""
    for second in (0.1, 0.4, 2, 10):
        with in_thread(upstream.url, *QUICK, *options, "1", second=second) as proxy:
            played = Script(script)
            status, frames, whole = stream(upstream, proxy, played)
            if status == 200:
                return frames, whole, played.hung_up.wait(30)
    pytest.fail("the stream never started")


def test_every_chunk_on_the_socket_has_one_size(upstream, unhurried):
    steps = [OPEN, WORD, 0.05, *chat("x" * 2000, *"abc")[1:]]
    status, frames, whole = stream(upstream, unhurried, steps)
    assert (status, whole, {len(frame) for frame in frames}) == (200, True, {512})
    assert frames[-1].endswith(DONE)


def test_tokens_arrive_while_the_upstream_is_still_generating(upstream, proxy):
    seen = threading.Event()
    model = upstream.will([OPEN, WORD, seen, STOP, DONE])
    with CLIENT.stream("POST", proxy.url + CHAT, json={"model": model}, timeout=30) as response:
        assert any("word" in line for line in response.iter_lines())
        assert "no-transform" in response.headers["cache-control"]
    assert upstream.scripts[model].written <= len(OPEN + WORD)
    assert upstream.requests[-1][0]["accept-encoding"] == "identity"
    seen.set()


@pytest.mark.parametrize(
    ("status", "text", "size"), [(200, 1, 2048), (429, 9, 2048), (200, 3000, 4096)]
)
def test_other_answers_are_padded_into_buckets(upstream, proxy, status, text, size):
    script = Script([b'{"a":"%s"}' % (b"x" * text)], status, {**JSON, "retry-after": "7"})
    response = CLIENT.post(proxy.url + CHAT, json={"model": upstream.will(script)})
    assert (response.status_code, len(response.content)) == (status, size)
    assert (response.json(), response.headers["retry-after"]) == ({"a": "x" * text}, "7")


@pytest.mark.parametrize("script", [Script(chat("a")), Script([b"{}"], 200, JSON)])
def test_nothing_leaves_before_the_first_boundary(upstream, script):
    with in_thread(upstream.url, "--start-buckets", "240x2", "--end-buckets", "240x2") as proxy:
        CLIENT.get(f"{proxy.url}/health")
        began = time.monotonic()
        with send_raw(proxy.url, {"model": upstream.will(script)}) as sock:
            sock.recv(1)
        assert time.monotonic() - began >= 0.24


def test_a_fixed_start_looks_the_same_whether_or_not_the_upstream_was_ready(upstream):
    fields, heads = {"content-type": "text/event-stream", "x-request-id": "1"}, []
    go_on = threading.Event()
    scripts = [Script(chat("a"), headers=fields), Script([OPEN, go_on, *chat("a")[1:]])]
    scripts.append(Script(chat("a"), headers=fields, before_headers=go_on))
    options = ("--fixed-start", "--start-buckets", "400,600000", "--end-buckets", "80x2")
    with in_thread(upstream.url, *options) as proxy:
        asks = [{"model": upstream.will(script), "stream": True} for script in scripts]
        socks = [send_raw(proxy.url, ask) for ask in asks]
        for sock in socks:
            heads.append(len(sock.recv(4096, socket.MSG_PEEK).partition(b"\r\n\r\n")[0]))
        go_on.set()
        answers = [spelled_out(b"".join(read_frames(sock)[1])) for sock in socks]
    assert len(set(heads)) == 1
    assert answers == [spelled_out(b"".join(chat("a")))] * 3


GZIP = {"content-type": "text/event-stream", "content-encoding": "gzip"}


@pytest.mark.parametrize(
    "script",
    [
        Script([OPEN, WORD, DIE]),
        Script([OPEN, WORD]),
        Script([OPEN, WORD], chunked=False),
        Script([OPEN, WORD, STOP, DIE]),
        Script([OPEN, WORD, STOP[:50]]),
        Script([gzip.compress(OPEN + WORD + STOP, mtime=0)[:-8]], headers=GZIP),
    ],
)
def test_an_upstream_that_dies_gives_its_tokens_and_then_an_error(upstream, proxy, script):
    _, frames, whole = stream(upstream, proxy, script)
    assert b"word" in b"".join(frames).partition(b"upstream_cut")[0] != b"".join(frames)
    assert (whole, {len(frame) for frame in frames}) == (False, {512})


@pytest.mark.parametrize(
    "script", [Script([b'{"a":', DIE], 200, JSON), Script([b'{"a":'], 200, JSON, chunked=False)]
)
def test_a_cut_body_is_a_502(upstream, proxy, script):
    assert stream(upstream, proxy, script)[0] == 502


def test_an_upstream_that_is_down_is_a_502():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with running(f"http://127.0.0.1:{reserved.getsockname()[1]}", *QUICK) as proxy:
            assert CLIENT.get(f"{proxy.url}/health").json() == {"status": "ok"}
            assert CLIENT.get(f"{proxy.url}/v1/models").status_code == 502
            error = CLIENT.post(proxy.url + CHAT, json={}).json()["error"]
            assert error["code"] == "upstream_unreachable"


@pytest.mark.parametrize("script", [Script([OPEN, WORD, HANG]), Script([HANG], 200, JSON)])
def test_a_client_that_hangs_up_cancels_the_upstream(upstream, proxy, script):
    with send_raw(proxy.url, {"model": upstream.will(script)}):
        assert script.asked.wait(30)
    assert script.hung_up.wait(30)


def test_a_fast_upstream_is_held_back(upstream, proxy):
    """One event fills the backlog, so it does not matter how fast the next comes."""
    script = Script([OPEN, *[chat("x" * 200_000)[1]] * 2000])
    earlier, written = proxy.metric("behind_ticks_total"), []

    def has_stopped():
        written.append(script.written)
        return written[-5:] == [script.written] * 5

    with send_raw(proxy.url, {"model": upstream.will(script)}) as sock, sock.makefile("rb") as file:
        assert len(file.read(10**6)) == 10**6
        assert eventually(lambda: proxy.metric("behind_ticks_total") > earlier)
        assert eventually(has_stopped)
        assert script.written < 200_000 * 1000
    assert script.hung_up.wait(30)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"x" * 5001, 413),
        (iter([b"x" * 3000] * 2), 413),
        (b"[]", 400),
        (b'{"a":["\\ud83d",%s]}' % (b"[" * 900 + b"]" * 900), 400),
    ],
    ids=["large", "large and chunked", "not an object", "nested"],
)
def test_bad_requests_are_refused(limited, body, status):
    response = CLIENT.post(limited.url + CHAT, content=body)
    assert response.status_code == status
    assert response.json()["error"]["message"].startswith("sidelight: the request")


def test_an_endless_event_is_an_error(upstream, limited):
    _, frames, whole = stream(upstream, limited, [OPEN, b"data: " + b"x" * 2000, HANG])
    assert (b"too_large" in b"".join(frames), whole) == (True, False)


def test_a_bad_chunk_on_the_fast_path_ends_the_stream(upstream, unhurried):
    steps = [b"%x\r\n%s\r\n" % (len(each), each) for each in (OPEN, *[WORD] * 8)]
    fields = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
    paced = [step for each in steps for step in (each, 0.015)]
    script = Script([*paced, b"zz\r\n", HANG], headers=fields, chunked=False)
    _, frames, whole = stream(upstream, unhurried, script)
    assert (b"upstream_invalid" in b"".join(frames), whole) == (True, False)
    assert script.hung_up.wait(30)


def test_lines_of_json_with_no_closing_line_still_end(upstream, proxy):
    assert stream(upstream, proxy, Script([b'{"a":1}\n'], headers=LINES))[2]


def test_silence_is_an_error(upstream):
    frames, whole, _ = cut_short(upstream, [OPEN, HANG], "--idle-timeout")
    assert (b"upstream_timeout" in b"".join(frames), whole) == (True, False)


def first_bytes(proxy, head):
    with socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port), 30) as sock:
        sock.sendall(head)
        return sock.recv(12)


@pytest.mark.parametrize("head", [b"", b"GET /health HTTP/1.1\r\nhost:"])
def test_headers_that_never_end_lose_their_connection(impatient, head):
    assert first_bytes(impatient, head) == b""


def test_headers_past_the_limit_are_refused(proxy):
    assert first_bytes(proxy, b"GET /" + b"x" * 70_000) == b"HTTP/1.1 400"


def test_a_request_that_offers_http2_keeps_its_body(upstream, proxy):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    CLIENT.post(proxy.url + CHAT, json={"seed": 7}, headers=offer).raise_for_status()
    assert upstream.requests[-1][1]["seed"] == 7


def test_one_connection_takes_requests_in_a_row_and_one_that_expects_100(upstream, proxy):
    model = upstream.will(Script([b"{}"], 200, JSON))
    body = b'{"model":"%s"}' % model.encode()
    head = b"POST %s HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n" % (CHAT.encode(), len(body))
    with socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port), 60) as sock:
        sock.sendall(head + b"expect: 100-continue\r\n\r\n")
        assert sock.recv(99).startswith(b"HTTP/1.1 100 ")
        listing = b"GET /v1/models HTTP/1.1\r\nhost: x\r\n\r\n"
        sock.sendall(body + listing + head + b"connection: close\r\n\r\n" + body)
        with sock.makefile("rb") as file:
            assert file.read().count(b"HTTP/1.1 200 ") == 3


def test_a_long_stream_keeps_its_text_sizes_and_bucket(upstream):
    tokens = [f"{n}é" for n in range(150)]
    steps = [step for each in chat(*tokens) for step in (each, 0.002)]
    clock = ("--tick-ms", "10", "--start-buckets", "10x2", "--end-buckets", "100x2")
    with in_thread(upstream.url, *clock) as proxy:
        _, frames, whole = stream(upstream, proxy, steps)
    assert spelled_out(b"".join(frames)) == spelled_out(b"".join(chat(*tokens)))
    assert (whole, {len(frame) for frame in frames}) == (True, {512})
    assert len(frames) in [10 * 2**n for n in range(9)]


def test_an_answer_over_the_limit_is_a_502(upstream, limited):
    assert stream(upstream, limited, Script([b'{"a":"%s"}' % (b"x" * 6000)], 200, JSON))[0] == 502


def test_an_endless_answer_is_cut_off(upstream):
    endless = [OPEN, *[WORD, 0.02] * 3000, STOP, DONE]
    _, whole, hung_up = cut_short(upstream, endless, "--timeout")
    assert (whole, hung_up) == (False, True)


def test_overload_refuses_the_new_stream_and_keeps_the_old(upstream, limited):
    refused = threading.Event()
    script = Script([OPEN, WORD, refused, STOP, DONE])
    old = send_raw(limited.url, {"model": upstream.will(script)})
    assert script.asked.wait(30)
    new = CLIENT.post(limited.url + CHAT, json={})
    refused.set()
    assert (new.status_code, new.headers["retry-after"]) == (503, "1")
    _, frames, whole = read_frames(old)
    assert (whole, {len(frame) for frame in frames}) == (True, {512})


def is_listening(proxy):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", httpx.URL(proxy.url).port)) == 0


@pytest.mark.parametrize(("grace_s", "finishes"), [("60", True), ("0", False)])
def test_a_shutdown_lets_answers_finish_or_fails_them(upstream, grace_s, finishes):
    go_on = threading.Event()
    script = Script([OPEN, WORD, go_on, STOP, DONE])
    with running(upstream.url, *QUICK, "--shutdown-timeout", grace_s) as proxy:
        sock = send_raw(proxy.url, {"model": upstream.will(script)})
        sock.recv(1, socket.MSG_PEEK)
        proxy.process.terminate()
        assert eventually(lambda: not is_listening(proxy))
        if finishes:
            go_on.set()
        assert read_frames(sock)[2] == finishes
        assert proxy.process.wait(30) == 0
        assert "Traceback" not in proxy.log()
    go_on.set()


def test_tls_on_both_sides(certificate):
    cert, key = certificate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    client = httpx.Client(
        verify=ssl.create_default_context(cafile=cert), timeout=60, trust_env=False
    )
    options = [*QUICK, "--tls-cert", cert, "--tls-key", key]
    with MockUpstream(tls=context) as upstream:
        with running(upstream.url, *options, "--upstream-ca", cert) as proxy, client:
            assert client.post(proxy.url + CHAT, json={}).content.endswith(DONE)
        with in_thread(upstream.url, *QUICK) as proxy:
            assert "not trusted" in CLIENT.post(proxy.url + CHAT, json={}).text


def test_workers_share_salts_and_metrics_and_stop_at_ctrl_c(upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with running(upstream.url, *QUICK, "--workers", "2") as proxy:
        assert eventually(lambda: proxy.log().count("engine=") == 2)
        fresh = {"x-api-key": "k", "connection": "close"}
        for _ in range(12):
            CLIENT.post(proxy.url + CHAT, json={}, headers=fresh).raise_for_status()
        assert len({body["cache_salt"] for _, body in upstream.requests[-12:]}) == 1
        assert eventually(lambda: proxy.metric("requests_total", outcome="ok") == 12)
        listing = ["ps", "-A", "-o", "pid=,ppid=,stat="]
        table = [row.split() for row in subprocess.check_output(listing, text=True).splitlines()]
        children = {pid for pid, parent, _ in table if int(parent) == proxy.process.pid}
        assert len(children) >= 2
        assert any(tmp_path.glob("*/*.db"))
        proxy.process.send_signal(signal.SIGINT)
        assert proxy.process.wait(60) == 0

    def all_gone():
        rows = map(str.split, subprocess.check_output(listing, text=True).splitlines())
        return not any(pid in children and not state.startswith("Z") for pid, _, state in rows)

    assert eventually(all_gone)
    assert not any(tmp_path.iterdir())


def test_with_shaping_off_events_pass_after_the_jitter(upstream):
    with in_thread(upstream.url, "--profile", "off", "--jitter-ms", "150-160") as proxy:
        CLIENT.get(f"{proxy.url}/health")
        began = time.monotonic()
        _, frames, whole = stream(upstream, proxy, chat("a", "bcd", timings={}))
        assert time.monotonic() - began >= 0.14
        assert (len(frames), len(frames[2]) - len(frames[1]), whole) == (5, 2, True)
        assert b"timings" not in frames[3]
        assert not stream(upstream, proxy, [OPEN, WORD, DIE])[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--upstream", "localhost:8080"], "not an http or https URL"),
        (["--upstream", "http://me:hunter2@127.0.0.1"], "holds a password"),
        (["--upstream", "http://127.0.0.1:1"], "a proxy has one upstream"),
        (["--pass-header", "Content-Length"], "writes this header itself"),
        (["--access-log", f"{__file__}/log"], "Not a directory"),
        (["--listen", "8000"], "not HOST:PORT"),
        (["--jitter-ms", "8-3"], "such as 3-8"),
        (["--end-buckets", "500x1"], "such as 500x2"),
        (["--end-buckets", "2400,900"], "a rising list"),
        (["--end-buckets", "0.9,2.4"], "from 10 ms"),
        (["--tls-cert", __file__], "not a PEM certificate"),
    ],
)
def test_a_bad_option_is_one_line(cli, upstream, options, message):
    run = cli("proxy", "--upstream", upstream.url, "--listen", "127.0.0.1:0", *options)
    assert (run.code, run.stderr.count("\n")) == (2, 1)
    assert message in run.stderr
    assert "hunter2" not in run.stderr


def test_a_taken_port_is_one_line(sidelight, upstream):
    run = sidelight("proxy", "--upstream", upstream.url, "--listen", upstream.url[len("http://") :])
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "already in use" in run.stderr
