"""Tracks which of the proxy's optional additions to a request an upstream has rejected.

The tenant tag isolates a prompt even without them, so a rejected request is retried without the
addition.
"""

import re

from sidelight.proxy.policy.isolation.recent import Recent

LATER_SYSTEM_MESSAGE, FIRST_SYSTEM_MESSAGE = "later system message", "first system message"

REFUSING_STATUSES = (400, 422, 500)
# As OpenAI, Azure, Anthropic, Google, Go, serde and pydantic say it.
_UNKNOWN_FIELD = re.compile(
    rb"(?i)unrecogni[sz]ed|unknown|unsupported|unexpected|extra[ _]|additional ?prop"
    rb"|not (permit|allow|support)"
)
_WORD = re.compile(r"\w+")
_SEARCHED_BYTES = 2**14
_REMEMBERED_MODELS = 64


def refused_in(error: bytes | bytearray, sent: tuple[str, ...]) -> set[str]:
    """Return those of the additions in `sent` that may have caused the upstream's `error`."""
    error = error[:_SEARCHED_BYTES]
    words = set(_WORD.findall(error.decode("latin-1"))) if _UNKNOWN_FIELD.search(error) else set()
    named = words.intersection(sent)
    # An error may quote the whole request, so the salt is dropped only if no other field is named.
    # Each chat template words its rejection of a system message differently, so any other error is
    # blamed on that message.
    messages = {LATER_SYSTEM_MESSAGE, FIRST_SYSTEM_MESSAGE}.intersection(sent)
    return named - {"cache_salt"} or named or messages


class Refusals:
    """Remembers the additions that the upstream rejected.

    They are kept per tenant, so that one tenant cannot make the proxy omit another's cache salt.
    """

    def __init__(self) -> None:
        self._refused = Recent[frozenset[tuple[str, str]]]()

    def on(self, tenant: str, path: str) -> frozenset[tuple[str, str]]:
        """Return the (model, addition) pairs recently rejected for this tenant and path."""
        return self._refused.get((tenant, path)) or frozenset()

    def remember(self, tenant: str, path: str, pairs: frozenset[tuple[str, str]]) -> None:
        if len(pairs) <= _REMEMBERED_MODELS:
            self._refused.put((tenant, path), pairs)
