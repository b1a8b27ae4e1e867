"""Restates a request of another API for Ollama's own routes, in order to measure its prompt.

The result gives the same prompt for ordinary requests. A part that is not known here is kept as its
JSON, so the prompt can come out longer than the real one, but not shorter.
"""

from collections.abc import Iterator
from typing import Any

from sidelight.protocols.api import inside, objects
from sidelight.protocols.wire_json import Json, dump, load_object

_CALLS = ("function_call", "tool_use", "server_tool_use")
_THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content", "encrypted_content")


def chat_of(request: Json, api: str) -> Json:
    """Return the `messages`, `tools` and `think` of a chat, responses or messages request."""
    system = request.get("instructions") or request.get("system")
    items = request.get("messages") or request.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    opening = [{"role": "system", "content": system}] if system else []
    messages: list[Json] = []
    for item in opening + objects(items):
        for message in _messages(item):
            # The Responses API gives one turn's thinking, text and calls as separate items.
            is_same_turn = api == "responses" and messages and messages[-1]["role"] == "assistant"
            if is_same_turn and message["role"] == "assistant":
                _extend(messages[-1], message)
            else:
                messages.append(message)
    for message in messages:
        for name in ("content", "thinking"):
            message[name] = ("\n\n" if api == "chat" else "").join(message[name])
    return {"messages": messages, "tools": list(_tools(request.get("tools"))), **_think(request)}


def _messages(item: Json) -> Iterator[Json]:
    kind = str(item.get("type"))
    is_result = kind.endswith(("_output", "tool_result"))
    role = "tool" if is_result else item.get("role") or "assistant"
    message: Json = {"role": role, "content": [], "thinking": [], "images": [], "tool_calls": []}
    if role == "tool" and (name := item.get("name")):
        message["tool_name"] = str(name)
    content = item.get("output") or item.get("content")
    if isinstance(content, str):
        message["content"].append(content)
    results: list[Json] = []
    for part in objects(content):
        if not is_result and str(part.get("type")).endswith("tool_result"):
            results += _messages(part)
        elif not _add_part(message, part):
            message["content"].append(dump(part).decode())
    for part in [item, *objects(item.get("tool_calls"))]:
        _add_part(message, part)
    if message["content"] or message["images"] or message["tool_calls"] or not results:
        yield message
    yield from results


def _add_part(message: Json, part: Json) -> bool:
    """Add the part's text, thinking, image or call to `message`. Return whether it had any."""
    texts = {
        "content": [part.get("text")],
        "thinking": [part.get(name) for name in _THINKING_FIELDS],
        "images": [_image(part)],
    }
    found = {name: [each for each in listed if type(each) is str] for name, listed in texts.items()}
    call = part if part.get("type") in _CALLS else part.get("function")
    _extend(message, found | {"tool_calls": [_call(call)] if isinstance(call, dict) else []})
    return isinstance(call, dict) or any(found.values())


def _extend(message: Json, more: Json) -> None:
    for name in ("content", "thinking", "images", "tool_calls"):
        message[name] += more[name]


def _image(part: Json) -> Any:
    """Return the base64 data of an inline image or sound, or None."""
    url = inside(part, "image_url", "url") or part.get("image_url")
    if isinstance(url, str) and url.startswith("data:"):
        return url.partition(",")[2]
    if part.get("type") == "image":
        return inside(part, "source", "data")
    return inside(part, "input_audio", "data")


def _call(call: Json) -> Json:
    given = call.get("arguments") or call.get("input") or {}
    arguments = load_object(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict):
        arguments = {"input": given}
    return {"function": {"name": str(call.get("name")), "arguments": arguments}}


def _tools(listed: object, namespace: str = "") -> Iterator[Json]:
    for tool in objects(listed):
        if isinstance(tool.get("function"), dict):
            yield tool
        elif tool.get("type") == "namespace":
            yield from _tools(tool.get("tools"), f"{namespace}{tool.get('name')}.")
        else:
            function = {
                "name": namespace + str(tool.get("name") or tool.get("type")),
                "description": tool.get("description"),
                "parameters": tool.get("parameters") or tool.get("input_schema"),
            }
            yield {"type": "function", "function": function}


def _think(request: Json) -> Json:
    """Some templates start differently when thinking is turned off or has a level."""
    effort = request.get("reasoning_effort") or inside(request, "reasoning", "effort")
    if effort == "none" or inside(request, "thinking", "type") == "disabled":
        return {"think": False}
    return {"think": effort} if effort in ("low", "medium", "high") else {}
