"""Starts a prompt with its tenant's tag, so that a prefix cache matches no one else's.

Chat templates differ in what they put first: any one system message, the first message that has a
role they know, or the tools. So each of these gets the tag.
"""

import re
from collections.abc import Iterator
from typing import Any

from sidelight.protocols.api import Api, objects
from sidelight.protocols.wire_json import Json

_SYSTEM_ROLES = ("system", "developer")
# These return the prompt a token at a time, where the tag could not be taken out again.
_ECHO_FIELDS = (
    *("prompt_logprobs", "return_token_ids", "return_token_offsets", "return_prompt_token_ids"),
    "enable_response_messages",
)
_LONGEST_SETTING = 16
# A role or a tool's name comes before the tag. With these, it could go on to spell a prompt.
_ENDS_A_NAME = re.compile(r'[\n"<>(){}|]')


def tag_prompt(request: Json, api: Api, tag: str) -> bool:
    """Edits `request`, or returns False and leaves it as it was."""
    fields = [key for name in api.prompt_fields for key in _keys(request, name) if request[key]]
    tagged = {key: _tagged(key.casefold(), request[key], tag, api) for key in fields}
    if None in tagged.values() or _echoes_tokens(request) or _gives_a_template_text(request):
        return False
    request.update(tagged)
    for tools in (*_values(request, "tools"), *_values(request, "functions")):
        _tag_tools(objects(tools), tag)
    return True


def _echoes_tokens(request: Json) -> bool:
    asked = {key for key, value in request.items() if value is not None and value is not False}
    return asked >= {"echo", "logprobs"} or not asked.isdisjoint(_ECHO_FIELDS)


def _gives_a_template_text(request: Json) -> bool:
    """A template may put its variables before the tag, and they may replace its messages."""
    names = [message.get("role") for message in objects(request.get("messages"))]
    names += [tool.get("name") for tool in objects(request.get("tools"))]
    if any(_ENDS_A_NAME.search(str(name)) for name in names):
        return True
    variables = request.get("chat_template_kwargs")
    return bool(request.get("documents") or request.get("chat_template")) or any(
        len(value) > (_LONGEST_SETTING if isinstance(value, str) else 0)
        for value in (variables.values() if isinstance(variables, dict) else ())
        if isinstance(value, str | list | dict)
    )


def _tagged(field: str, prompt: object, tag: str, api: Api) -> object:
    if isinstance(prompt, str) or field == "system":
        return _tagged_content(prompt, tag, api.text_part)
    if not isinstance(prompt, list):
        return None
    if all(isinstance(each, str) for each in prompt):
        return [tag + each for each in prompt]
    if field == "prompt" or not all(isinstance(each, dict) for each in prompt):
        return None  # token ids, or a prompt of an engine's own form
    return _tagged_messages(prompt, tag, api)


def _tagged_messages(messages: list[Json], tag: str, api: Api) -> list[Json] | None:
    """Tags every system message, and each role's first until a user has spoken."""
    tagged: list[Json] = []
    seen: set[str] = set()
    for message in messages:
        role = " ".join(map(str, _values(message, "role")))
        if role not in _SYSTEM_ROLES and not seen.isdisjoint(("user", role)):
            tagged.append(message)
            continue
        seen.add(role)
        field = "content" if role else "output"  # nothing may come between a call and its output
        # Ollama puts a message's images before its text, and a response's items may have no text.
        if any(_values(message, "images")) or not (role or isinstance(message.get(field), str)):
            tagged += [{"role": "user", "content": tag}, message]
            continue
        said = role == "assistant" and api.text_part == "input_text"
        part = "output_text" if said else api.text_part
        keys = _keys(message, field) or [field]
        content = {key: _tagged_content(message.get(key), tag, part) for key in keys}
        if None in content.values():
            return None
        tagged.append(message | content)
    return tagged


def _tagged_content(content: object, tag: str, part: str) -> object:
    if isinstance(content, list):
        return [{"type": part, "text": tag}, *content]
    return tag + (content or "") if isinstance(content, str | None) else None


def _tag_tools(tools: list[Json], tag: str) -> None:
    """Up to the first function: engines skip other tools, and a built-in one takes no text."""
    for entry in tools:
        tool = next(_values(entry, "function"), entry.get("custom", entry))
        is_function = entry.get("type") in (None, "function", "custom")
        if isinstance(tool, dict) and (is_function or {"description", "input_schema"} & set(tool)):
            keys = _keys(tool, "description") or ["description"]
            described = {key: _tagged_content(tool.get(key), tag, "text") for key in keys}
            # Templates print a tool's keys in order, and its schema must come after the tag.
            names = {key: tool[key] for key in ("type", "name") if key in tool}
            ordered = names | described | tool | described
            tool.clear()
            tool.update(ordered)
        if is_function:
            return


def _keys(node: Json, name: str) -> list[str]:
    """Ollama reads keys in any letter case."""
    return [key for key in node if key.casefold() == name]


def _values(node: Json, name: str) -> Iterator[Any]:
    return (node[key] for key in _keys(node, name))
