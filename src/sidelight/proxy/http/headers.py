"""Which headers cross the proxy."""

from sidelight.proxy.http.reply import Headers

_NOT_FORWARDED = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade expect host content-length accept-encoding".split()
)
# A list of what may pass, since engines and gateways state cache hits and timings in headers too.
_RETURNED = frozenset(
    b"content-type retry-after retry-after-ms www-authenticate allow vary x-request-id request-id "
    b"x-should-retry".split()
)
# Buffering or compressing further down the line would undo the shaping.
UNTOUCHED: Headers = [(b"cache-control", b"no-store, no-transform"), (b"x-accel-buffering", b"no")]
JSON: Headers = [(b"content-type", b"application/json")]


def to_upstream(headers: Headers, *, also_drop: tuple[bytes, ...] = ()) -> Headers:
    return [(n, v) for n, v in headers if n not in _NOT_FORWARDED and n not in also_drop]


def to_client(headers: Headers) -> Headers:
    return [(n, v) for n, v in headers if n in _RETURNED or n.startswith(b"access-control-")]
