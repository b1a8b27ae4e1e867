"""OpenAI's plain completions."""

from sidelight.protocols.api import Api, objects
from sidelight.protocols.chat import finish_reason

API = Api(
    name="completions",
    path="/completions",
    request=lambda ask: {"prompt": ask.prompt, "max_tokens": ask.max_tokens},
    said=lambda payload: (("text", c.get("text")) for c in objects(payload.get("choices"))[:1]),
    finish_reason=finish_reason,
)
