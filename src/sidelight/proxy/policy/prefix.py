"""Starts a prompt with its tenant's tag, so that a prefix cache matches no one else's.

Chat templates differ in what they put first: the system prompt, the first message or the tools.
So each of the three gets the tag.
"""

from collections.abc import Iterator
from typing import Any

from sidelight.protocols.api import Api
from sidelight.protocols.wire_json import Json

_SYSTEM_ROLES = ("system", "developer")
# These return the prompt a token at a time, where the tag could not be taken out again.
_ECHO_FIELDS = ("prompt_logprobs", "return_token_ids", "return_token_offsets")


def tag_prompt(request: Json, api: Api, tag: str) -> bool:
    """Edits `request`, or returns False and leaves it as it was."""
    fields = [key for name in api.prompt_fields for key in _keys(request, name) if request[key]]
    tagged = {key: _tagged(request[key], tag, api) for key in fields}
    if None in tagged.values() or _echoes_tokens(request):
        return False
    request.update(tagged)
    for tools in _values(request, "tools"):
        if isinstance(tools, list) and tools and isinstance(tools[0], dict):
            _tag_tool(next(_values(tools[0], "function"), tools[0]), tag)
    return True


def _echoes_tokens(request: Json) -> bool:
    asked = {key for key, value in request.items() if value is not None and value is not False}
    return asked >= {"echo", "logprobs"} or not asked.isdisjoint(_ECHO_FIELDS)


def _tagged(prompt: object, tag: str, api: Api) -> object:
    if isinstance(prompt, str):
        return tag + prompt
    if not isinstance(prompt, list):
        return None
    if all(isinstance(each, str) for each in prompt):
        return [tag + each for each in prompt]
    if not all(isinstance(each, dict) for each in prompt) or api.prompt_fields == ("prompt",):
        return None  # token ids, or a prompt of an engine's own form
    if prompt[0].get("type") == api.text_part:
        return _tagged_content(prompt, tag, api.text_part)
    return _tagged_messages(list(prompt), tag, api)


def _tagged_messages(messages: list[Json], tag: str, api: Api) -> list[Json] | None:
    roles = [next(_values(message, "role"), None) for message in messages]
    system = next((n for n, role in enumerate(roles) if role in _SYSTEM_ROLES), None)
    first = next((n for n, role in enumerate(roles) if role not in _SYSTEM_ROLES), None)
    for place in (system, first):
        if place is None:
            continue
        message = messages[place]
        # Ollama puts a message's images before its text, and a response's items may have no text.
        if any(_values(message, "images")) or roles[place] is None:
            messages.insert(place, {"role": "user", "content": tag})
            continue
        said = roles[place] == "assistant" and api.text_part == "input_text"
        part = "output_text" if said else api.text_part
        keys = _keys(message, "content") or ["content"]
        content = {key: _tagged_content(message.get(key), tag, part) for key in keys}
        if None in content.values():
            return None
        messages[place] = message | content
    return messages


def _tagged_content(content: object, tag: str, part: str) -> object:
    if isinstance(content, list):
        return [{"type": part, "text": tag}, *content]
    return tag + (content or "") if isinstance(content, str | None) else None


def _tag_tool(tool: object, tag: str) -> None:
    """A vendor's built-in tool has no schema, and may take no description."""
    if isinstance(tool, dict) and {"parameters", "input_schema", "description"} & set(
        map(str.lower, tool)
    ):
        for key in _keys(tool, "description") or ["description"]:
            tool[key] = _tagged_content(tool.get(key), tag, "text")


def _keys(node: Json, name: str) -> list[str]:
    """Ollama reads keys in any letter case."""
    return [key for key in node if key.casefold() == name]


def _values(node: Json, name: str) -> Iterator[Any]:
    return (node[key] for key in _keys(node, name))
