"""Stops an engine from dropping the tenant's tag when it truncates a long prompt.

Most engines reject a prompt that exceeds their context, and the proxy asks the others to do so. An
engine that cannot be asked drops the oldest messages but keeps system messages, so the tag is
repeated in one. If that is not enough, it cuts tokens, which `context_check` prevents.
"""

from collections.abc import Set

from sidelight.protocols.requests.shapes import Holds, ReadContext
from sidelight.protocols.wire_json import Json, dump, padded_size
from sidelight.proxy.policy.isolation.media import MEDIA_FIELDS
from sidelight.proxy.policy.isolation.optional_fields import (
    FIRST_SYSTEM_MESSAGE,
    LATER_SYSTEM_MESSAGE,
)
from sidelight.proxy.policy.isolation.tagging import Tagger

KEEP_START = {"num_keep": -1}
"""The option that makes Ollama cut a prompt's end instead of its start. LiteLLM hands it on.

`truncate` would have to go in `extra_body`, and so replace the operator's.
"""
_ALWAYS_FITS_BYTES = 1024


def may_be_cut(request: Json, body_bytes: int, reading: ReadContext, api: str) -> bool:
    """Return whether a prompt could be too long, on an API that has no field to forbid a cut."""
    has_media = any(place.value for place in reading.holding(Holds.IMAGE))
    # A small body may be mostly the client's padding.
    may_be_padded = _ALWAYS_FITS_BYTES < body_bytes < 2 * padded_size(1)
    size = len(dump(request)) if may_be_padded else body_bytes
    is_settled = api.startswith("ollama") or "truncate" in reading.allowed
    return (size > _ALWAYS_FITS_BYTES or has_media) and not is_settled


def keep_tag(request: Json, reading: ReadContext, tagger: Tagger, refused: Set[str]) -> list[str]:
    """Edits a tagged request, and returns the addition that a template may refuse, if any."""
    if request.get("truncation") == "auto" and "truncation" not in reading.allowed:
        request["truncation"] = "disabled"
    if tagger.api.startswith("ollama") and "truncate" not in reading.allowed:
        request["truncate"] = False
        return []
    messages, opening = tagger.messages, tagger.opening
    if opening is None or tagger.has_system_tag or FIRST_SYSTEM_MESSAGE in refused:
        return []
    content = messages[opening].get("content")
    parts = content if isinstance(content, list) else []
    # Some templates and gateways move a message's media ahead of its text.
    has_media = any(part.get("type") in MEDIA_FIELDS for part in parts)
    is_last = opening == len(messages) - 1
    can_be_split = not is_last or len(parts) > 1  # Ollama makes a message of each part
    if not (has_media or (can_be_split and len(dump(messages)) > _ALWAYS_FITS_BYTES)):
        return []
    if not (has_media or is_last or LATER_SYSTEM_MESSAGE in refused):
        # In first place, it would replace the system prompt that the model has by default.
        messages.insert(opening + 1, {"role": "system", "content": tagger.marks.tag})
        return [LATER_SYSTEM_MESSAGE]
    if tagger.api == "messages":
        request["system"] = tagger.appended(request.get("system"))
    elif opening:
        messages[0]["content"] = tagger.appended(messages[0].get("content"))
    else:
        messages.insert(0, {"role": "system", "content": tagger.marks.tag})
    return [FIRST_SYSTEM_MESSAGE]
