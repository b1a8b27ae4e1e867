"""The first requests to an endpoint: which APIs it serves, in what form, and on which engine."""

from dataclasses import replace

from sidelight.engines import listed_models, recognise
from sidelight.protocols import APIS
from sidelight.stream.client.additions import CREDENTIAL
from sidelight.stream.client.endpoint import MAX_ATTEMPTS, REFUSALS, Endpoint, Form, Rejected
from sidelight.stream.records import Reply

REQUESTS = 5 + 12 * len(APIS)
NOT_OFFERED = "not offered by the server"

_PROMPT = "Say hello."
_MALFORMED = (400, 422)
_NO_KEY = (401, 403)
_NO_ROUTE = (404, 405, 501)
_FLOORS = (16, 64, 256)


def greet(endpoint: Endpoint, *, every_api: bool = False) -> None:
    """Settle the model, the surfaces and the engine, or raise what is wrong."""
    listing = endpoint.get("models").json()
    models = listed_models(listing)
    if endpoint.model is None and models and isinstance(models[0].get("id"), str):
        endpoint.model = models[0]["id"]
    reply = _first_surface(endpoint, list(APIS) if every_api else [endpoint.api])
    _try_other_key(endpoint)
    endpoint.engine = recognise(
        reply.headers.get("server", ""),
        listing,
        reply.payloads[0],
        lambda route: endpoint.get(route).json(),
    )
    for api in [api for api in APIS if api != endpoint.api]:
        why = _why_unserved(endpoint, api) if every_api else f"--api {endpoint.api} was given"
        if why:
            endpoint.surfaces.pop(api, None)
            endpoint.unserved[api] = why


def adaptations(endpoint: Endpoint) -> list[str]:
    """Sentences on what the server made the audit change."""
    forms, said = endpoint.surfaces, []
    if fixed := [api for api, form in forms.items() if not form.sets_temperature]:
        said.append(f"The server refuses temperature 0 on {', '.join(fixed)}, so none was sent.")
    if floors := [f"{f.least_tokens} on {api}" for api, f in forms.items() if f.least_tokens > 1]:
        said.append(f"The server refuses a token limit of 1, so the least was {', '.join(floors)}.")
    return said


def _first_surface(endpoint: Endpoint, apis: list[str]) -> Reply:
    given = endpoint.address
    unversioned = [replace(given, base=given.root)] if given.is_guessed else []
    refusals: list[Rejected] = []
    for endpoint.address in [given, *unversioned]:
        for endpoint.api in apis:
            try:
                return _settle_form(endpoint, endpoint.api, MAX_ATTEMPTS)
            except Rejected as refusal:
                if refusal.status not in _MALFORMED + _NO_ROUTE and not refusals:
                    raise
                refusals.append(refusal)
                del endpoint.surfaces[endpoint.api]
    raise next((each for each in refusals if each.status in _MALFORMED), refusals[0])


def _why_unserved(endpoint: Endpoint, api: str) -> str | None:
    try:
        reply = _settle_form(endpoint, api, attempts=2)
        if not reply.text:  # a first token may be one that is not shown
            reply = endpoint.generate("Once upon a", max_tokens=8, api=api, attempts=2)
        if endpoint.has_other_key:
            endpoint.generate(_PROMPT, max_tokens=1, api=api, tenant="other", attempts=2)
    except REFUSALS as error:
        is_closed = isinstance(error, Rejected) and error.status in _NO_KEY + _NO_ROUTE
        return NOT_OFFERED if is_closed else str(error)
    return None if reply.text else "its answers hold no text that Sidelight can read"


def _settle_form(endpoint: Endpoint, api: str, attempts: int) -> Reply:
    """Find the fullest form of request that the server takes. Its wording of errors is not read."""

    def ask(form: Form) -> Reply | Rejected:
        endpoint.surfaces[api] = form
        try:
            return endpoint.generate(_PROMPT, max_tokens=1, api=api, attempts=attempts)
        except Rejected as refusal:
            return refusal

    full = Form(key_header=APIS[api].key_header)
    answer = ask(full)
    if isinstance(answer, Rejected) and answer.status in _NO_KEY and full != Form():
        answer = ask(full := Form())
    if isinstance(answer, Reply):
        return answer
    careful = (
        Form(full.key_header, False, False, floor, limit_field)
        for floor in _FLOORS * (answer.status in _MALFORMED)
        for limit_field in (None, *APIS[api].limit_fields[1:])
    )
    for form in careful:
        if isinstance(reply := ask(form), Reply):
            for fuller in ({"asks_usage": True}, {"sets_temperature": True}, {"least_tokens": 1}):
                if isinstance(ask(replace(form, **fuller)), Reply):
                    form = endpoint.surfaces[api]
            endpoint.surfaces[api] = form
            return reply
    raise answer


def _try_other_key(endpoint: Endpoint) -> None:
    """A server that wants no key has clients all the same, and two labels stand for them.

    Where a header or the query may name the tenant, both labels would be that one tenant.
    """
    given = " ".join([*endpoint.additions.headers, endpoint.address.query]).lower()
    keyless = not any(endpoint.keys.values()) and not CREDENTIAL.search(given)
    if keyless:
        endpoint.keys = {"first": "sidelight-client-1", "other": "sidelight-client-2"}
    try:
        if endpoint.has_other_key:
            endpoint.generate(_PROMPT, max_tokens=1, tenant="other")
    except Rejected:
        if not keyless:
            raise
        endpoint.keys = {"first": None, "other": None}
