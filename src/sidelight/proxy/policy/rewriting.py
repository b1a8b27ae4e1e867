"""Rewrites a client's request body for the upstream.

It has no side effects, so it can run in a child process.
"""

from typing import Literal, NamedTuple

from sidelight.protocols import APIS
from sidelight.protocols.requests import REQUESTS
from sidelight.protocols.requests.common import COUNTER_SWITCHES
from sidelight.protocols.requests.shapes import FieldError, Holds, ReadContext
from sidelight.protocols.wire_json import PADDING_FIELD, Body, Json, dump, load_object, padded_size
from sidelight.proxy.http.errors import Refusal
from sidelight.proxy.policy.isolation import constraints, media, stored, truncation
from sidelight.proxy.policy.isolation.embedding_times import Inputs, inputs_of
from sidelight.proxy.policy.isolation.marks import Marks
from sidelight.proxy.policy.isolation.shared_prefix import SharedPrefixes
from sidelight.proxy.policy.isolation.tagging import Tagger
from sidelight.proxy.policy.isolation.untagged_inputs import inputs_of_pairs
from sidelight.proxy.policy.routes import ProxyRoute, frame_scale
from sidelight.proxy.policy.shared_keys import end_user_in
from sidelight.proxy.policy.tenants import Tenant
from sidelight.proxy.shaping.cleaning import Echoes

Mode = Literal["prefix", "salt", "off"]

_LONGEST_MODEL_NAME = 256
_LONGEST_CACHE_KEY = 64
_SKETCHED_BYTES = 32 * 1024


class Policy(NamedTuple):
    """The operator's settings, which apply to every request."""

    mode: Mode = "prefix"
    shared: SharedPrefixes = SharedPrefixes()
    allowed_fields: frozenset[str] = frozenset()
    needs_padding: bool = False
    max_draft: int | None = None
    sketched: bool = False


class Rules(NamedTuple):
    """Everything that is needed to rewrite one request."""

    policy: Policy
    route: ProxyRoute
    tenant: Tenant
    secret: bytes = b""
    refused: frozenset[tuple[str, str]] = frozenset()
    """The (model, optional addition) pairs that the upstream has rejected."""
    foreign: frozenset[str] = frozenset()
    """The stored ids in the request that its tenant does not own."""


class Isolated(NamedTuple):
    """What the proxy must remember about an isolated request in order to handle its response."""

    optional: tuple[str, ...] = ()
    """The additions that the upstream may refuse."""
    stored_ids: tuple[str, ...] = ()
    """The ids that the request names and that are forwarded unchanged. The tenant must own them."""
    echoes: Echoes | None = None
    inputs: Inputs | None = None
    """The hashed inputs of an embedding or a similar request that cannot be tagged."""
    may_be_cut: bool = False
    """Whether an upstream that truncates long prompts could drop the tag."""


class Rewritten(NamedTuple):
    body: bytearray
    isolated: Isolated
    frame_scale: int = 1
    streams: bool = False
    model: str = ""
    sketched_text: bytes = b""
    end_user: str = ""
    content_type: bytes = b"application/json"
    wants_raw_bytes: bool = False
    """Whether the response will be audio or plain text, which trailing spaces would corrupt."""


def rewrite(body: Body, rules: Rules) -> Rewritten:
    request, policy = load_object(body), rules.policy
    if request is None:
        raise Refusal(400, "invalid_json", "the request's body is not a JSON object")
    check_padding(len(body), policy, by_field=_unpad(request))
    api = APIS[rules.route.api] if rules.route.generates else None
    model = model[:_LONGEST_MODEL_NAME] if type(model := request.get("model")) is str else ""
    sketched = text_to_sketch(request) if api and policy.sketched else b""
    if policy.mode == "off":
        for field in COUNTER_SWITCHES:
            request.pop(field, None)
        isolated = Isolated()
    else:
        is_prompt = bool(api) or rules.route.api == "conversations"
        reading = ReadContext(
            policy.allowed_fields, for_a_tag=is_prompt and policy.mode == "prefix"
        )
        request = read_fields(request, rules.route, reading)
        refused = {name for of_model, name in rules.refused if of_model == model}
        isolated = _isolate(request, len(body), reading, rules, refused)
    if api and policy.max_draft is not None:
        cap_draft_window(request, policy.max_draft)
    return Rewritten(
        body=bytearray(dump(request)),
        isolated=isolated,
        frame_scale=frame_scale(api, request) if api else 1,
        streams=api is not None and request.get("stream", api.at_root) is True,
        model=model,
        sketched_text=sketched,
        end_user=end_user_in(request),
        wants_raw_bytes=rules.route.api == "speech" and request.get("stream_format") != "sse",
    )


def text_to_sketch(request: Json) -> bytes:
    """Return the request text that the sweep alert compares with the tenant's recent requests.

    Numeric fields such as `seed` are left out, so changing them does not make a request look new.
    """
    text = dump([value for value in request.values() if isinstance(value, str | list | dict)])
    is_long = len(text) > 2 * _SKETCHED_BYTES
    return text[:_SKETCHED_BYTES] + text[-_SKETCHED_BYTES:] if is_long else text


def without_a_body(code: str | None) -> Rewritten:
    """Return the rewrite for a request that has no body, such as fetching a stored response.

    The response may repeat tags that were made from the tenant's `code`.
    """
    marks = Marks("", code or "")
    echoes = _echoes(marks, {})._replace(call_prefix=marks.name_prefix) if code else None
    scale = APIS["responses"].frame_scale
    return Rewritten(bytearray(), Isolated(echoes=echoes), scale, content_type=b"")


