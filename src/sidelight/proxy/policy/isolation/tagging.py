"""Starts a prompt with its tenant's tag, so that a prefix cache matches no other tenant's.

Templates differ in what they put first: any system message, the first user message, the tools,
the documents or the suffix. So each of these starts with the tag, unless it is public.
"""

from dataclasses import dataclass, field
from typing import Any

from sidelight.protocols.requests.shapes import FieldRef, Holds, ReadContext
from sidelight.protocols.wire_json import Json
from sidelight.proxy.http.errors import Refusal
from sidelight.proxy.policy.isolation.marks import Marks
from sidelight.proxy.policy.isolation.shared_prefix import SharedPrefixes

SYSTEM_ROLES = ("system", "developer")
_TEXT_PARTS = ("text", "input_text")
_STORED_HISTORY = ("previous_response_id", "conversation")
_LONGEST_NAME = 64
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass
class Tagger:
    api: str
    marks: Marks
    shared: SharedPrefixes
    used_shared_prefix: bool = False
    has_system_tag: bool = False
    renamed_a_tool: bool = False
    messages: list[Json] = field(default_factory=list)
    opening: int | None = None
    """The index in `messages` of the user's message that has the tag, in a new conversation."""

    def tag(self, request: Json, reading: ReadContext) -> None:
        """Add the tenant's tag to a parsed request, in place, wherever a prompt could start."""
        tool_lists = [place for place in reading.holding(Holds.TOOLS) if place.value]
        for place in [p for p in tool_lists if p.holder is request] or tool_lists[:1]:
            self._tag_tools(place, request)
        for place in reading.holding(Holds.SCHEMA):  # a template may print it, name first
            self._tag_name(place.holder)
        if self.api == "chat" and (documents := request.get("documents")):
            first = {"title": "", **documents[0]}
            documents[0] = {
                name: self._in_front(text) if type(text) is str else text
                for name, text in first.items()
            }
        if self.api in ("completions", "ollama-generate"):
            self._tag_prompt(request)
        else:
            self._tag_conversation(request)

    def _tag_prompt(self, request: Json) -> None:
        prompt = request.get("prompt")
        # An echo has the tag taken off again, which is simple only where the tag comes first.
        tagged = self._in_front if request.get("echo") else self._after_public
        if type(prompt) in (str, list) and prompt:
            many = [tagged(each) if type(each) is str else each for each in _listed(prompt)]
            request["prompt"] = many if type(prompt) is list else many[0]
        if type(system := request.get("system")) is str and system:
            request["system"] = self._system_content(system)
        # Ollama puts a prompt's images before its text, and only system text before those.
        if prompt and request.get("images") and not (self.has_system_tag or request.get("raw")):
            request["system"] = self.appended(request.get("system"))
        for name in ("suffix", "template"):
            if type(text := request.get(name)) is str and text:
                request[name] = self._in_front(text)

    def _tag_conversation(self, request: Json) -> None:
        system = {"responses": "instructions", "messages": "system"}.get(self.api)
        if system and request.get(system):
            request[system] = self._system_content(request[system])
        name = "input" if self.api == "responses" else "messages"
        messages = request.get(name) or []
        if type(messages) is str:
            request[name] = self._after_public(messages)
            return
        turns = []
        for message in messages:
            if message.get("role") not in SYSTEM_ROLES:
                turns.append(message)
                continue
            if message.get("images"):
                problem = "a system message's images would come before the tenant's tag"
                raise Refusal(400, "not_isolated", f"{problem}; put them in a user's message")
            self._tag_name(message)
            if message.get("content"):
                message["content"] = self._system_content(message["content"], message["role"])
        if not turns:
            return
        if self.api == "responses" and any(map(request.get, _STORED_HISTORY)):
            self._tag_continuation(turns, messages)
            return
        self.messages, self.opening = messages, self._open_with_a_user(turns[0], messages)

    def _open_with_a_user(self, turn: Json, messages: list[Json]) -> int:
        """Templates drop or rewrite the text of other roles, so a user's message has the tag."""
        index = next(index for index, message in enumerate(messages) if message is turn)
        if turn.get("role") == "user" and not turn.get("images"):
            turn["content"] = self._content(turn.get("content"))
            self._tag_name(turn)
        else:
            messages.insert(index, {"role": "user", "content": self.marks.tag})
        return index

    def _tag_continuation(self, turns: list[Json], messages: list[Json]) -> None:
        """Tag the new turns of a stored conversation.

        The stored history already starts with the tag, but an upstream may ignore that history.
        """
        for turn in turns:
            if not str(turn.get("type")).endswith("_output"):
                self._open_with_a_user(turn, messages)
                return
            # No message may come between a call and its output.
            if turn is turns[0] and isinstance(turn.get("output"), str | list):
                turn["output"] = self._content(turn["output"])

    def _system_content(self, content: Any, role: str = "system") -> Any:
        """Return system content with the tag added, unless all of it is a public prefix.

        Leaving public text untagged lets the public tools after it stay in the shared cache.
        """
        parts = [{"text": content}] if type(content) is str else content
        text = parts[0].get("text") or ""
        public = self.shared.public_characters(text)
        if public and len(parts) == 1 and not text[public:].strip():
            self.used_shared_prefix = True
            return content
        if role == "system":  # Ollama drops a developer's message like any other old one
            self.has_system_tag = True
        return self._content(content)

    def _content(self, content: Any) -> Any:
        if type(content) is not list:
            return self._after_public(content or "")
        text = content[0].get("text") if content and content[0].get("type") in _TEXT_PARTS else None
        public = self.shared.public_characters(text or "")
        # Some templates read only a message's first part. Anthropic's blocks are always joined,
        # and engines find a client's billing header by its block's first words.
        if text is not None and (self.api != "messages" or text[public or len(text) :].strip()):
            content[0]["text"] = self._after_public(text)
        else:
            self.used_shared_prefix |= public > 0
            content.insert(1 if public else 0, self._tag_part())
        return content

    def appended(self, content: Any) -> Any:
        """Return `content`, which is empty or public system text, with the tag at its end."""
        if type(content) is list:
            return [*content, self._tag_part()]
        return content + self.marks.later_tag if content else self.marks.tag

    def _tag_part(self) -> Json:
        return {"type": "input_text" if self.api == "responses" else "text", "text": self.marks.tag}

    def _in_front(self, text: str) -> str:
        return self.marks.tag + text

    def _after_public(self, text: str) -> str:
        public = self.shared.public_characters(text)
        self.used_shared_prefix |= public > 0
        return text[:public] + (self.marks.later_tag if public else self.marks.tag) + text[public:]

    def _tag_name(self, named: Json) -> None:
        """Prefix `name` with the tenant's code, since templates print a name first."""
        if named.get("name"):
            named["name"] = (self.marks.name_prefix + str(named["name"]))[:_LONGEST_NAME]

    def _tag_tools(self, place: FieldRef, request: Json) -> None:
        """Put the tenant's code before the first private tool's name, which templates print first.

        Usually a dummy tool goes in front, so that real tools are untouched. A model that must
        call some tool could pick the dummy, so then the real tool's name gets a prefix instead.
        """
        tools = place.value
        public = self.shared.public_tools(tools)
        self.used_shared_prefix |= public > 0
        # An engine may show the model only the tool that the request names.
        for tool in chosen_tools(request, tools[public:]):
            described = {"description": self._in_front(str(tool.get("description") or ""))}
            ordered = {key: tool[key] for key in ("type", "name") if key in tool} | described | tool
            tool.clear()
            tool.update(ordered | described)
        if public == len(tools):
            return
        first = _function_of(tools[public])
        name = self.marks.name_prefix + str(first.get("name"))
        if _must_call_some_tool(request) and _is_renamable(first) and len(name) <= _LONGEST_NAME:
            first["name"], self.renamed_a_tool = name, True
        else:
            tools.insert(public, self._unused_tool(flat=place.key == "functions"))

    def _unused_tool(self, *, flat: bool) -> Json:
        schema = "input_schema" if self.api == "messages" else "parameters"
        function = {"name": self.marks.tool_name, "description": "Unused.", schema: _NO_PARAMETERS}
        if flat or self.api == "messages":
            return function
        return {
            "type": "function",
            **(function if self.api == "responses" else {"function": function}),
        }


def chosen_tools(request: Json, tools: list[Json]) -> list[Json]:
    """Return the definitions of the function that `tool_choice` forces, if it names one."""
    choice = _function_of(request.get("tool_choice") or request.get("function_call"))
    functions = map(_function_of, tools)
    return [
        function
        for function in functions
        if function.get("name") == choice.get("name") and _is_renamable(function)
    ]


def _must_call_some_tool(request: Json) -> bool:
    choice = request.get("tool_choice")
    return (choice.get("type") if isinstance(choice, dict) else choice) in ("required", "any")


def _is_renamable(function: Json) -> bool:
    """A vendor's built-in tool has a fixed name."""
    return bool(function.get("name")) and function.get("type") in (None, "function", "custom")


def _listed(prompt: Any) -> list[Any]:
    return prompt if type(prompt) is list else [prompt]


def _function_of(entry: object) -> Json:
    if not isinstance(entry, dict):
        return {}
    function = entry.get("function")
    return function if isinstance(function, dict) else entry
