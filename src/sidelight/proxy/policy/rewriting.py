"""From a client's request body to the upstream's. Pure, so that another process can do it."""

from typing import NamedTuple

from sidelight.protocols import APIS
from sidelight.protocols.counters import SWITCHES
from sidelight.protocols.wire_json import PADDING_FIELD, Body, Json, dump, load_object, padded_size
from sidelight.proxy.http.errors import Refusal
from sidelight.proxy.policy.alerts import Sketch, sketch
from sidelight.proxy.policy.isolation import CACHE_FIELDS, Isolation
from sidelight.proxy.policy.prefix import tag_prompt
from sidelight.proxy.policy.routes import frame_scale

_LONGEST_MODEL_NAME = 256


class Rules(NamedTuple):
    api: str | None
    isolation: Isolation
    tag: str = ""
    keeps_cache_fields: bool = False
    needs_padding: bool = False
    max_draft: int | None = None
    sketched: bool = False


class Rewritten(NamedTuple):
    body: bytearray
    tag: str = ""
    """Empty unless the prompt has it."""
    frame_scale: int = 1
    streams: bool = False
    model: str = ""
    sketch: Sketch | None = None


def rewrite(body: Body, rules: Rules) -> Rewritten:
    request = load_object(body)
    if request is None:
        raise Refusal(400, "invalid_json", "the request's body is not a JSON object")
    if not _is_padded(len(body), by_field=_unpad(request)) and rules.needs_padding:
        message = "the request is not padded: use sidelight.client (see --require-padding)"
        raise Refusal(400, "unpadded", message)
    for field in SWITCHES if rules.keeps_cache_fields else SWITCHES + CACHE_FIELDS:
        request.pop(field, None)
    if rules.api is None:
        return Rewritten(bytearray(dump(request | rules.isolation.fields)))
    api, (fields, tagged, instead) = APIS[rules.api], rules.isolation
    counts = sketch(request) if rules.sketched else None
    if tagged and not tag_prompt(request, api, rules.tag):
        if instead is None:
            message = (
                "the request's prompt cannot be tagged: it must be text, not echoed as tokens, "
                "with no text in template variables (see --isolation)"
            )
            raise Refusal(400, "not_isolated", message)
        fields, tagged = instead, False
    if rules.max_draft is not None:
        cap_draft_window(request, rules.max_draft)
    return Rewritten(
        body=bytearray(dump(request | fields)),
        tag=rules.tag if tagged else "",
        frame_scale=frame_scale(api, request),
        streams=request.get("stream", api.at_root) is True,
        model=model[:_LONGEST_MODEL_NAME] if type(model := request.get("model")) is str else "",
        sketch=counts,
    )


def cap_draft_window(request: Json, cap: int) -> None:
    """Asks for at most `cap` draft tokens a step; a client may only ask for fewer."""
    nested = request.get("speculative")
    asked = request.get("speculative.n_max", nested.get("n_max") if type(nested) is dict else None)
    for field in [field for field in request if field.partition(".")[0] == "speculative"]:
        del request[field]
    request["speculative.n_max"] = asked if type(asked) is int and 0 <= asked < cap else cap


def _unpad(request: Json) -> bool:
    """Says whether there was a padding field. Trailing spaces went with the parsing."""
    extra = request.get("extra_body")
    if isinstance(extra, dict) and extra.pop(PADDING_FIELD, None) is not None:
        request |= request.pop("extra_body")  # as a vendor's client would have sent it
        return True
    return request.pop(PADDING_FIELD, None) is not None


def _is_padded(size: int, *, by_field: bool) -> bool:
    """A field's padding is a little off if the caller adds an argument, or spaces its JSON."""
    slack = size // 16 if by_field else 0
    return padded_size(size - slack) <= size + slack
