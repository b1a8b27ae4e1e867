"""Anthropic's messages."""

from sidelight.protocols.api import Api, Ask, Said, inside
from sidelight.protocols.wire_json import Json


def _request(ask: Ask) -> Json:
    return {"messages": [{"role": "user", "content": ask.prompt}], "max_tokens": ask.max_tokens}


def _said(payload: Json) -> Said:
    yield "reasoning", inside(payload, "delta", "thinking")
    yield "text", inside(payload, "delta", "text")


def _finish_reason(payload: Json) -> object:
    reason = inside(payload, "delta", "stop_reason")
    return "length" if reason == "max_tokens" else reason


API = Api(
    name="messages",
    path="/messages",
    request=_request,
    said=_said,
    finish_reason=_finish_reason,
    frame_scale=3,
    type_prefixes=("message_", "content_block_"),
    preamble_types=("ping", "message_start", "content_block_start"),
    closing_types=("message_delta",),
    final_types=("message_stop",),
)
