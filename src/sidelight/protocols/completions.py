"""OpenAI's plain completions."""

from sidelight.protocols import chat
from sidelight.protocols.api import Api, objects

API = Api(
    name="completions",
    path="/completions",
    request=lambda ask: {"prompt": ask.prompt, "max_tokens": ask.max_tokens, **ask.sampling},
    usage_request=chat.API.usage_request,
    prompt_fields=("prompt",),
    limit_fields=chat.API.limit_fields,
    said=lambda payload: (("text", c.get("text")) for c in objects(payload.get("choices"))[:1]),
    finish_reason=chat.API.finish_reason,
    usage=chat.API.usage,
)
