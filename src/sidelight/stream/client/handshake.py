"""The first requests to an endpoint: which APIs it serves, in what form, and on which engine."""

from dataclasses import dataclass, field, replace
from typing import Any

from sidelight.engines import listed_models, recognise
from sidelight.protocols import APIS
from sidelight.stream.client.additions import CREDENTIAL
from sidelight.stream.client.endpoint import (
    EMBEDDINGS,
    MAX_ATTEMPTS,
    REFUSALS,
    Endpoint,
    Form,
    Rejected,
)
from sidelight.stream.client.replies import Unreadable
from sidelight.stream.client.transport import Overdue
from sidelight.stream.records import Reply

_PROMPT = "Say hello."
_MALFORMED = (400, 422)
_NO_KEY = (401, 403)
_NO_ROUTE = (404, 405, 501)
_FLOORS = (16, 64, 256)
_FULLER: tuple[dict[str, Any], ...] = (
    {"asks_usage": True},
    {"sets_temperature": True},
    {"least_tokens": 1},
    {"is_padded": False},
)


@dataclass
class Served:
    """The models and APIs that a server offers. Routes that it lacks are not listed as gaps."""

    models: list[Endpoint] = field(default_factory=list)
    """A client for each model that generates or embeds. The first one generates."""
    gaps: dict[str, str] = field(default_factory=dict)
    """Each model or API that exists but will not be probed, with the reason."""


def model_names(listing: object) -> list[str]:
    names = (model.get("id") for model in listed_models(listing))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def greet(endpoint: Endpoint, *, every_api: bool = False, most_models: int = 1) -> Served:
    """Discover the server's models, their APIs and its engine. Raise if no model responds."""
    listing = endpoint.get("models").json()
    listed, served = model_names(listing), Served()
    chosen = listed[:most_models] if endpoint.model is None else [endpoint.model]
    if unchosen := [name for name in listed if name not in chosen]:
        why = "--model was given" if endpoint.model else f"--max-models is {most_models}"
        served.gaps[endpoint.redacted(f"the models {', '.join(unchosen)}")] = why
    apis = list(APIS) if every_api else [endpoint.api]
    reply = _first_model(endpoint, chosen, apis)
    _try_other_keys(endpoint)
    endpoint.engine = recognise(
        reply.headers.get("server", ""),
        listing,
        reply.payloads[0],
        lambda route: endpoint.get(route).json(),
    )
    if not every_api:
        served.gaps["other APIs"] = f"this audit was limited to {endpoint.api}"
    others = [endpoint.for_model(name) for name in chosen if name != endpoint.model]
    for each in (endpoint, *others):
        name = endpoint.redacted(each.model or "the model")
        try:
            gaps = _settle_apis(each, apis, embeddings=every_api)
        except Overdue as error:
            gaps = {"every other API": str(error)}
        if each.api_forms or each.embeds:
            each.api = next(iter(each.api_forms), EMBEDDINGS)
            served.models.append(each)
        else:
            gaps = {"every API": next(iter(gaps.values()), "it is listed, but does not answer")}
        if each.api_forms or not each.embeds:
            served.gaps |= {f"{name} on {api}": why for api, why in gaps.items()}
    return served


def _first_model(endpoint: Endpoint, names: list[str], apis: list[str]) -> Reply:
    """Select the first model that generates text, skipping any that only embed or are down."""
    address, failures = endpoint.address, []
    candidates: list[str | None] = [*names]
    for endpoint.model in candidates or [None]:
        try:
            return _first_api(endpoint, apis)
        except (Rejected, Unreadable) as error:
            failures.append(error)
            endpoint.address, endpoint.api_forms = address, {}
    raise failures[0]


