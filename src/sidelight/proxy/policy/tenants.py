"""Who is asking, and the request fields that keep their cache from everyone else's."""

import hmac
import secrets
from typing import NamedTuple

from sidelight.engines import Engine
from sidelight.protocols.wire_json import Json
from sidelight.proxy.http.incoming import Refusal
from sidelight.proxy.http.reply import Headers

KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")

# Each of these would let a client choose, join or reopen a cache.
_CACHE_FIELDS = (
    "cache_salt",
    "extra_key",
    "cache_prompt",
    "n_cache_reuse",
    "id_slot",
    "session_params",
    "kv_transfer_params",
)


class Tenant(NamedTuple):
    salt: str
    label: str
    """Safe to log: neither the key nor the salt can be had from it."""


def identify(secret: bytes, headers: Headers, trusted: str | None, address: str) -> Tenant:
    if trusted:
        names = [value for name, value in headers if name == trusted.lower().encode()]
        if len(names) != 1 or not names[0]:
            raise Refusal(400, "no_tenant", f"the request needs exactly one {trusted} header")
    else:
        names = sorted({_key(value) for name, value in headers if name in KEY_HEADERS} - {b""})
        if len(names) > 1:  # engines differ in which they believe, and the other could be anything
            raise Refusal(400, "no_tenant", "the request has two different keys; send one")
    if not names:  # strangers cannot be told apart, so they share nothing
        return Tenant(secrets.token_hex(32), _hash(secret, b"address", [address.encode()])[:12])
    return Tenant(_hash(secret, b"salt", names), _hash(secret, b"label", names)[:12])


def isolate(request: Json, engine: Engine, tenant: Tenant) -> None:
    for field in _CACHE_FIELDS:
        request.pop(field, None)
    if engine.takes_salt:
        request["cache_salt"] = tenant.salt
    if engine.takes_cache_off:
        request["cache_prompt"] = False


def cap_draft_window(request: Json, cap: int) -> None:
    """Asks for at most `cap` draft tokens a step; a client may only ask for fewer."""
    nested = request.get("speculative")
    asked = request.get("speculative.n_max", nested.get("n_max") if type(nested) is dict else None)
    for field in [field for field in request if field.partition(".")[0] == "speculative"]:
        del request[field]
    request["speculative.n_max"] = asked if type(asked) is int and 0 <= asked < cap else cap


def _key(value: bytes) -> bytes:
    scheme, _, token = value.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else value


def _hash(secret: bytes, purpose: bytes, names: list[bytes]) -> str:
    return hmac.new(secret, b"\n".join([purpose, *names]), "sha256").hexdigest()
