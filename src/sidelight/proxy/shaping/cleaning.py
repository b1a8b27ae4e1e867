"""What is taken out of an answer: counters, fine timestamps and the tenant's tag."""

from typing import NamedTuple

from sidelight.protocols.counters import Drafts, drafts_in, remove_counters
from sidelight.protocols.wire_json import Body, Json, dump, load


class Cleaner(NamedTuple):
    tag: str = ""
    asked_at: str = "1970-01-01T00:00:00Z"

    def edit(self, body: Json) -> bool:
        """Says whether anything changed."""
        changed = remove_counters(body)
        # Ollama stamps each token to the nanosecond, which would undo the clock for its reader.
        if isinstance(stamp := body.get("created_at"), str) and "." in stamp:
            body["created_at"], changed = self.asked_at, True
        return changed

    def untag_text(self, text: str) -> str:
        return text.replace(self.tag, "").replace(self.tag.strip(), "")

    def untag(self, json: bytes) -> bytes:
        if not self.tag:
            return json
        return json.replace(dump(self.tag)[1:-1], b"").replace(self.tag.strip().encode(), b"")

    def opening_of_tag(self, text: str) -> str:
        """The first characters of the tag, if `text` ends in them."""
        start = text.rfind(self.tag[0], -len(self.tag))
        ending = text[start:] if start >= 0 else ""
        return ending if ending != self.tag and self.tag.startswith(ending) else ""


class Cleaned(NamedTuple):
    body: bytes
    is_json: bool
    drafts: Drafts | None


def clean_whole(body: Body, cleaner: Cleaner) -> Cleaned:
    answer = load(body)
    drafts = drafts_in(answer) if isinstance(answer, dict) else None
    if cleaner.edit(answer) if isinstance(answer, dict) else remove_counters(answer):
        body = dump(answer)
    return Cleaned(cleaner.untag(bytes(body)), isinstance(answer, dict | list), drafts)