def _settle_apis(endpoint: Endpoint, apis: list[str], *, embeddings: bool) -> dict[str, str]:
    """Try each API, and return those that exist but cannot be probed, each with the reason."""
    gaps = {}
    for api in [api for api in apis if api not in endpoint.api_forms]:
        try:
            _settle_api(endpoint, api)
        except (*REFUSALS, Overdue) as error:
            endpoint.api_forms.pop(api, None)
            if isinstance(error, Overdue):
                raise
            if not (isinstance(error, Rejected) and error.status in _NO_KEY + _NO_ROUTE):
                gaps[api] = str(error)
    tenants = range(len(endpoint.keys))
    endpoint.embeds = embeddings and all(endpoint.takes(api=EMBEDDINGS, tenant=t) for t in tenants)
    return gaps


def adaptations(endpoint: Endpoint) -> list[str]:
    """Return a warning for each way in which the server forced the audit to change its requests."""
    forms, said = endpoint.api_forms, []
    if fixed := [api for api, form in forms.items() if not form.sets_temperature]:
        said.append(f"The server refuses temperature 0 on {', '.join(fixed)}, so none was sent.")
    if floors := [f"{f.least_tokens} on {api}" for api, f in forms.items() if f.least_tokens > 1]:
        said.append(
            "The server refuses a token limit of 1, so the lowest limit used was "
            f"{', '.join(floors)}."
        )
    if any(form.is_padded for form in forms.values()):
        said.append("The server refuses requests that are not padded, so each was padded.")
    return said


def _first_api(endpoint: Endpoint, apis: list[str]) -> Reply:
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
                del endpoint.api_forms[endpoint.api]
    raise next((each for each in refusals if each.status in _MALFORMED), refusals[0])


def _settle_api(endpoint: Endpoint, api: str) -> None:
    reply = _settle_form(endpoint, api, attempts=2)
    if not reply.text:  # a first token may be one that is not shown
        reply = endpoint.generate("Once upon a", max_tokens=256, api=api, attempts=2)
    if not reply.text:
        raise Unreadable("the server's answers hold no text that Sidelight can read")
    for tenant in range(1, len(endpoint.keys)):
        endpoint.generate(_PROMPT, max_tokens=1, api=api, tenant=tenant, attempts=2)


def _settle_form(endpoint: Endpoint, api: str, attempts: int) -> Reply:
    """Find the most complete request format that the server accepts, and return its response.

    This works by trial and error, and does not parse the server's error messages.
    """

    def ask(form: Form) -> Reply | Rejected:
        endpoint.api_forms[api] = form
        try:
            return endpoint.generate(_PROMPT, max_tokens=1, api=api, attempts=attempts)
        except Rejected as refusal:
            return refusal

    full = Form(key_header=APIS[api].key_header)
    answer = ask(full)
    if isinstance(answer, Rejected) and answer.status in _NO_KEY and full != Form():
        answer = ask(full := Form())
    if isinstance(answer, Rejected) and answer.status in _MALFORMED:
        padded = ask(full := replace(full, is_padded=True))
        answer = padded if isinstance(padded, Reply) else answer
    if isinstance(answer, Reply):
        return answer
    careful = (
        Form(full.key_header, False, False, floor, limit_field, is_padded=True)
        for floor in _FLOORS * (answer.status in _MALFORMED)
        for limit_field in (None, *APIS[api].limit_fields[1:])
    )
    for form in careful:
        if isinstance(reply := ask(form), Reply):
            for fuller in _FULLER:
                if isinstance(ask(replace(form, **fuller)), Reply):
                    form = endpoint.api_forms[api]
            endpoint.api_forms[api] = form
            return reply
    raise answer


def _try_other_keys(endpoint: Endpoint) -> None:
    """Check that the other keys work. If the server needs no key, invent two to act as clients.

    No keys are invented if a header or the query may name the tenant, since both would then be that
    same tenant.
    """
    given = " ".join([*endpoint.additions.headers, endpoint.address.query]).lower()
    keyless = not any(endpoint.keys) and not CREDENTIAL.search(given)
    if keyless:
        endpoint.keys = ["sidelight-client-1", "sidelight-client-2"]
    try:
        for tenant in range(1, len(endpoint.keys)):
            endpoint.generate(_PROMPT, max_tokens=1, tenant=tenant)
    except Rejected:
        if not keyless:
            raise
        endpoint.keys = [None]
