"""OpenAI's responses."""

from sidelight.protocols.api import (
    TOOL,
    TOOL_SCHEMA,
    Api,
    Kind,
    Said,
    Usage,
    inside,
    objects,
    text_of,
)
from sidelight.protocols.wire_json import Json

_FINAL = ("response.completed", "response.incomplete", "response.failed")
_OPENING = ("created", "queued", "in_progress", "output_item.added", "content_part.added")
_TOOLS: Json = {"tools": [{"type": "function", **TOOL, "parameters": TOOL_SCHEMA}]}


def _kind(name: str) -> Kind:
    return "reasoning" if "reasoning" in name else "tool calls" if "_call" in name else "text"


def _said(payload: Json) -> Said:
    name = str(payload.get("type"))
    if name.startswith("response.") and name.endswith(".delta"):
        yield _kind(name), payload.get("delta")
    for item in objects(payload.get("output")):
        text = item.get("arguments") or item.get("content") or item.get("summary")
        yield _kind(str(item.get("type"))), text_of(text)


def _finish_reason(payload: Json) -> object:
    if payload.get("type") not in _FINAL:
        return None
    return "length" if inside(payload, "response", "status") == "incomplete" else "stop"


def _usage(payload: Json) -> Usage:
    usage = inside(payload, "response", "usage") or payload.get("usage")
    return Usage(inside(usage, "input_tokens"), inside(usage, "output_tokens"))


API = Api(
    name="responses",
    path="/responses",
    request=lambda ask: {"input": ask.prompt, "max_output_tokens": ask.max_tokens, **ask.sampling},
    requests_for={
        "reasoning": (
            {"reasoning": {"effort": "low", "summary": "auto"}},
            {"reasoning": {"effort": "low"}},
        ),
        "tool calls": (_TOOLS | {"tool_choice": "required"}, _TOOLS),
    },
    said=_said,
    finish_reason=_finish_reason,
    usage=_usage,
    prompt_fields=("instructions", "input"),
    text_part="input_text",
    frame_scale=6,
    type_prefixes=("response.",),
    preamble_types=tuple(f"response.{name}" for name in _OPENING),
    final_types=_FINAL,
)
