"""Reads an upstream's event stream: what each event is for, and whether the answer is whole."""

from enum import Enum, auto
from typing import NamedTuple

from sidelight.protocols import APIS, sse
from sidelight.protocols.counters import Drafts, drafts_in, may_have_counters, remove_counters
from sidelight.protocols.deltas import Delta, take_apart
from sidelight.protocols.wire_json import Json, dump, error_body, load_object
from sidelight.proxy.shaping.envelope import Envelope, envelope_of

_MAX_CHOICES = 1024


class Role(Enum):
    PREAMBLE = auto()
    """Sent before the model has produced anything."""
    OUTPUT = auto()
    CLOSING = auto()
    """A client may hang up on seeing it, which would show when the answer really ended."""
    LAST_OUTPUT = auto()
    """Output and a finish reason in one event."""
    OTHER = auto()


class Piece(NamedTuple):
    role: Role
    event: bytes | Delta
    has_id: bool = False


_TYPE_PREFIXES = tuple(prefix for api in APIS.values() for prefix in api.type_prefixes)
_PREAMBLE_TYPES = {kind for api in APIS.values() for kind in api.preamble_types}
_FINAL_TYPES = {"error"}.union(*(api.final_types for api in APIS.values()))
_CLOSING_TYPES = _FINAL_TYPES.union(*(api.closing_types for api in APIS.values()))


class Answer:
    """Turns an upstream's bytes into pieces for the client, with the counters removed."""

    def __init__(self, max_event_bytes: int = sse.MAX_EVENT_BYTES) -> None:
        self._parser, self._limit = sse.Parser(max_event_bytes), max_event_bytes
        self._envelope: Envelope | None = None
        self._finished: dict[int, bool] = {}
        self._events = 0
        self._typed = self._chunked = False
        self._final = self._edited = False
        self.over = False
        """Nothing more need be read."""
        self.failure: str | None = None
        self.drafts: Drafts | None = None

    def feed(self, chunk: bytes, *, merged: bool = False) -> list[Piece]:
        """With `merged`, deltas may come back as one finished event that merges no further."""
        whole_events = merged and self._parser.between_events and len(chunk) <= self._limit
        if whole_events and self._envelope and (event := self._envelope.merge(chunk)):
            return [Piece(Role.OUTPUT, event)]
        try:
            events = self._parser.feed(chunk)
        except sse.EventTooLarge as error:
            return self.fail("upstream_event_too_large", f"{error} (see --max-event-bytes)")
        pieces = [self._piece(event) for event in events if not self.over]
        if pieces:
            last = pieces[-1].event
            field = last.only_field if isinstance(last, Delta) and not self._edited else None
            self._envelope = envelope_of(events[-1].data, field) if field else None
        return pieces

    def end(self) -> list[Piece]:
        """The upstream's response ended in good order; the answer in it may still be cut."""
        if self.over:
            return []
        last = self._parser.finish()
        usable = [e for e in last if e.data == "[DONE]" or load_object(e.data) is not None]
        pieces = [self._piece(event) for event in usable]
        finished = bool(self._finished) and all(self._finished.values())
        unfinished = self._typed or (self._chunked and not finished)
        if unfinished or not self._events or len(usable) < len(last):
            pieces += self.fail("upstream_cut", "the upstream ended before the answer did")
        self.over = True
        return pieces

    def fail(self, code: str, message: str) -> list[Piece]:
        """Ends the answer with an error, unless the upstream had already closed it."""
        closed, self.over, self._envelope = self.over or self._final, True, None
        if closed:
            return []
        self.failure = code
        name = b"" if self._chunked else b"event: error\n"
        return [Piece(Role.CLOSING, b"%sdata: %s\n\n" % (name, error_body(code, message)))]

    def _piece(self, event: sse.Event) -> Piece:
        self._events += 1
        has_id = event.id is not None
        if event.data.startswith("[DONE]"):
            self._final = self.over = True
            return Piece(Role.CLOSING, event.encode(), has_id)
        body = load_object(event.data)
        if body is None:
            return Piece(Role.OTHER, event.encode(), has_id)
        self._edited = False
        if may_have_counters(body):
            self.drafts = drafts_in(body) or self.drafts
            self._edited = remove_counters(body)
        choices = body.get("choices")
        if body.get("error") or event.name == "error":
            self._final = True
            role = Role.CLOSING
        elif isinstance(choices, list):
            if event.name is None and not has_id and (delta := self._delta(body, choices)):
                return Piece(Role.OUTPUT, delta)
            role = self._role_of_choices([c for c in choices if isinstance(c, dict)])
        else:
            role = self._role_of_type(str(body.get("type") or event.name))
        if self._edited:
            event = sse.Event(dump(body).decode(), event.name, event.id)
        return Piece(role, event.encode(), has_id)

    def _delta(self, body: Json, choices: list[object]) -> Delta | None:
        if len(choices) != 1 or not isinstance(choice := choices[0], dict):
            return None
        # Clients build their result around a choice's first chunk, so that one stays as it is.
        if choice.get("finish_reason") or self._finished.get(_index(choice)) is not False:
            return None
        return take_apart(body)

    def _role_of_choices(self, choices: list[Json]) -> Role:
        self._chunked = True
        output = finish = False
        for choice in choices:
            index, ends = _index(choice), bool(choice.get("finish_reason"))
            self._finished[index] = ends or self._finished.get(index, False)
            finish |= ends
            output |= bool(choice.get("text"))
            if isinstance(delta := choice.get("delta"), dict):
                output |= any(value for key, value in delta.items() if key != "role")
        if finish:
            return Role.LAST_OUTPUT if output else Role.CLOSING
        return Role.OUTPUT if output else Role.PREAMBLE

    def _role_of_type(self, kind: str) -> Role:
        self._typed |= kind.startswith(_TYPE_PREFIXES)
        self._final |= kind in _FINAL_TYPES
        if kind in _CLOSING_TYPES:
            return Role.CLOSING
        if kind in _PREAMBLE_TYPES:
            return Role.PREAMBLE
        return Role.OUTPUT if kind.endswith("delta") else Role.OTHER


def _index(choice: Json) -> int:
    index = choice.get("index")
    return index % _MAX_CHOICES if isinstance(index, int) else 0


def encode(event: bytes | Delta) -> bytes:
    return event if isinstance(event, bytes) else event.encode()
