"""OpenAI's chat completions."""

from sidelight.protocols.api import TOOL, TOOL_SCHEMA, Api, Said, Usage, inside, objects, text_of
from sidelight.protocols.wire_json import Json

TOOLS: Json = {"tools": [{"type": "function", "function": TOOL | {"parameters": TOOL_SCHEMA}}]}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")


def _said(payload: Json) -> Said:
    for choice in objects(payload.get("choices"))[:1]:
        delta = choice.get("delta") or choice.get("message")
        content = inside(delta, "content")
        thoughts = [inside(delta, name) for name in _REASONING_FIELDS]
        thoughts += [part.get("thinking") for part in objects(content)]
        # Some servers send the same reasoning in two fields.
        yield "reasoning", next(filter(None, map(text_of, thoughts)), None)
        yield "text", text_of(content) or inside(delta, "refusal")
        for call in objects(inside(delta, "tool_calls")):
            yield "tool calls", inside(call, "function", "arguments")
        yield "tool calls", inside(delta, "function_call", "arguments")


def _finish_reason(payload: Json) -> object:
    return next((choice.get("finish_reason") for choice in objects(payload.get("choices"))), None)


API = Api(
    name="chat",
    path="/chat/completions",
    request=lambda ask: {"messages": ask.messages, "max_tokens": ask.max_tokens, **ask.sampling},
    usage_request={"stream_options": {"include_usage": True}},
    limit_fields=("max_tokens", "max_completion_tokens"),
    requests_for={
        "reasoning": (
            {"reasoning_effort": "low"},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
            {"reasoning": {"enabled": True}},
            {"thinking": {"type": "enabled"}},
        ),
        "tool calls": (
            TOOLS | {"tool_choice": "required"},
            TOOLS | {"tool_choice": {"type": "function", "function": {"name": TOOL["name"]}}},
            TOOLS,
        ),
    },
    prompt_fields=("messages",),
    said=_said,
    finish_reason=_finish_reason,
    usage=lambda payload: Usage(*(inside(payload, "usage", name) for name in Usage._fields)),
)
