"""The first requests to an endpoint: what it accepts, which engine it is, whether the keys work."""

from collections.abc import Iterator
from typing import Any

from sidelight.engines import listed_models, recognise
from sidelight.stream.client.endpoint import Api, Endpoint, Rejected
from sidelight.stream.records import Reply

REQUESTS = 9

_PROMPT = "Say hello."
_MALFORMED = (400, 422)
_NO_ROUTE = (404, 405, 501)


def greet(endpoint: Endpoint, *, either_api: bool = False) -> None:
    """Settle the model, the form of requests and the engine, or raise what is wrong."""
    listing = endpoint.get("models").json()
    models = listed_models(listing)
    if endpoint.model is None and models and isinstance(models[0].get("id"), str):
        endpoint.model = models[0]["id"]
    reply = _first_reply(endpoint, either_api)
    _try_other_key(endpoint)
    endpoint.engine = recognise(
        reply.headers.get("server", ""),
        listing,
        reply.payloads[0],
        lambda route: endpoint.get(route).json(),
    )


def _forms(first: Api, either_api: bool) -> Iterator[tuple[Api, dict[str, Any], str]]:
    with_usage = {"stream_options": {"include_usage": True}}
    yield first, with_usage, "max_tokens"
    yield first, {}, "max_tokens"
    yield first, with_usage, "max_completion_tokens"
    if either_api:
        yield "completions", with_usage, "max_tokens"
        yield "completions", {}, "max_tokens"


def _first_reply(endpoint: Endpoint, either_api: bool) -> Reply:
    refusals: list[Rejected] = []
    missing: set[Api] = set()
    for api, defaults, limit_field in _forms(endpoint.api, either_api):
        if api in missing:
            continue
        endpoint.api, endpoint.defaults, endpoint.limit_field = api, defaults, limit_field
        try:
            return endpoint.generate(_PROMPT, max_tokens=2)
        except Rejected as refusal:
            if refusal.status in _NO_ROUTE:
                missing.add(api)
            elif refusal.status not in _MALFORMED:
                raise
            refusals.append(refusal)
    raise refusals[0]


def _try_other_key(endpoint: Endpoint) -> None:
    """A server that wants no key has clients all the same, and two labels stand for them."""
    keyless = not any(endpoint.keys.values())
    if keyless:
        endpoint.keys = {"first": "sidelight-client-1", "other": "sidelight-client-2"}
    try:
        if endpoint.has_other_key:
            endpoint.generate(_PROMPT, max_tokens=1, tenant="other")
    except Rejected:
        if not keyless:
            raise
        endpoint.keys = {"first": None, "other": None}