def check_padding(size: int, policy: Policy, *, by_field: bool) -> None:
    if policy.needs_padding and not _is_padded(size, by_field=by_field):
        message = "the request is not padded: use sidelight.client (see --require-padding)"
        raise Refusal(400, "unpadded", message)


def read_fields(request: Json, route: ProxyRoute, reading: ReadContext) -> Json:
    try:
        written = REQUESTS[route.api].read(request, reading)
    except FieldError as error:
        ways = [f"--allow-field {error.name}"] if error.name else []
        ways += ["--isolation salt"] if error.only_for_a_tag else []
        advice = f"; the operator can allow it with {' or '.join(ways)}" if ways else ""
        code = "not_isolated" if ways else "invalid_request"
        raise Refusal(400, code, f"{error.path} {error.problem}{advice}") from None
    echoes_logprobs = written.get("echo") and written.get("logprobs") is not None
    if reading.for_a_tag and route.api == "completions" and echoes_logprobs:
        message = (
            "echo with logprobs would return the tenant's tag among the prompt's tokens; "
            "the operator can allow it with --isolation salt"
        )
        raise Refusal(400, "not_isolated", message)
    return written


def _isolate(
    request: Json, body_bytes: int, reading: ReadContext, rules: Rules, refused: set[str]
) -> Isolated:
    route, marks = rules.route, Marks.of(rules.tenant.salt)
    cached_inputs = inputs_of_pairs if route.api == "rerank" else inputs_of
    inputs = cached_inputs(request, rules.secret) if route.untaggable else None
    has_uuids = media.make_private(reading, marks, with_uuids="uuid" not in refused)
    optional = ["uuid"] if has_uuids else []
    if route.api == "conversations":
        return _isolate_items(request, reading, rules)._replace(optional=tuple(optional))
    if not (route.generates or route.untaggable):
        return Isolated(tuple(optional))
    constraints.make_private(request, reading, marks)
    stored_ids, renamed = stored.make_private(request, reading, rules.tenant.owner, rules.foreign)
    for place in reading.holding(Holds.CACHE_KEY):
        key = marks.name_prefix + place.value
        private = key if len(key) <= _LONGEST_CACHE_KEY else marks.private_id(key)
        renamed[private] = place.value
        place.set(private)
    fields: Json = {"cache_salt": marks.salt}
    tagger = Tagger(route.api, marks, rules.policy.shared)
    if reading.for_a_tag:
        tagger.tag(request, reading)
        optional += truncation.keep_tag(request, reading, tagger, refused)
        # A salt would make the public prefix private too. llama.cpp can be set to reuse text
        # from the middle of another prompt.
        fields = {"n_cache_reuse": 0} | ({} if tagger.used_shared_prefix else fields)
    else:
        fields = {"cache_prompt": False} | fields  # llama.cpp has no salt
    # This divides LiteLLM's caches, which also hold token counts and match similar prompts.
    if route.untaggable or reading.for_a_tag:
        fields["cache"] = {"namespace": marks.code}
    may_be_cut = reading.for_a_tag and truncation.may_be_cut(
        request, body_bytes, reading, route.api
    )
    if may_be_cut:
        fields |= truncation.KEEP_START
    fields = {name: value for name, value in fields.items() if name not in refused}
    request.update(fields)
    # With no tag, a prompt must never be sent without its salt.
    essential = "cache_salt" if route.generates and not reading.for_a_tag else None
    optional = [name for name in fields if name != essential] + optional
    echoes_prompt = reading.for_a_tag and route.api == "completions" and bool(request.get("echo"))
    echoes = _echoes(marks, renamed)._replace(in_choices=echoes_prompt)
    if tagger.renamed_a_tool:
        echoes = echoes._replace(call_prefix=marks.name_prefix)
    return Isolated(tuple(optional), stored_ids, echoes, inputs, may_be_cut)


def _isolate_items(request: Json, reading: ReadContext, rules: Rules) -> Isolated:
    """Isolate the items that are added to a conversation.

    They will start a later prompt, so they are tagged as that prompt's input would be.
    """
    marks = Marks.of(rules.tenant.salt)
    constraints.make_private(request, reading, marks)
    stored_ids, renamed = stored.make_private(request, reading, rules.tenant.owner, rules.foreign)
    if reading.for_a_tag:
        as_input = {"input": request.get("items"), "conversation": rules.route.stored_id}
        Tagger("responses", marks, rules.policy.shared).tag(as_input, reading)
    return Isolated((), stored_ids, _echoes(marks, renamed))


def _echoes(marks: Marks, renamed: dict[str, str]) -> Echoes:
    return Echoes(marks.tag, marks.in_text, marks.tool_name, renamed)


def cap_draft_window(request: Json, cap: int) -> None:
    """Asks for at most `cap` draft tokens a step; a client may only ask for fewer."""
    nested = request.get("speculative")
    asked = request.get("speculative.n_max", nested.get("n_max") if type(nested) is dict else None)
    for field in [field for field in request if field.partition(".")[0] == "speculative"]:
        del request[field]
    request["speculative.n_max"] = asked if type(asked) is int and 0 <= asked < cap else cap


def _unpad(request: Json) -> bool:
    """Remove the padding field from `request`, and return whether there was one."""
    extra = request.get("extra_body")
    if isinstance(extra, dict) and extra.pop(PADDING_FIELD, None) is not None:
        request |= request.pop("extra_body")  # as a vendor's client would have sent it
        return True
    return request.pop(PADDING_FIELD, None) is not None


def _is_padded(size: int, *, by_field: bool) -> bool:
    """Return whether a body of `size` bytes has a padded size.

    Padding in a field gets some tolerance, since the caller may add an argument or put spaces in
    its JSON.
    """
    slack = size // 16 if by_field else 0
    return padded_size(size - slack) <= size + slack
