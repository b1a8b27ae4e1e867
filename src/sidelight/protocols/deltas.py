"""Merges consecutive chat or completion deltas into one event with one envelope.

Two deltas merge only when they are equal apart from the parts that clients concatenate. Anything
this module does not know therefore either is the same in both, or keeps them apart.
"""

from typing import Any

from sidelight.protocols.wire_json import Json, dump

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")
# Clients keep the latest of these: the clock, running totals and vendors' own padding.
_LATEST_WINS = ("created", "usage", "obfuscation", "p")


class Delta:
    """A chunk taken apart into what accumulates and the envelope around it."""

    __slots__ = ("_chunk", "_field", "_holder", "_latest", "_lists", "_text", "index", "size")

    def __init__(self, chunk: Json, holder: Json, field: str) -> None:
        choice = chunk["choices"][0]
        self.index = choice.get("index")
        self._chunk, self._holder, self._field = chunk, holder, field
        self._text: str = holder[field]
        holder[field] = ...  # equal only to another delta that carries the same field
        self._latest = {}
        for key in _LATEST_WINS:
            if chunk.get(key) is not None:
                self._latest[key], chunk[key] = chunk[key], ...
        self._lists: list[tuple[Json, str, list[Any]]] = []
        self.size = len(self._text)
        """Roughly the bytes that merging this delta adds."""
        if choice.get("token_ids"):
            self._take_list(choice, "token_ids")
        if isinstance(logprobs := choice.get("logprobs"), dict):
            for key in sorted(logprobs):
                self._take_list(logprobs, key)

    def _take_list(self, holder: Json, key: str) -> None:
        if isinstance(values := holder[key], list):
            self._lists.append((holder, key, values))
            self.size += len(dump(values))
            holder[key] = ...

    @property
    def only_field(self) -> str | None:
        """The name of the text, unless lists accumulate beside it."""
        return None if self._lists else self._field

    def absorb(self, later: "Delta") -> bool:
        """Appends `later` to this delta if no client could tell the difference."""
        if self._chunk != later._chunk:
            return False
        self._text += later._text
        self._latest = later._latest
        self.size += later.size
        for position, (_, _, more) in enumerate(later._lists):
            self._lists[position][2].extend(more)
        return True

    def encode(self) -> bytes:
        """The event; this puts the chunk back together, so nothing merges afterwards."""
        self._holder[self._field] = self._text
        self._chunk.update(self._latest)
        for holder, key, values in self._lists:
            holder[key] = values
        return b"data: %s\n\n" % dump(self._chunk)


def take_apart(chunk: Json) -> Delta | None:
    """`chunk`, which holds one unfinished choice, as a `Delta` if it continues a single text."""
    choice = chunk["choices"][0]
    delta = choice.get("delta")
    if not isinstance(delta, dict):
        return Delta(chunk, choice, "text") if isinstance(choice.get("text"), str) else None
    filled = [key for key, value in delta.items() if value and key != "role"]
    if len(filled) != 1:
        return None
    field = filled[0]
    value = delta[field]
    if field in _TEXT_FIELDS:
        return Delta(chunk, delta, field) if isinstance(value, str) else None
    match field, value:
        case "tool_calls", [{"index": int(), "function": dict(call)} as entry]:
            # An id opens a call, and some servers give every call the same index.
            return None if entry.get("id") else _arguments(chunk, call)
        case "function_call", dict(call):
            return _arguments(chunk, call)
    return None


def _arguments(chunk: Json, call: Json) -> Delta | None:
    continues = isinstance(call.get("arguments"), str) and not call.get("name")
    return Delta(chunk, call, "arguments") if continues else None
