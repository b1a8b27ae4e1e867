"""OpenAI's responses."""

from sidelight.protocols.api import Api, Ask, Said, inside
from sidelight.protocols.wire_json import Json

_FINAL = ("response.completed", "response.incomplete", "response.failed")
_OPENING = ("created", "queued", "in_progress", "output_item.added", "content_part.added")


def _request(ask: Ask) -> Json:
    return {"input": ask.prompt, "max_output_tokens": ask.max_tokens}


def _said(payload: Json) -> Said:
    kind = str(payload.get("type"))
    if kind.startswith("response.") and kind.endswith(".delta"):
        yield "reasoning" if "reasoning" in kind else "text", payload.get("delta")


def _finish_reason(payload: Json) -> object:
    if payload.get("type") not in _FINAL:
        return None
    return "length" if inside(payload, "response", "status") == "incomplete" else "stop"


API = Api(
    name="responses",
    path="/responses",
    request=_request,
    said=_said,
    finish_reason=_finish_reason,
    frame_scale=6,
    type_prefixes=("response.",),
    preamble_types=tuple(f"response.{name}" for name in _OPENING),
    final_types=_FINAL,
)
