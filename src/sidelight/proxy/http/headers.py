"""Which headers cross the proxy."""

from sidelight.engines import ENGINES

Headers = list[tuple[bytes, bytes]]

_NOT_FORWARDED = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade http2-settings expect host content-length accept-encoding".split()
)
_UNSAFE = frozenset(name.encode() for engine in ENGINES.values() for name in engine.unsafe_headers)
_NOT_SHAPED = _NOT_FORWARDED | _UNSAFE | {b"content-type"}
# A list of what may pass, since engines and gateways state cache hits and timings in headers too.
_RETURNED = frozenset(
    b"content-type retry-after retry-after-ms www-authenticate allow vary x-request-id request-id "
    b"apim-request-id x-should-retry location".split()
)
# Buffering or compressing further down the line would undo the shaping.
UNTOUCHED: Headers = [(b"cache-control", b"no-store, no-transform"), (b"x-accel-buffering", b"no")]
JSON: Headers = [(b"content-type", b"application/json")]


def value_of(headers: Headers, name: bytes) -> bytes:
    for key, value in headers:
        if key == name:
            return value
    return b""


def to_upstream(headers: Headers, *, rewritten: bool = False) -> Headers:
    dropped = _NOT_SHAPED if rewritten else _NOT_FORWARDED
    return [(n, v) for n, v in headers if n not in dropped] + (JSON if rewritten else [])


def to_client(headers: Headers) -> Headers:
    return [(n, v) for n, v in headers if n in _RETURNED or n.startswith(b"access-control-")]
