"""A short cut for most ticks: events that repeat the last delta's bytes around a new text.

They merge as `deltas` would merge them, without being parsed.
"""

import re
from typing import NamedTuple

_MOST_CHARACTERS = 512
# The inside of a JSON string, less the line separators that must be escaped for some clients.
_TEXT = re.compile(r'(?:[^"\\\x00-\x1f\x85\u2028\u2029]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++')
_OPENING = re.compile(r' *: *"')


class Envelope(NamedTuple):
    """An event on the wire, before and after its text."""

    before: str
    after: str

    def merge(self, chunk: bytes) -> bytes | None:
        """One event for all of `chunk`, if that is nothing but whole events in this envelope."""
        before, after = self
        try:
            events = chunk.decode()
        except UnicodeDecodeError:
            return None
        if not (events.startswith(before) and events.endswith(after)):
            return None
        texts = events[len(before) : -len(after)].split(after + before)
        text = "".join(texts)
        if len(text) > _MOST_CHARACTERS or not all(map(_TEXT.fullmatch, texts)):
            return None
        return f"{before}{text}{after}".encode()


def envelope_of(data: str, field: str) -> Envelope | None:
    """The envelope of an event's JSON, if `field` can only be the one that holds its text."""
    key = f'"{field}"'
    if data.count(key) != 1 or "\n" in data:
        return None
    opening = _OPENING.match(data, data.index(key) + len(key))
    text = opening and _TEXT.match(data, opening.end())
    if not text or not data.startswith('"', text.end()):
        return None
    envelope = Envelope(f"data: {data[: text.start()]}", f"{data[text.end() :]}\n\n")
    return envelope if "".join(envelope).isascii() else None
