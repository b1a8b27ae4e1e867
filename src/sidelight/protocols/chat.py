"""OpenAI's chat completions."""

from sidelight.protocols.api import Api, Ask, Said, inside, objects
from sidelight.protocols.wire_json import Json


def _request(ask: Ask) -> Json:
    return {"messages": [{"role": "user", "content": ask.prompt}], "max_tokens": ask.max_tokens}


def _said(payload: Json) -> Said:
    for choice in objects(payload.get("choices"))[:1]:
        delta = choice.get("delta") or choice.get("message")
        yield "reasoning", inside(delta, "reasoning_content") or inside(delta, "reasoning")
        yield "text", inside(delta, "content")


def finish_reason(payload: Json) -> object:
    return next((choice.get("finish_reason") for choice in objects(payload.get("choices"))), None)


API = Api(
    name="chat", path="/chat/completions", request=_request, said=_said, finish_reason=finish_reason
)
